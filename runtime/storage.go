package runtime

// Storage bounds what sandboxes write to disk.
type Storage struct{}
