//go:build linux

package cgroups

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// parentName is the cgroup that holds every sandbox where systemd's [Slice] cannot. Processes in one cgroup share it.
const parentName = "langbox"

// openSlice puts the ceiling on systemd's slice.
func (m *Manager) openSlice(ctx context.Context) (group, error) {
	name, err := m.Scopes.StartSlice(ctx)
	if err != nil {
		return nil, err
	}
	all, err := memberships(os.Getpid())
	if err != nil {
		return nil, err
	}
	for i := range all {
		all[i].Path = path.Join(strings.TrimSuffix(all[i].Path, all[i].name), name)
	}
	slice := groupFrom(all)
	if m.keepsCeiling(slice) {
		return slice, nil
	}
	return slice, m.Scopes.LimitSlice(ctx, m.Ceiling.fit(slice))
}

// openParent creates the parent below the daemon's cgroup, own, and puts the ceiling on it.
func (m *Manager) openParent(own group) error {
	all, err := memberships(os.Getpid())
	if err != nil {
		return err
	}
	parent, base := slices.Clone(own), baseName(all, own)
	for i, f := range parent {
		// Jails must have the same parent as containers, which get one path in all hierarchies.
		j := slices.IndexFunc(all, func(in membership) bool { return in.Path == f.Path })
		if j >= 0 && box.Within(base, all[j].name) {
			f.Path = path.Join(f.Path, strings.TrimPrefix(base, all[j].name))
		}
		parent[i].Path = path.Join(f.Path, parentName)
	}
	for _, f := range parent {
		lock, err := f.createShared()
		if err != nil {
			return err
		}
		m.locks = append(m.locks, lock)
	}
	if err := parent.delegate(); err != nil {
		return err
	}
	m.own, m.parent = own, parent
	if !m.keepsCeiling(parent) {
		m.ceilingErr = parent.limitAll(m.Ceiling.fit(parent))
	}
	return nil
}

func (m *Manager) keepsCeiling(parent group) bool {
	return m.Guest && (parent.memoryLimit() > 0 || parent.read(pidsLimit) > 0)
}

// baseName returns the daemon's longest cgroup name, which is below its names in the other hierarchies.
func baseName(all []membership, own group) string {
	base := "/"
	for _, in := range all {
		name := in.name
		if in.V2 && len(own) > 0 && own[0].V2 && in.Path != own[0].Path {
			name = path.Dir(name) // the daemon has moved itself into a child cgroup
		}
		if len(name) > len(base) {
			base = name
		}
	}
	return base
}

// createShared creates f if it is missing. Until the returned file is closed, no other langbox removes f.
func (f node) createShared() (lock *os.File, err error) {
	for range 10 {
		if err = os.MkdirAll(f.Path, 0o755); err == nil {
			lock, err = os.Open(f.Path)
		}
		if err == nil {
			if err = unix.Flock(int(lock.Fd()), unix.LOCK_SH); err == nil {
				err = unix.Faccessat(int(lock.Fd()), "cgroup.procs", unix.F_OK, 0)
			}
			if err == nil {
				return lock, nil
			}
			_ = lock.Close()
		}
		if !errors.Is(err, fs.ErrNotExist) { // otherwise the last user has just removed the cgroup
			break
		}
	}
	return nil, fmt.Errorf("create the cgroup %s: %w", f.Path, err)
}

// closeParent removes the parent and the directories that lead to it, unless they
// hold a sandbox or another langbox uses them.
func (m *Manager) closeParent() {
	for i, lock := range m.locks {
		if i < len(m.own) && unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			for dir := lock.Name(); dir != m.own[i].Path && unix.Rmdir(dir) == nil; {
				dir = path.Dir(dir)
			}
		}
		_ = lock.Close()
	}
	m.locks = nil
}

// limitAll writes a ceiling to the parent.
func (g group) limitAll(c Ceiling) error {
	err := g.limit(box.Limits{MemoryMB: c.MemoryMB, PIDs: c.PIDs})
	if f, ok := g.with(memory); ok && f.V2 {
		err = errors.Join(err, f.write("memory.high", strconv.FormatInt(c.MemoryHigh(), 10)))
	}
	if f, ok := g.with(cpu); ok && f.V2 {
		err = errors.Join(err, f.write("cpu.weight", strconv.Itoa(c.CPUWeight)))
	} else if ok {
		err = errors.Join(err, f.write("cpu.shares", strconv.Itoa(c.CPUWeight*1024/100)))
	}
	// Each of these files exists only if the kernel has that way of sharing a disk, BFQ or io.cost.
	if f := g[0]; f.V2 && f.up().write("cgroup.subtree_control", "+io") == nil {
		_, _ = f.write("io.weight", strconv.Itoa(c.IOWeight)), f.write("io.bfq.weight", strconv.Itoa(min(c.IOWeight, 1000)))
	}
	return err
}

func (f node) up() node {
	f.Path = path.Dir(f.Path)
	return f
}

// ancestors returns the cgroups above g in the hierarchy of a controller, as far as they are mounted.
func (g group) ancestors(controller string) (found []group) {
	f, ok := g.with(controller)
	if len(g) > 0 && g[0].V2 {
		f, ok = g[0], true
	}
	for f = f.up(); ok && unix.Access(f.Path+"/cgroup.procs", unix.F_OK) == nil; f = f.up() {
		found = append(found, group{f})
	}
	return found
}
