package main

// addRemote adds the E2B backend.
func (e *engine) addRemote() {}
