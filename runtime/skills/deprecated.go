package skills

// Offer is the earlier name of [ZipSkill].
//
// Deprecated: Use [ZipSkill].
type Offer = ZipSkill

// Folder is the earlier name of [DirListing].
//
// Deprecated: Use [DirListing].
type Folder = DirListing
