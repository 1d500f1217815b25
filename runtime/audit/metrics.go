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

// Gauges are what the runtime holds at one moment.
type Gauges struct {
	Sessions, Processes, Spares int
	Ceiling                     box.CeilingUse
}

// New returns a recorder that writes to handler, which may be nil.
func New(handler slog.Handler, operator *config.Operator) *Recorder {
	if operator.Audit == config.AuditOff {
		handler = nil
	}
	r := &Recorder{handler: handler, full: operator.Audit == config.AuditFull, metrics: metrics.NewSet()}
	limits := []box.Resource{box.Memory, box.PIDs, box.CPU, box.CeilingMemory, box.CeilingPIDs, box.MachineMemory}
	for _, limit := range limits {
		r.limitHits(limit) // A counter must start at 0 for its first hit to show as an increase.
	}
	return r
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
func (r *Recorder) WriteMetrics(w io.Writer, now Gauges) {
	metrics.WriteGaugeUint64(w, "langbox_sessions", uint64(now.Sessions))
	metrics.WriteGaugeUint64(w, "langbox_managed_processes", uint64(now.Processes))
	metrics.WriteGaugeUint64(w, "langbox_spare_sandboxes", uint64(now.Spares))
	metrics.WriteGaugeUint64(w, "langbox_ceiling_memory_bytes", uint64(now.Ceiling.MaxMemory))
	metrics.WriteGaugeUint64(w, "langbox_ceiling_memory_used_bytes", uint64(now.Ceiling.Memory))
	metrics.WriteGaugeUint64(w, "langbox_ceiling_pids", uint64(now.Ceiling.MaxPIDs))
	metrics.WriteGaugeUint64(w, "langbox_ceiling_pids_used", uint64(now.Ceiling.PIDs))
	metrics.WriteGaugeUint64(w, "langbox_machine_memory_available_bytes", uint64(now.Ceiling.FreeMemory))
	r.metrics.WritePrometheus(w)
	metrics.WriteProcMetrics(w)
}
