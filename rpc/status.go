package rpc

import (
	"context"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime"
	"langbox/runtime/config"
)

// quotaReply says whether the kernel can enforce workspace_quota_mb in the default workspace.
type quotaReply struct {
	Available bool       `json:"available"`
	Method    *box.Bound `json:"method"`
	Error     string     `json:"error,omitempty"`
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

func (c call) status(ctx context.Context, _ *none) (any, error) {
	backend, use := c.backend(ctx), c.runtime.CeilingUse()
	method, err := c.principal.QuotaMethod()
	quota := quotaReply{Available: true, Method: &method}
	if err != nil {
		quota = quotaReply{Error: err.Error()}
	}
	return statusReply{
		Backend: backend, ConnectorError: backend.Error, activityReply: c.activity(),
		SessionTTLSec: int(c.runtime.IdleTTL.Seconds()), Limits: c.principal.Config().Limits.Caps,
		Capacity: capacityReply(c.workspace.Capacity()), HardQuota: quota, Spares: c.principal.Spares(),
		Ceiling: ceilingReply{
			MemoryMB: orNull(use.MaxMemory >> 20), MemoryUsedMB: use.Memory >> 20, AvailableMB: use.FreeMemory >> 20,
			PIDs: orNull(use.MaxPIDs), PIDsUsed: use.PIDs, Short: orNull(use.Short),
		},
	}, nil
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

type backendsRequest struct {
	Refresh       loose.Bool  `json:"refresh"`
	Account       *config.E2B `json:"e2b_config"`
	CheckTemplate loose.Bool  `json:"validate_e2b_template"`
}

type backendStatusReply struct {
	Name      box.Family      `json:"name"`
	Engine    string          `json:"engine,omitempty"`
	Available bool            `json:"available"`
	Reason    *runtime.Reason `json:"reason"`
	Error     string          `json:"error,omitempty"`
	Processes bool            `json:"managed_processes"`
	Limits    struct {
		enforcedReply
		Timeout  bool `json:"timeout_sec"`
		IdleTTL  bool `json:"idle_ttl_sec"`
		Sessions bool `json:"max_sessions"`
		Quota    bool `json:"workspace_quota_mb"`
	} `json:"limit_capabilities"`
}

func (c call) getBackends(ctx context.Context, in *backendsRequest) (_ any, err error) {
	query := runtime.BackendQuery{Refresh: bool(in.Refresh), CheckTemplate: bool(in.CheckTemplate)}
	if in.Account != nil {
		if query.Account, err = in.Account.SessionAccount(); err != nil {
			return nil, err
		}
	}
	return field("backends", each(c.principal.BackendStatuses(ctx, query), newBackendStatusReply)), nil
}

func newBackendStatusReply(status runtime.BackendStatus) backendStatusReply {
	out := backendStatusReply{Name: status.Family, Engine: status.Engine, Available: true, Processes: status.Processes}
	if status.Err != nil {
		out.Available, out.Reason, out.Error = false, &status.Reason, status.Err.Error()
	}
	// The runtime enforces these three limits itself, on every backend.
	out.Limits.Timeout, out.Limits.IdleTTL, out.Limits.Sessions = true, true, true
	out.Limits.enforcedReply, out.Limits.Quota = enforcedReply(status.Enforced), status.Quota
	return out
}

type directoryReply struct {
	Key    string  `json:"key"`
	Path   string  `json:"path"`
	Kind   string  `json:"kind"`
	Parent *string `json:"parent_key"`
	Exists bool    `json:"exists"`
	Bytes  int64   `json:"size_bytes"`
	Files  int     `json:"file_count"`
	Errors int     `json:"error_count"`
	Scope  string  `json:"scope"`
}

type analysisReply struct {
	Bytes       int64            `json:"size_bytes"`
	Directories []directoryReply `json:"directories"`
	activityReply
}

func (c call) getStorageAnalysis(ctx context.Context, _ *none) (any, error) {
	out := analysisReply{Directories: []directoryReply{}, activityReply: c.activity()}
	for _, p := range c.workspace.AnalyseStorage(ctx) {
		reply := directoryReply{
			Key: p.Key, Path: p.Path, Kind: "detail", Parent: orNull(p.Parent), Scope: "runtime_host",
			Exists: p.Exists, Bytes: p.Bytes, Files: p.Files, Errors: p.Errors,
		}
		if p.Parent == "" {
			reply.Kind, out.Bytes = "root", out.Bytes+p.Bytes
		}
		if p.InSandbox {
			reply.Scope = "sandbox_sessions"
		}
		out.Directories = append(out.Directories, reply)
	}
	return out, nil
}
