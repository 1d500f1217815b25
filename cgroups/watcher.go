//go:build linux

package cgroups

import (
	"cmp"
	"context"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/proc"
)

const (
	// fastestGrowth is in bytes a second. The next reading comes before memory or a disk could run out at this rate.
	fastestGrowth      = 4 << 30
	minPause, maxPause = 10 * time.Millisecond, time.Second
)

// A watcher measures all sandboxes together, and frees memory before the kernel has to. The kernel would choose
// by resident size alone, in which files in memory do not count, and would first let the machine thrash.
type watcher struct {
	parent      group
	outer       []group // the cgroups above the parent that limit memory
	limit       int64   // of the parent's memory; read once, because throttle changes what it is read from
	minFree     int64
	guest       bool // it changes nothing in the parent
	log         *slog.Logger
	relieve     func() bool // may be nil
	reserve     disk.Reserve
	wake        chan struct{}
	newDisk     chan struct{}
	cancel      func()
	running     sync.WaitGroup
	lowered     int64 // used only by run: the memory.high that throttle has written, or 0
	countsForks bool  // the kernel counts the forks that the parent's own limit has refused

	measuring   sync.Mutex   // keeps an older reading from replacing a newer one; taken before mu
	stat        string       // guarded by measuring; the parent's last statistics
	statUsage   int64        // guarded by measuring; its usage when they last changed
	ceilingOOMs int64        // guarded by measuring
	forksSeen   atomic.Int64 // ownRefusedForks at the last reading

	mu       sync.Mutex                 // guards the rest; no I/O is done under it
	last     box.CeilingUse             // except for Commands
	ranOut   map[box.Resource]time.Time // when each shared resource was last seen to run out
	trees    map[string]*Tree           // by the name of the top
	disks    map[string]*watchedDisk    // by their top
	leaves   map[*Leaf]bool             // those in use; true once the kernel has been told to prefer the leaf
	commands int                        // how many of the leaves are commands
	active   bool                       // a leaf has come into use since the last pause began
	dozing   bool
}

func (w *watcher) start(parent group, c Ceiling, guest bool, log *slog.Logger) {
	w.guest, w.reserve = guest, c.FreeDisk
	w.newDisk, w.disks = make(chan struct{}, 1), map[string]*watchedDisk{}
	w.parent, w.minFree, w.log = parent, int64(c.fit(parent).FreeMemoryMB)<<20, log
	w.wake, w.ranOut = make(chan struct{}, 1), map[box.Resource]time.Time{}
	w.trees, w.leaves = map[string]*Tree{}, map[*Leaf]bool{}
	for _, above := range parent.ancestors(memory) {
		if above.memoryLimit() > 0 {
			w.outer = append(w.outer, above)
		}
	}
	forks, _ := parent.text(ownRefusedForks)
	w.limit, w.countsForks = parent.memoryLimit(), forks != ""
	w.measure()
	var ctx context.Context
	ctx, w.cancel = context.WithCancel(context.Background())
	w.running.Go(func() { w.run(ctx) })
	w.running.Go(func() { w.watchDisks(ctx) })
}

func (w *watcher) stop() {
	if w.cancel != nil {
		w.cancel()
	}
	w.running.Wait()
}

func (w *watcher) use() box.CeilingUse {
	w.mu.Lock()
	defer w.mu.Unlock()
	use := w.last
	use.Commands = w.commands
	return use
}

func (w *watcher) addTree(t *Tree) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.trees[t.top.name()] = t
}

func (w *watcher) removeTree(t *Tree) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.trees, t.top.name())
	for _, d := range w.disks {
		delete(d.users, t)
	}
}

func (w *watcher) addLeaf(l *Leaf) {
	l.started = time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.leaves[l], w.active = false, true
	if l.IsCommand() {
		w.commands++
	}
	if w.dozing {
		w.dozing = false
		notify(w.wake)
	}
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (w *watcher) removeLeaf(l *Leaf) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if _, known := w.leaves[l]; known && l.IsCommand() {
		w.commands--
	}
	delete(w.leaves, l)
}

func (w *watcher) run(ctx context.Context) {
	for before := int64(0); ctx.Err() == nil; {
		use := w.measure()
		for use.Short != "" && use.Short != box.CeilingPIDs && w.relieve != nil && w.relieve() {
			use = w.measure()
		}
		room, _ := w.room(use)
		w.throttle(use.Memory + max(use.FreeMemory-w.minFree, minVictim))
		w.preferCommands()
		if room < 0 && len(w.parent) > 0 {
			w.reclaimMemory()
		}
		w.pause(ctx, room, use.Memory <= before)
		before = use.Memory
	}
	w.throttle(w.limit)
}

// throttle makes cgroup v2 slow the sandboxes at the use where the machine's
// memory runs out, if that is below the ceiling.
// Many of them together would otherwise evict the daemon's code before it could kill one.
func (w *watcher) throttle(at int64) {
	f, ok := w.parent.with(memory)
	if w.guest || !ok || !f.V2 {
		return
	}
	usual := w.limit * throttleAt / 100
	high := min(usual, at)
	if high>>20 == cmp.Or(w.lowered, usual)>>20 {
		return
	}
	if err := f.write("memory.high", strconv.FormatInt(high, 10)); err == nil {
		w.lowered = high
	}
}

// room returns how many bytes the sandboxes can still take before a kill, and which memory would then have run out.
func (w *watcher) room(use box.CeilingUse) (int64, box.Resource) {
	machine := use.FreeMemory - w.minFree
	if ceiling := use.MaxMemory*killAt/100 - use.Memory; use.MaxMemory > 0 && ceiling <= machine {
		return ceiling, box.CeilingMemory
	}
	return machine, box.MachineMemory
}

func timeToFill(room int64) time.Duration {
	return min(max(time.Duration(room>>20)*time.Second/(fastestGrowth>>20), minPause), maxPause)
}

// pause waits for the next reading. While no command runs and nothing grows, that is seldom due.
func (w *watcher) pause(ctx context.Context, room int64, steady bool) {
	due := timeToFill(room)
	w.mu.Lock()
	dozing := steady && !w.active && w.commands == 0
	w.dozing, w.active = dozing, false
	w.mu.Unlock()
	if dozing {
		select {
		case <-ctx.Done():
		case <-w.wake:
		case <-time.After(maxPause - due):
		}
	}
	proc.Sleep(ctx, due)
}

// held returns the parent's [holding]. The kernel can leave a parent's statistics unchanged for two seconds while a
// child grows fast, unless the child's own are read.
func (w *watcher) held() int64 {
	stat, _ := w.parent.text(memoryStat)
	usage := w.parent.read(memoryInUse)
	switch {
	case stat != w.stat:
		w.stat, w.statUsage = stat, usage
	case max(usage-w.statUsage, w.statUsage-usage) > 4*minVictim:
		w.parent.refresh()
		return w.parent.held().total
	}
	return w.parent.holding(stat, usage).total
}

func (w *watcher) measure() box.CeilingUse {
	w.measuring.Lock()
	defer w.measuring.Unlock()
	use := box.CeilingUse{
		Memory: w.held(), MaxMemory: w.limit, FreeMemory: readMeminfo().available,
		PIDs: int(w.parent.read(pidsInUse)), MaxPIDs: int(w.parent.read(pidsLimit)),
	}
	for _, above := range w.outer {
		if limit := above.memoryLimit(); limit > 0 {
			use.FreeMemory = min(use.FreeMemory, max(0, limit-above.held().total))
		}
	}
	room, scarce := w.room(use)
	machineShort, pidsFull := use.FreeMemory < 2*w.minFree, use.MaxPIDs > 0 && use.PIDs > use.MaxPIDs*killAt/100
	switch {
	case room < 0:
		use.Short, use.Full = scarce, true
	case pidsFull:
		use.Short, use.Full = box.CeilingPIDs, true
	case use.MaxMemory > 0 && use.Memory > use.MaxMemory*refuseAt/100:
		use.Short = box.CeilingMemory
	case machineShort:
		use.Short = box.MachineMemory
	}
	ooms, forks := w.parent.read(limitFailures)+w.parent.read(swapLimitFailures), w.parent.read(ownRefusedForks)
	defer w.forksSeen.Store(forks)
	ranOut := map[box.Resource]bool{
		box.CeilingMemory: ooms > w.ceilingOOMs, box.MachineMemory: machineShort,
		box.CeilingPIDs: forks > w.forksSeen.Load() || pidsFull && !w.countsForks,
	}
	w.ceilingOOMs = ooms

	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	for resource, did := range ranOut {
		if did {
			w.ranOut[resource] = now
		}
	}
	w.last = use
	return use
}

// lastRanOut returns the one of the resources that ran out last. It returns "" if no reading since then has found one.
func (w *watcher) lastRanOut(since time.Time, resources ...box.Resource) (last box.Resource) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, resource := range resources {
		if at := w.ranOut[resource]; at.After(since) {
			last, since = resource, at
		}
	}
	return last
}
