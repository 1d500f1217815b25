package main

import (
	"langbox/box"
	"langbox/remote"
)

// addRemote adds the E2B backend.
func (e *engine) addRemote() {
	e.Remotes.New = func(site box.Site) box.Remote { return remote.New(site, e.State, e.Log) }
}
