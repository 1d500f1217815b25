package rpc

import (
	"context"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime"
)

var inventoryActions = map[string]action{
	"box_get_backends":         host(call.getBackends),
	"box_get_storage_analysis": tenant(call.getStorageAnalysis),
}

type backendsRequest struct {
	Refresh       loose.Bool      `json:"refresh"`
	Account       *accountRequest `json:"e2b_config"`
	CheckTemplate loose.Bool      `json:"validate_e2b_template"`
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

type backendsReply struct {
	Backends []backendStatusReply `json:"backends"`
}

func (c call) getBackends(ctx context.Context, in *backendsRequest) (out backendsReply, err error) {
	account, err := in.Account.account()
	if err != nil {
		return out, err
	}
	for _, status := range c.principal.BackendStatuses(ctx, runtime.BackendQuery{Refresh: bool(in.Refresh), Account: account, CheckTemplate: bool(in.CheckTemplate)}) {
		reply := backendStatusReply{Name: status.Family, Engine: status.Engine, Available: status.Err == nil, Reason: orNull(status.Reason), Processes: status.Processes}
		if status.Err != nil {
			reply.Error = status.Err.Error()
		}
		// The runtime enforces these three limits itself, on every backend.
		reply.Limits.Timeout, reply.Limits.IdleTTL, reply.Limits.Sessions = true, true, true
		reply.Limits.enforcedReply, reply.Limits.Quota = enforcedReply(status.Enforced), status.Quota
		out.Backends = append(out.Backends, reply)
	}
	return out, nil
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

func (c call) getStorageAnalysis(ctx context.Context, _ *none) (analysisReply, error) {
	out := analysisReply{Directories: []directoryReply{}, activityReply: c.activity()}
	for _, p := range c.workspace.AnalyseStorage(ctx) {
		reply := directoryReply{p.Key, p.Path, "detail", orNull(p.Parent), p.Exists, p.Bytes, p.Files, p.Errors, "runtime_host"}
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
