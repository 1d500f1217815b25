//go:build linux

package cgroups

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// To create and remove a cgroup, and to open its files, costs as much as all the daemon's other work for a short
// command. So a cgroup in which a command has left nothing behind goes to the next command, with its open files.

// maxResidualMemory is how much memory of earlier commands a reused cgroup may add to the next command's peak.
const maxResidualMemory = 2 << 20

// openFiles are the descriptors of one leaf's cgroup.
type openFiles struct {
	mu     sync.Mutex
	procs  fds.List       // guarded by mu
	gauges map[string]int // guarded by mu; by path, and nil once closed
}

// read is [group.read] through a file that stays open.
func (o *openFiles) read(g group, q quantity) int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	f, s, ok := g.locate(q)
	if !ok || o.gauges == nil {
		return g.read(q)
	}
	path := f.Path + "/" + s.file
	fd, isOpen := o.gauges[path]
	if !isOpen {
		var err error
		if fd, err = f.open(s.file, unix.O_RDONLY); err != nil {
			return 0
		}
		o.gauges[path] = fd
	}
	return numberAfter(fds.ReadOnce(fd), s.key)
}

func (o *openFiles) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.procs.Close()
	for _, fd := range o.gauges {
		_ = unix.Close(fd) // it was only read
	}
	o.procs, o.gauges = nil, nil
}

// ProcsFDs returns the files through which a new process moves itself into the leaf. They stay open until Release.
// The process must close its copies before it runs untrusted code, which could use them to move between cgroups.
func (l *Leaf) ProcsFDs() (list fds.List, err error) {
	l.files.mu.Lock()
	defer l.files.mu.Unlock()
	if l.files.procs == nil {
		l.files.procs, err = slices.Concat(l.group, l.shared).procsFDs()
	}
	return l.files.procs, err
}

// reset reports whether the leaf's cgroup is now as good as new.
func (l *Leaf) reset() bool {
	f, hasMemory := l.with(memory)
	if !l.IsCommand() || !hasMemory || !l.has(pids) || l.killed.Load() || l.files.read(l.group, pidsInUse) > 0 {
		return false
	}
	// A write lowers the peak to the current charge, such as cached files. On v2, the peak stays.
	if !f.V2 && f.write(peakMemory.v1.file, "0") != nil {
		return false
	}
	return l.files.read(l.group, peakMemory) <= maxResidualMemory
}
