package main

import (
	"langbox/box"
	"langbox/remote"
)

// addRemote adds the E2B backend.
func (e *engine) addRemote() {
	e.NewRemote = func(site box.Site) box.Backend {
		backend := remote.New(site, e.State, e.Log)
		backend.Filtered = e.Operator.Network.RestrictsInternet()
		backend.AllowNoToken = bool(e.Operator.E2B.AllowNoToken)
		backend.Reserve = e.Operator.Reserve
		return backend
	}
}
