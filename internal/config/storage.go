package config

// Storage is the `storage` part of the operator's file.
type Storage struct{}

func (s *Storage) check() error { return nil }
