package rpc

import (
	"context"
	"net/http"

	"langbox/box"
	"langbox/runtime/backends"
	"langbox/runtime/config"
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
	Details        *detailsReply   `json:"details,omitempty"`
}

func newBackendReply(choice backends.Choice) backendReply {
	out := backendReply{Available: choice.Err == nil}
	if choice.Err != nil {
		out.Error = choice.Err.Error()
	}
	if choice.Backend != nil {
		out.Name, out.Engine, out.Unsafe = new(choice.Backend.Traits().Family), choice.Backend.Traits().Engine, !choice.Backend.Traits().Isolated
		out.LimitsEnforced, out.Cgroups, out.PassedOver = new(enforcedReply(choice.Abilities.Enforced)), choice.Abilities.Cgroups, choice.Passed
	}
	return out
}

func (c call) backendInfo(ctx context.Context, _ *none) (backendReply, error) {
	if !c.principal.Config().Admission.Required {
		return newBackendReply(c.principal.Backend(ctx)), nil
	}
	readiness := c.principal.Readiness(ctx)
	out := newBackendReply(readiness.Choice)
	out.Readiness = newManagedReply(readiness)
	out.Available, out.Error = out.Readiness.Ready, out.Readiness.Error
	return out, nil
}

// quotaReply says whether the kernel can enforce workspace_quota_mb in the default workspace.
type quotaReply struct {
	Available bool       `json:"available"`
	Method    *box.Bound `json:"method"`
	Error     string     `json:"error,omitempty"`
}

func newQuotaReply(method box.Bound, err error) quotaReply {
	if err != nil {
		return quotaReply{Error: err.Error()}
	}
	return quotaReply{Available: true, Method: &method}
}

type capacityReply struct {
	Limit     int `json:"limit"`
	Used      int `json:"used"`
	Remaining int `json:"remaining"`
}

// ceilingReply is for all local sandboxes together. A limit is null unless it is in force.
type ceilingReply struct {
	MemoryMB     *int64        `json:"memory_mb"`
	MemoryUsedMB int64         `json:"memory_used_mb"`
	PIDs         *int          `json:"pids"`
	PIDsUsed     int           `json:"pids_used"`
	AvailableMB  int64         `json:"machine_available_mb"`
	Short        *box.Resource `json:"short"`
}

func newCeilingReply(use box.CeilingUse) ceilingReply {
	return ceilingReply{orNull(use.MaxMemory >> 20), use.Memory >> 20, orNull(use.MaxPIDs), use.PIDs, use.FreeMemory >> 20, orNull(use.Short)}
}

type statusReply struct {
	Backend        backendReply `json:"backend"`
	ConnectorError string       `json:"connector_error,omitempty"` // LangBot's web UI shows it
	activityReply
	SessionTTLSec int           `json:"session_ttl_sec"`
	Limits        config.Caps   `json:"limits"`
	Ceiling       ceilingReply  `json:"ceiling"`
	Capacity      capacityReply `json:"capacity"`
	HardQuota     quotaReply    `json:"hard_quota"`
	Spares        int           `json:"spare_sandboxes"`
}

func (c call) status(ctx context.Context, _ *none) (statusReply, error) {
	backend, err := c.backendInfo(ctx, nil)
	out := statusReply{
		Backend: backend, activityReply: c.activity(), ConnectorError: backend.Error, SessionTTLSec: int(c.runtime.IdleTTL.Seconds()),
		Limits: c.principal.Config().Limits.Caps, Capacity: capacityReply(c.workspace.Capacity()), HardQuota: newQuotaReply(c.principal.QuotaMethod()),
		Spares: c.principal.Spares(),
	}
	out.Ceiling = newCeilingReply(c.runtime.CeilingUse())
	return out, err
}

type activityReply struct {
	ActiveSessions   int `json:"active_sessions"`
	ManagedProcesses int `json:"managed_processes"`
}

func (c call) activity() (out activityReply) {
	for _, session := range c.workspace.Sessions() {
		out.ActiveSessions++
		out.ManagedProcesses += session.Running
	}
	return out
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
