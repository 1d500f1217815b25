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
	procs  fds.List          // guarded by mu
	gauges map[gaugeName]int // guarded by mu; nil once closed
}

type gaugeName struct {
	dir, file string
	flags     int
}

// use calls do with the open file of a quantity, if there is one.
func (o *openFiles) use(g group, q quantity, flags int, do func(fd int, key string)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	f, s, ok := g.locate(q)
	if !ok || o.gauges == nil {
		return
	}
	name := gaugeName{f.Path, s.file, flags}
	fd, isOpen := o.gauges[name]
	if !isOpen {
		var err error
		if fd, err = f.open(s.file, flags); err != nil {
			return
		}
		o.gauges[name] = fd
	}
	do(fd, s.key)
}

// read is [group.read] through a file that stays open.
func (o *openFiles) read(g group, q quantity) (value int64) {
	o.use(g, q, unix.O_RDONLY, func(fd int, key string) { value = numberAfter(fds.ReadOnce(fd), key) })
	return value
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
	if !l.IsCommand() || !l.has(memory) || !l.has(pids) || l.killed.Load() || l.files.read(l.group, pidsInUse) > 0 {
		return false
	}
	// A write lowers the peak to the current charge, such as cached files. On v2, the peak stays.
	if !l.isV2() {
		l.files.use(l.group, peakMemory, unix.O_WRONLY, func(fd int, _ string) { _, _ = unix.Write(fd, []byte("0")) })
	}
	return l.files.read(l.group, peakMemory) <= maxResidualMemory
}
