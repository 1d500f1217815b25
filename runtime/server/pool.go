package server

import (
	"cmp"
	"maps"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"langbox/box"
)

// What an installation and a start may take of the ceiling. npm needs about 250 MB, and a Node server 70 MB.
const (
	installBytes = 512 << 20
	startBytes   = 256 << 20
)

// A Pool has the servers of all clients, which share the machine's memory.
type Pool struct {
	Ceiling func() box.CeilingUse

	sized            sync.Once
	installs, starts *semaphore.Weighted

	mu        sync.Mutex
	processes map[*Process]bool // guarded by mu
}

// queues is first called once a sandbox runs, because only then is the ceiling known.
func (pool *Pool) queues() (installs, starts *semaphore.Weighted) {
	pool.sized.Do(func() {
		memory := cmp.Or(pool.Ceiling().MaxMemory, 1<<40)
		pool.installs = semaphore.NewWeighted(max(1, min(memory/installBytes, int64(runtime.NumCPU()))))
		pool.starts = semaphore.NewWeighted(max(1, memory/startBytes))
	})
	return pool.installs, pool.starts
}

func (pool *Pool) add(p *Process) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if pool.processes == nil {
		pool.processes = map[*Process]bool{}
	}
	pool.processes[p] = true
}

func (pool *Pool) remove(p *Process) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	delete(pool.processes, p)
}

// StopIdle stops the largest server that loses nothing by that, and reports whether there was one.
func (pool *Pool) StopIdle() bool {
	pool.mu.Lock()
	all := slices.Collect(maps.Keys(pool.processes))
	pool.mu.Unlock()

	sizes := map[*Process]int64{}
	for _, p := range all {
		if size := p.Load().Memory; size > 0 { // a remote server frees nothing here
			sizes[p] = size
		}
	}
	largestFirst := slices.SortedFunc(maps.Keys(sizes), func(a, b *Process) int { return cmp.Compare(sizes[b], sizes[a]) })
	for _, p := range largestFirst {
		if p.stopIfIdle() {
			return true
		}
	}
	return false
}
