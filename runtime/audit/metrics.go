package audit

import (
	"io"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"langbox/box"
	"langbox/runtime/config"
)

// No name or label of a metric is a client's text.

// latencyBounds, in seconds, reach from a warm command to LangBot's longest timeout.
var latencyBounds = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}

// New returns a recorder that writes to handler, which may be nil. totals supplies the gauges.
func New(handler slog.Handler, operator *config.Operator, totals func() (sessions, processes int)) *Recorder {
	r := &Recorder{handler: handler, operator: operator, metrics: metrics.NewSet()}
	r.metrics.NewGauge("langbox_sessions", func() float64 {
		sessions, _ := totals()
		return float64(sessions)
	})
	r.metrics.NewGauge("langbox_managed_processes", func() float64 {
		_, processes := totals()
		return float64(processes)
	})
	for _, resource := range []box.Resource{box.Memory, box.PIDs, box.CPU, box.CeilingMemory, box.CeilingPIDs, box.MachineMemory} {
		r.limitHits(resource) // a counter must start at 0 for its first hit to show as an increase
	}
	return r
}

// WatchSpares adds the gauge of the spare sandboxes.
func (r *Recorder) WatchSpares(ready func() int) {
	r.metrics.NewGauge("langbox_spare_sandboxes", func() float64 { return float64(ready()) })
}

// CountStart counts a new session.
func (r *Recorder) CountStart(engine string, fromSpare bool) {
	r.counter(`langbox_session_starts_total{engine="` + engine + `",spare="` + strconv.FormatBool(fromSpare) + `"}`).Inc()
}

func (r *Recorder) counter(name string) *metrics.Counter { return r.metrics.GetOrCreateCounter(name) }

func (r *Recorder) limitHits(resource box.Resource) *metrics.Counter {
	return r.counter(`langbox_limit_hits_total{limit="` + string(resource) + `"}`)
}

func (r *Recorder) observe(name string, duration time.Duration) {
	r.metrics.GetOrCreatePrometheusHistogramExt(name, latencyBounds).Update(duration.Seconds())
}

func (r *Recorder) count(e *Event, ended string) {
	if !e.ran() {
		r.CountRefusal(e.Err)
		return
	}
	kind, engine := "managed_process_exits", `{engine="`+e.Backend.Engine+`"`
	if e.Process == "" {
		kind = "commands"
		r.observe("langbox_command_start_seconds"+engine+"}", e.Wait)
		r.observe("langbox_command_duration_seconds"+engine+"}", e.Duration)
	}
	r.counter("langbox_" + kind + "_total" + engine + `,ended="` + ended + `"}`).Inc()
	if hit := e.Usage.LimitHit; hit != "" {
		r.limitHits(hit).Inc()
	}
	if n := len(e.Refused); n > 0 {
		r.counter(`langbox_refusals_total{reason="network"}`).Add(n)
	}
}

// WatchCeiling adds the gauges of what all sandboxes use.
func (r *Recorder) WatchCeiling(use func() box.CeilingUse) {
	for name, value := range map[string]func() int64{
		"langbox_ceiling_memory_bytes":           func() int64 { return use().MaxMemory },
		"langbox_ceiling_memory_used_bytes":      func() int64 { return use().Memory },
		"langbox_ceiling_pids":                   func() int64 { return int64(use().MaxPIDs) },
		"langbox_ceiling_pids_used":              func() int64 { return int64(use().PIDs) },
		"langbox_machine_memory_available_bytes": func() int64 { return use().FreeMemory },
	} {
		r.metrics.NewGauge(name, func() float64 { return float64(value()) })
	}
}

// CountEviction counts a session that was ended to free its files.
func (r *Recorder) CountEviction(cause box.Resource) {
	r.counter(`langbox_evictions_total{limit="` + string(cause) + `"}`).Inc()
}

// CountRefusal counts an error by its class. An error with no class is not a refusal.
func (r *Recorder) CountRefusal(err error) {
	if class := box.ClassOf(err); class != "" {
		r.counter(`langbox_refusals_total{reason="` + strings.ReplaceAll(string(class), " ", "_") + `"}`).Inc()
	}
}

// WriteMetrics writes the runtime's metrics and the process's, in Prometheus's text format.
func (r *Recorder) WriteMetrics(w io.Writer) {
	r.metrics.WritePrometheus(w)
	metrics.WriteProcMetrics(w)
}
