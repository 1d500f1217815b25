package runtime

import (
	"io"
	"strings"

	"github.com/VictoriaMetrics/metrics"

	"langbox/box"
)

// No name or label of a metric is a client's text.

// latencyBounds, in seconds, reach from a warm command to LangBot's longest.
var latencyBounds = []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}

func (r *Runtime) metricSet() *metrics.Set {
	r.measuring.Do(func() {
		r.metrics = metrics.NewSet()
		r.metrics.NewGauge("langbox_sessions", func() float64 { return float64(r.sessions.total()) })
		r.metrics.NewGauge("langbox_managed_processes", func() float64 { return float64(r.processes.total()) })
		for _, resource := range []box.Resource{box.Memory, box.PIDs, box.CPU} {
			r.metrics.NewCounter(limitHits(resource)) // so that the first hit shows as an increase
		}
	})
	return r.metrics
}

func limitHits(resource box.Resource) string {
	return `langbox_limit_hits_total{limit="` + string(resource) + `"}`
}

func (r *Runtime) counter(name string) *metrics.Counter {
	return r.metricSet().GetOrCreateCounter(name)
}

func (r *Runtime) count(e *ending, how string) {
	if how == endRefused {
		r.CountRefusal(e.err)
	}
	if e.session == nil {
		return
	}
	kind, engine := "commands", `{engine="`+e.session.backend.Engine()+`"`
	if e.processID != "" {
		kind = "managed_process_exits"
	} else {
		r.metricSet().GetOrCreatePrometheusHistogramExt("langbox_command_duration_seconds"+engine+"}", latencyBounds).Update(e.duration.Seconds())
	}
	r.counter("langbox_" + kind + "_total" + engine + `,ended="` + how + `"}`).Inc()
	if hit := e.exit.Usage.LimitHit; hit != "" {
		r.counter(limitHits(hit)).Inc()
	}
	if refused := len(e.exit.Refused); refused > 0 {
		r.counter(`langbox_refusals_total{reason="network"}`).Add(refused)
	}
}

// countWait records how long a command waited to start, its sandbox's making included.
func (r *Runtime) countWait(backend box.Backend, seconds float64) {
	r.metricSet().GetOrCreatePrometheusHistogramExt(`langbox_command_start_seconds{engine="`+backend.Engine()+`"}`, latencyBounds).Update(seconds)
}

// CountRefusal counts an error by its class. One with no class is no refusal.
func (r *Runtime) CountRefusal(err error) {
	if class := box.ClassOf(err); class != "" {
		r.counter(`langbox_refusals_total{reason="` + strings.ReplaceAll(string(class), " ", "_") + `"}`).Inc()
	}
}

// WriteMetrics writes the runtime's metrics and the process's, in Prometheus's text format.
func (r *Runtime) WriteMetrics(w io.Writer) {
	r.metricSet().WritePrometheus(w)
	metrics.WriteProcMetrics(w)
}
