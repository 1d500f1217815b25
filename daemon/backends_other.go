//go:build !linux

package daemon

import "langbox/hostexec"

// reclaim has nothing to do: without cgroups, a crashed run's processes cannot be found.
func reclaim(string) error { return nil }

func (d *Daemon) addBackends() error {
	d.Backends = append(d.Backends, hostexec.NewUnlimited())
	return nil
}

func unmapStartupPages() {}

func leaveService(int) error { return nil }
