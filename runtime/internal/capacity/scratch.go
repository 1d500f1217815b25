package capacity

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"langbox/internal/disk"
)

const (
	minGrowth = 4 << 20

	// growthWindow is longer than the kernel keeps written data in memory, where the disk's free space does not show the data.
	growthWindow = time.Minute

	// freeTimeout is how long an evicted session may take to free its space, before others are evicted too.
	freeTimeout = 10 * time.Second
)

// Scratch keeps the scratch space of all sessions out of a disk's reserve. Each has a limit, but the sum of the limits has none.
type Scratch struct {
	Reserve disk.Reserve
	Dir     string // on that disk

	mu      sync.Mutex
	writers map[*writer]bool // guarded by mu
	polling bool             // guarded by mu

	// Only poll uses these.
	freeing      int64 // what the latest victims held
	lastEviction time.Time
}

// A writer is one session's scratch space. Only poll uses its fields.
type writer struct {
	measure   func() int64
	evict     func(error)
	used, low int64 // low is the least since it last grew
	grew      time.Time
	evicted   bool
}

// Watch calls evict if the bytes that measure reports have to be freed. Call stop when the session has ended.
func (s *Scratch) Watch(measure func() int64, evict func(error)) (stop func()) {
	w := &writer{measure: measure, evict: evict, low: measure()}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.polling {
		s.writers, s.polling = map[*writer]bool{}, true
		time.AfterFunc(0, s.poll)
	}
	s.writers[w] = true
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.writers, w)
	}
}

func (s *Scratch) poll() {
	s.mu.Lock()
	writers := slices.Collect(maps.Keys(s.writers))
	s.polling = len(writers) > 0
	s.mu.Unlock()
	if len(writers) == 0 {
		return
	}
	for _, w := range writers {
		if w.used = w.measure(); w.used >= w.low+minGrowth {
			w.low, w.grew = w.used, time.Now()
		}
		w.low = min(w.low, w.used)
	}
	space, _ := s.Reserve.Measure(s.Dir) // a disk that cannot be measured needs nothing freed
	if space.Spare() >= 0 || time.Since(s.lastEviction) > freeTimeout {
		s.freeing = 0
	}
	for _, w := range chooseWriters(writers, -space.Spare()-s.freeing) {
		w.evicted, s.freeing, s.lastEviction = true, s.freeing+w.used, time.Now()
		w.evict(space.Refusal(s.Dir))
	}
	time.AfterFunc(space.Pause(), s.poll)
}

// chooseWriters returns the largest of those that have lately grown, until they hold need bytes together.
// An idle session is not the cause if something else fills the disk.
func chooseWriters(writers []*writer, need int64) (victims []*writer) {
	slices.SortFunc(writers, func(a, b *writer) int { return cmp.Compare(b.used, a.used) })
	for _, w := range writers {
		if need > 0 && !w.evicted && w.used >= minGrowth && time.Since(w.grew) < growthWindow {
			victims, need = append(victims, w), need-w.used
		}
	}
	return victims
}
