//go:build linux

package cgroups

import (
	"context"
	"sync"
	"time"

	"langbox/box"
)

const (
	// fastestGrowth is in bytes a second. The next reading comes before memory could run out at this rate.
	fastestGrowth      = 4 << 30
	minPause, maxPause = 10 * time.Millisecond, time.Second
)

// A watcher measures all sandboxes together.
type watcher struct {
	parent  group
	outer   []group // the cgroups above the parent that limit memory
	minFree int64
	cancel  func()
	running sync.WaitGroup

	mu   sync.Mutex
	last box.CeilingUse // guarded by mu
}

func (w *watcher) start(parent group, c Ceiling) {
	w.parent, w.minFree = parent, int64(c.fit(parent).FreeMemoryMB)<<20
	for _, above := range parent.ancestors(memory) {
		if above.memoryLimit() > 0 {
			w.outer = append(w.outer, above)
		}
	}
	w.measure()
	var ctx context.Context
	ctx, w.cancel = context.WithCancel(context.Background())
	w.running.Go(func() { w.run(ctx) })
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
	return w.last
}

func (w *watcher) run(ctx context.Context) {
	for {
		use := w.measure()
		room := min(use.MaxMemory*killAt/100-use.Memory, use.FreeMemory-w.minFree)
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(max(time.Duration(room)*(time.Second>>20)/(fastestGrowth>>20), minPause), maxPause)):
		}
	}
}

func (w *watcher) measure() box.CeilingUse {
	use := box.CeilingUse{
		Memory: w.parent.held().total, MaxMemory: w.parent.memoryLimit(), FreeMemory: readMeminfo().available,
		PIDs: int(w.parent.read(pidsInUse)), MaxPIDs: int(w.parent.read(pidsLimit)),
	}
	for _, above := range w.outer {
		if limit := above.memoryLimit(); limit > 0 {
			use.FreeMemory = min(use.FreeMemory, max(0, limit-above.held().total))
		}
	}
	switch {
	case use.MaxMemory > 0 && use.Memory > use.MaxMemory*refuseAt/100:
		use.Short = box.CeilingMemory
	case use.FreeMemory < 2*w.minFree:
		use.Short = box.MachineMemory
	case use.MaxPIDs > 0 && use.PIDs > use.MaxPIDs*refuseAt/100:
		use.Short = box.CeilingPIDs
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.last = use
	return use
}
