package config

// E2B is the `e2b` part of the `box` section.
type E2B struct{}

func (e *E2B) check() error { return nil }

// E2BCeiling is the `e2b` part of the operator's file.
type E2BCeiling struct{}

func (e *E2BCeiling) check() error { return nil }
