package rpc

import (
	"net/http"
	"net/netip"
	goruntime "runtime"
	"strings"

	"github.com/VictoriaMetrics/metrics"

	"langbox/runtime"
)

// Metrics serves the runtime's metrics without authentication.
func Metrics(r *runtime.Runtime) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		r.WriteMetrics(w)
		metrics.WriteGaugeUint64(w, "go_goroutines", uint64(goruntime.NumGoroutine()))
		metrics.WriteFDMetrics(w)
	})
}

// serveMetrics requires the token from other machines, as the bearer token that Prometheus sends.
func (s *Server) serveMetrics(w http.ResponseWriter, r *http.Request) {
	from, _ := netip.ParseAddrPort(r.RemoteAddr) // An invalid address does not count as loopback.
	if !from.Addr().IsLoopback() && !s.isToken(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")) {
		Refuse(s.runtime, w)
		return
	}
	Metrics(s.runtime).ServeHTTP(w, r)
}
