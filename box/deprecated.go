package box

// Keeper is the earlier name of [FDStore].
//
// Deprecated: Use [FDStore].
type Keeper interface{ FDStore }
