//go:build linux

package systemd

import (
	"context"
	"math"
	"os"
	"slices"
	"strings"

	sd "github.com/coreos/go-systemd/v22/dbus"

	"langbox/cgroups"
)

// StartSlice implements [cgroups.Scopes].
func (m *Manager) StartSlice(ctx context.Context) (cgroup string, err error) {
	err = m.job(ctx, "start "+cgroups.Slice, func(ctx context.Context, conn *sd.Conn, done chan<- string) (int, error) {
		return conn.StartUnitContext(ctx, cgroups.Slice, "replace", done)
	})
	if err != nil {
		return "", err
	}
	err = m.call(ctx, "find "+cgroups.Slice, func(ctx context.Context, conn *sd.Conn) error {
		found, err := conn.GetUnitTypePropertyContext(ctx, cgroups.Slice, "Slice", "ControlGroup")
		if err != nil {
			return err
		}
		return found.Value.Store(&cgroup)
	})
	return cgroup, err
}

// LimitSlice implements [cgroups.Scopes]. The limits last until the next boot.
func (m *Manager) LimitSlice(ctx context.Context, c cgroups.Ceiling) error {
	return m.call(ctx, "limit "+cgroups.Slice, func(ctx context.Context, conn *sd.Conn) error {
		var dropIns []string
		found, err := conn.GetUnitPropertyContext(ctx, cgroups.Slice, "DropInPaths")
		if err == nil {
			err = found.Value.Store(&dropIns)
		}
		if err != nil {
			return err
		}
		high := uint64(c.MemoryHigh())
		if operatorSets(dropIns, "MemoryMax") {
			high = math.MaxUint64
		}
		properties := slices.DeleteFunc([]sd.Property{
			property("MemoryMax", uint64(c.MemoryMB)<<20), property("MemoryHigh", high),
			property("TasksMax", uint64(c.PIDs)),
			property("CPUWeight", uint64(c.CPUWeight)), property("IOWeight", uint64(c.IOWeight)),
		}, func(p sd.Property) bool { return operatorSets(dropIns, p.Name) })
		return conn.SetUnitPropertiesContext(ctx, cgroups.Slice, true, properties...)
	})
}

// operatorSets reports whether a lasting drop-in has a setting, as after `systemctl set-property` or `systemctl edit`.
func operatorSets(dropIns []string, setting string) bool {
	return slices.ContainsFunc(dropIns, func(path string) bool {
		text, _ := os.ReadFile(path) // a file that is gone sets nothing
		return !strings.HasPrefix(path, "/run/") && strings.Contains(string(text), "\n"+setting+"=")
	})
}
