//go:build linux

package local

import (
	"cmp"
	"math"
	"runtime"
	"slices"
	"sync"
)

// cpus is shared by all backends, as the CPUs are.
var cpus cpuPicker

// A cpuPicker chooses the CPUs that each process may run on. A quota alone is not enough: nproc, Node and
// OpenBLAS count the CPUs in their affinity mask, and start that many workers. A program can widen its mask,
// and the quota still applies.
type cpuPicker struct {
	mu    sync.Mutex
	order []int // guarded by mu; the CPU that was picked longest ago comes first
	busy  []int // guarded by mu; how many commands run on each CPU
}

// pick returns enough of the least busy CPUs for a quota, or nil for all CPUs.
// The CPUs count as busy until done is called.
func (p *cpuPicker) pick(quota float64) (picked []int, done func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.order == nil {
		for cpu := range runtime.NumCPU() {
			p.order, p.busy = append(p.order, cpu), append(p.busy, 0)
		}
	}
	count := int(math.Ceil(quota))
	if count == 0 || count >= len(p.order) {
		return nil, func() {}
	}
	slices.SortStableFunc(p.order, func(a, b int) int { return cmp.Compare(p.busy[a], p.busy[b]) })
	picked = slices.Clone(p.order[:count])
	p.order = slices.Concat(p.order[count:], picked)
	p.add(picked, 1)
	return picked, sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.add(picked, -1)
	})
}

func (p *cpuPicker) add(cpus []int, commands int) {
	for _, cpu := range cpus {
		p.busy[cpu] += commands
	}
}
