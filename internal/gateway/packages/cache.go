// Package packages is a read-through cache for npm and Python packages, as a handler behind the gateway.
// Programs use the upstream's own URLs, and no response is rewritten, so lock files also work without the cache.
package packages

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/VictoriaMetrics/metrics"
	"golang.org/x/time/rate"

	"langbox/internal/disk"
	"langbox/internal/gateway/netpolicy"
)

// A result is how a request was served.
type result string

const (
	hit    result = "hit"
	miss   result = "miss"
	stale  result = "stale"
	bypass result = "bypass"
)

// Options describe a cache.
type Options struct {
	Dir       string
	Staging   string // holds unfinished files; on the file system of Dir, and removed after a crash
	MaxBytes  int64
	Reserve   disk.Reserve
	NPM, PyPI string // the URLs of the upstreams; "" asks the host's own programs

	// PublicPaths says that the paths of the upstreams hold no token, however they look.
	PublicPaths bool

	// SettingsDir is where a sandbox sees the files of each [Index].
	SettingsDir string

	// Transport and Check apply the operator's network rules. Transport must ask for gzip by default.
	Transport http.RoundTripper
	Check     func(context.Context, netpolicy.Origin) error

	Log *slog.Logger
}

// A Cache serves all sandboxes of one process. It does nothing until the first call of [Cache.Known].
type Cache struct {
	Options
	store   *store
	metrics *metrics.Set
	ctx     context.Context // ends with the cache
	stop    func()
	work    sync.WaitGroup

	start     sync.Once
	upstreams []*upstream // set by start
	indexes   atomic.Pointer[[]Index]
	probed    chan struct{} // closed when the first probe has ended
	reprobe   *rate.Limiter

	mu        sync.Mutex
	downloads map[string]*download // guarded by mu
}

// New returns a cache, which must be closed.
func New(o Options) *Cache {
	c := &Cache{Options: o, metrics: metrics.NewSet(), downloads: map[string]*download{}}
	c.probed, c.reprobe = make(chan struct{}), rate.NewLimiter(rate.Every(time.Minute), 1)
	c.store = &store{dir: o.Dir, staging: o.Staging, limit: o.MaxBytes, reserve: o.Reserve}
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.metrics.NewGauge("langbox_package_cache_bytes", func() float64 { return float64(c.store.size()) })
	for _, how := range []result{hit, miss, stale, bypass} {
		c.counter(how)
	}
	return c
}

// Close ends the downloads in progress.
func (c *Cache) Close() {
	c.mu.Lock()
	c.stop()
	c.mu.Unlock()
	c.work.Wait()
}

// Indexes returns what a new sandbox gets. It waits until the upstreams have been probed once.
// If an upstream had failed, it tries that upstream again, for the sake of later sandboxes.
func (c *Cache) Indexes() []Index {
	c.start.Do(c.load)
	<-c.probed
	indexes := c.Known()
	hasFailed := func(i Index) bool { return i.URL != "" && (i.Unused != nil || i.Silent != nil) }
	if slices.ContainsFunc(indexes, hasFailed) && c.reprobe.Allow() {
		go c.probeAll()
	}
	return indexes
}

// Known waits only for the host's programs. Until the first probe has ended, it takes each upstream to be usable.
func (c *Cache) Known() []Index {
	c.start.Do(c.load)
	return slices.Clone(*c.indexes.Load())
}

func (c *Cache) load() {
	var asked sync.WaitGroup
	c.upstreams = make([]*upstream, 2)
	asked.Go(func() { c.upstreams[0] = newUpstream(c.ctx, npm, c.NPM, c.PublicPaths) })
	asked.Go(func() { c.upstreams[1] = newUpstream(c.ctx, pypi, c.PyPI, c.PublicPaths) })
	asked.Wait()
	for _, u := range c.upstreams {
		if u.index != nil {
			c.store.evictLast = append(c.store.evictLast, u.probePage().name())
		}
	}
	if err := c.store.load(); err != nil {
		c.Log.Warn("cannot read the package cache", "error", err)
	}
	c.indexes.Store(&[]Index{c.describe(c.upstreams[0]), c.describe(c.upstreams[1])})
	go func() {
		defer close(c.probed)
		c.probeAll()
	}()
}

func (c *Cache) probeAll() {
	indexes := make([]Index, len(c.upstreams))
	var probed sync.WaitGroup
	for i, u := range c.upstreams {
		probed.Go(func() { indexes[i] = c.probe(u) })
	}
	probed.Wait()
	c.indexes.Store(&indexes)
}

func (c *Cache) counter(how result) *metrics.Counter {
	return c.metrics.GetOrCreateCounter(`langbox_package_requests_total{result="` + string(how) + `"}`)
}

func (c *Cache) count(how result) { c.counter(how).Inc() }

// Size returns the bytes that count against the limit. It is 0 until the first call of [Cache.Known].
func (c *Cache) Size() int64 { return c.store.size() }

// WriteMetrics writes the cache's metrics in Prometheus's text format.
func (c *Cache) WriteMetrics(w io.Writer) { c.metrics.WritePrometheus(w) }
