package rpc

import (
	"context"
	"net/http"

	"langbox/runtime/backends"
	"langbox/runtime/readiness"
)

type readinessReply struct {
	Ready     bool                     `json:"ready"`
	Mode      string                   `json:"mode"`
	Backend   backendReply             `json:"backend"`
	Checks    map[readiness.Check]bool `json:"checks"`
	Soft      *bool                    `json:"unsafe_soft_storage_limits,omitempty"`
	Error     string                   `json:"error,omitempty"`
	Resources *resourcesReply          `json:"resources,omitempty"`
}

// detailsReply has the raw result of each check, also for a failure that the configuration allows.
type detailsReply map[readiness.Check]bool

// brief leaves out the error texts, because they contain host paths.
func brief(choice backends.Choice) backendReply {
	full := newBackendReply(choice)
	return backendReply{Name: full.Name, Available: full.Available, Engine: full.Engine, Unsafe: full.Unsafe}
}

func newManagedReply(r *readiness.Readiness) *readinessReply {
	out := &readinessReply{Ready: true, Mode: "grant_enforced", Backend: brief(r.Choice), Checks: map[readiness.Check]bool{}, Soft: &r.AllowSoft}
	details := detailsReply{}
	for check, failure := range r.Findings {
		out.Checks[check], details[check] = r.Passed(check), failure == nil
	}
	const older, newer = "hard_skill_storage_quota", "hard_read_only_mount_quota"
	out.Checks[newer], details[newer] = out.Checks[older], details[older]
	out.Backend.Details = &details
	if err := r.Err(); err != nil {
		out.Ready, out.Error = false, err.Error()
	}
	return out
}

func (c call) health(ctx context.Context, _ *none) (any, error) {
	if !c.principal.Config().Admission.Required {
		return c.backendInfo(ctx, nil)
	}
	readiness := c.principal.Readiness(ctx)
	return newManagedReply(readiness), readiness.Err()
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
		out = &readinessReply{Ready: backend.Available, Mode: "standard", Backend: backend, Checks: map[readiness.Check]bool{"backend_available": backend.Available}}
	}
	out.Resources = new(s.resources())
	status := http.StatusOK
	if !out.Ready {
		status = http.StatusServiceUnavailable
	}
	writeJSON(w, status, out)
}
