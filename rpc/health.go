package rpc

import (
	"context"
	"net/http"
	"net/netip"
	goruntime "runtime"
	"strings"

	"github.com/VictoriaMetrics/metrics"

	"langbox/box"
	"langbox/runtime"
	"langbox/runtime/backends"
	"langbox/runtime/readiness"
)

type backendReply struct {
	Name           *box.Family     `json:"name"`
	Available      bool            `json:"available"`
	Engine         string          `json:"engine,omitempty"`
	Unsafe         bool            `json:"unsafe_direct_execution,omitempty"`
	LimitsEnforced *enforcedReply  `json:"limits_enforced,omitempty"`
	Cgroups        string          `json:"cgroups,omitempty"`
	PassedOver     string          `json:"passed_over,omitempty"`
	Error          string          `json:"error,omitempty"`
	Readiness      *readinessReply `json:"readiness,omitempty"`
	Details        checks          `json:"details,omitempty"`       // also shows a failure that the configuration allows
	PrivateChats   *bool           `json:"private_chats,omitempty"` // for the hook in LangBot
}

func newBackendReply(choice backends.Choice) backendReply {
	out := backendReply{Available: choice.Err == nil}
	if choice.Err != nil {
		out.Error = choice.Err.Error()
	}
	if choice.Backend != nil {
		traits := choice.Backend.Traits()
		out.Name, out.Engine, out.Unsafe = &traits.Family, traits.Engine, !traits.Isolated
		out.LimitsEnforced = new(enforcedReply(choice.Abilities.Enforced))
		out.Cgroups, out.PassedOver = choice.Abilities.Cgroups, choice.Passed
	}
	return out
}

func (c call) ping(context.Context, *none) (any, error) { return none{}, nil }

func (c call) backendInfo(ctx context.Context, _ *none) (any, error) {
	out := c.backend(ctx)
	if c.principal.HookApplies() {
		out.PrivateChats = new(bool(c.runtime.Operator.Chats.Private))
	}
	return out, nil
}

func (c call) backend(ctx context.Context) backendReply {
	if !c.principal.Config().Admission.Required {
		return newBackendReply(c.principal.Backend(ctx))
	}
	state := c.principal.Readiness(ctx)
	out := newBackendReply(state.Choice)
	out.Readiness = newManagedReply(state)
	out.Available, out.Error = out.Readiness.Ready, out.Readiness.Error
	return out
}

type readinessReply struct {
	Ready     bool            `json:"ready"`
	Mode      string          `json:"mode"`
	Backend   backendReply    `json:"backend"`
	Checks    checks          `json:"checks"`
	Soft      *bool           `json:"unsafe_soft_storage_limits,omitempty"`
	Error     string          `json:"error,omitempty"`
	Resources *resourcesReply `json:"resources,omitempty"`
}

type checks = map[readiness.Check]bool

// brief leaves out the error texts, because they contain host paths.
func brief(choice backends.Choice) backendReply {
	full := newBackendReply(choice)
	return backendReply{Name: full.Name, Available: full.Available, Engine: full.Engine, Unsafe: full.Unsafe}
}

func newManagedReply(r *readiness.Readiness) *readinessReply {
	out := &readinessReply{Ready: true, Mode: "grant_enforced", Backend: brief(r.Choice), Soft: &r.AllowSoft}
	passed, details := checks{}, checks{}
	for check, failure := range r.Findings {
		passed[check], details[check] = r.Passed(check), failure == nil
	}
	const older, newer = "hard_skill_storage_quota", "hard_read_only_mount_quota"
	passed[newer], details[newer] = passed[older], details[older]
	out.Checks, out.Backend.Details = passed, details
	if err := r.Err(); err != nil {
		out.Ready, out.Error = false, err.Error()
	}
	return out
}

func (c call) health(ctx context.Context, _ *none) (any, error) {
	if !c.principal.Config().Admission.Required {
		return c.backend(ctx), nil
	}
	state := c.principal.Readiness(ctx)
	return newManagedReply(state), state.Err()
}

// serveReadiness needs no token, so it gives no reasons.
func (s *Server) serveReadiness(w http.ResponseWriter, r *http.Request) {
	var out *readinessReply
	if s.principal.Config().Admission.Required {
		if out = newManagedReply(s.principal.Readiness(r.Context())); !out.Ready {
			out.Error = "managed mode is not ready: see box_health or the log for the reason"
		}
	} else {
		backend := brief(s.principal.Backend(r.Context()))
		out = &readinessReply{Ready: backend.Available, Mode: "standard", Backend: backend}
		out.Checks = checks{"backend_available": backend.Available}
	}
	out.Resources = new(s.resources())
	status := http.StatusOK
	if !out.Ready {
		status = http.StatusServiceUnavailable
	}
	writeJSON(w, status, out)
}

type resourcesReply struct {
	Sessions           int  `json:"sessions"`
	ManagedProcesses   int  `json:"managed_processes"`
	CompletedProcesses int  `json:"completed_processes"`
	Creating           int  `json:"creating_session_tasks"`
	Closing            int  `json:"closing_session_tasks"`
	Background         int  `json:"background_tasks"`
	EventLoop          none `json:"event_loop"` // This field and the next describe Python, and are always empty.
	BlockingExecutor   none `json:"blocking_executor"`
}

func (s *Server) resources() resourcesReply {
	n := s.principal.Counts()
	return resourcesReply{
		Sessions: n.Sessions, ManagedProcesses: n.Running, CompletedProcesses: n.Completed,
		Creating: n.Creating, Closing: n.Closing, Background: n.Creating + n.Closing + n.Running,
	}
}

func (s *Server) serveHealth(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Server", "langbox") // `langbox doctor` tells langbox from the original by this header.
	writeJSON(w, http.StatusOK, struct {
		Live      bool           `json:"live"`
		Resources resourcesReply `json:"resources"`
	}{true, s.resources()})
}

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
