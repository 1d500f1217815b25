package rpc

import (
	"context"
	"net/http"

	"langbox/box"
	"langbox/internal/config"
	"langbox/runtime"
)

type backendReply struct {
	Name           *box.Family    `json:"name"`
	Available      bool           `json:"available"`
	Engine         string         `json:"engine,omitempty"`
	Unsafe         bool           `json:"unsafe_direct_execution,omitempty"`
	LimitsEnforced *enforcedReply `json:"limits_enforced,omitempty"`
	Cgroups        string         `json:"cgroups,omitempty"`
	PassedOver     string         `json:"passed_over,omitempty"`
	Error          string         `json:"error,omitempty"`
}

func newBackendReply(choice runtime.Choice) backendReply {
	out := backendReply{Available: choice.Err == nil}
	if choice.Err != nil {
		out.Error = choice.Err.Error()
	}
	if choice.Backend != nil {
		out.Name, out.Engine, out.Unsafe = new(choice.Backend.Family()), choice.Backend.Engine(), !choice.Abilities.Isolated
		out.LimitsEnforced, out.Cgroups, out.PassedOver = new(enforcedReply(choice.Abilities.Enforced)), choice.Abilities.Cgroups, choice.Passed
	}
	return out
}

func (c call) backendInfo(ctx context.Context, _ *none) (backendReply, error) {
	return newBackendReply(c.principal.Backend(ctx)), nil
}

type statusReply struct {
	Backend          backendReply `json:"backend"`
	ConnectorError   string       `json:"connector_error,omitempty"` // LangBot's web UI shows it
	ActiveSessions   int          `json:"active_sessions"`
	ManagedProcesses int          `json:"managed_processes"`
	SessionTTLSec    int          `json:"session_ttl_sec"`
	Limits           config.Caps  `json:"limits"`
}

func (c call) status(ctx context.Context, _ *none) (statusReply, error) {
	out := statusReply{Backend: newBackendReply(c.principal.Backend(ctx)), SessionTTLSec: int(c.idleTTL.Seconds()), Limits: c.principal.Config().Limits.Caps}
	out.ConnectorError = out.Backend.Error
	for _, session := range c.workspace.Sessions() {
		out.ActiveSessions++
		out.ManagedProcesses += session.Running
	}
	return out, nil
}

type resourcesReply struct {
	Sessions           int  `json:"sessions"`
	ManagedProcesses   int  `json:"managed_processes"`
	CompletedProcesses int  `json:"completed_processes"`
	Creating           int  `json:"creating_session_tasks"`
	Closing            int  `json:"closing_session_tasks"`
	Background         int  `json:"background_tasks"`
	EventLoop          none `json:"event_loop"` // these two describe Python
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
	writeJSON(w, http.StatusOK, struct {
		Live      bool           `json:"live"`
		Resources resourcesReply `json:"resources"`
	}{true, s.resources()})
}

// serveReadiness needs no token, so it gives no reasons: they name paths of the host.
func (s *Server) serveReadiness(w http.ResponseWriter, r *http.Request) {
	full := newBackendReply(s.principal.Backend(r.Context()))
	var out struct {
		Ready   bool         `json:"ready"`
		Mode    string       `json:"mode"`
		Backend backendReply `json:"backend"`
		Checks  struct {
			BackendAvailable bool `json:"backend_available"`
		} `json:"checks"`
		Resources resourcesReply `json:"resources"`
	}
	out.Ready, out.Mode, out.Checks.BackendAvailable, out.Resources = full.Available, "standard", full.Available, s.resources()
	out.Backend = backendReply{Name: full.Name, Available: full.Available, Engine: full.Engine, Unsafe: full.Unsafe}
	status := http.StatusOK
	if !out.Ready {
		status = http.StatusServiceUnavailable
	}
	writeJSON(w, status, out)
}
