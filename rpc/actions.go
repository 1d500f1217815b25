package rpc

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime/config"
	"langbox/runtime/session"
)

var sessionActions = map[string]action{
	wire.ActionPing:               host(call.ping),
	"box_init":                    host(call.initialize),
	"box_health":                  host(call.health),
	"box_get_backend_info":        host(call.backendInfo),
	"box_verify_shared_workspace": host(call.verifySharedWorkspace),
	"box_shutdown":                host(call.shutdown),

	"box_status":                tenant(call.status),
	"box_exec":                  audited(call.exec, call.refuseExec),
	"box_create_session":        audited(call.createSession, call.refuseSession),
	"box_get_session":           long(admitted(call.getSession)),
	"box_get_sessions":          long(admitted(call.getSessions)),
	"box_delete_session":        admitted(call.deleteSession),
	"box_start_managed_process": audited(call.startProcess, call.refuseProcess),
	"box_get_managed_process":   admitted(call.getProcess),
	"box_stop_managed_process":  admitted(call.stopProcess),
}

type none struct{}

func (c call) ping(context.Context, *none) (none, error) { return none{}, nil }

type initReply struct {
	Initialized bool `json:"initialized"`
	NetworkMode bool `json:"network_workspace"`
	Archives    bool `json:"directory_archive"`
	Preflight   bool `json:"artifact_cache_preflight"`
	LargeChunks bool `json:"file_chunk_256k,omitempty"`
}

func (c call) initialize(_ context.Context, sections *config.Sections) (initReply, error) {
	offered := string((*sections)["file_chunk_256k"]) == "true"
	if err := c.principal.Configure(*sections); err != nil {
		c.log.Error("box_init refused", "error", err)
		return initReply{}, err
	}
	c.largeChunks.Store(offered)
	return initReply{Initialized: true, NetworkMode: c.principal.Config().NetworkMode, Archives: true, Preflight: true, LargeChunks: offered}, nil
}

func (c call) shutdown(ctx context.Context, _ *none) (none, error) {
	return none{}, c.principal.DeleteAll(ctx)
}

type marker struct {
	Name   loose.String `json:"marker_name"`
	SHA256 string       `json:"sha256"`
	Size   int          `json:"size"`
}

func (c call) verifySharedWorkspace(_ context.Context, in *marker) (marker, error) {
	content, err := c.principal.ReadMarker(string(in.Name))
	sum := sha256.Sum256(content)
	return marker{in.Name, hex.EncodeToString(sum[:]), len(content)}, err
}

func (c call) exec(ctx context.Context, in *specRequest) (*execReply, error) {
	r, err := in.request()
	if err != nil {
		c.refuseExec(in, err)
		return nil, err
	}
	r.AwaitTurn = c.awaitTurn
	result, err := c.workspace.Exec(ctx, r)
	if err != nil {
		return nil, err
	}
	return newExecReply(r.Session, result), nil
}

func (c call) refuseExec(in *specRequest, why error) {
	if scope, err := scopeOf(&c.context); err == nil {
		c.principal.RefuseCommand(scope, &box.Request{Session: string(in.SessionID), Command: in.command()}, why)
	}
}

func (c call) createSession(ctx context.Context, in *specRequest) (*sessionReply, error) {
	r, err := in.request()
	if err != nil {
		c.refuseSession(in, err)
		return nil, err
	}
	info, err := c.workspace.Create(ctx, r)
	return c.newSessionReply(info), err
}

func (c call) refuseSession(in *specRequest, why error) {
	if scope, err := scopeOf(&c.context); err == nil {
		c.principal.RefuseSession(scope, string(in.SessionID), why)
	}
}

type sessionRequest struct {
	SessionID loose.String `json:"session_id"`
}

func (c call) getSession(_ context.Context, in *sessionRequest) (*sessionReply, error) {
	info, err := c.workspace.Session(string(in.SessionID))
	return c.newSessionReply(info), err
}

type sessionsReply struct {
	Sessions []*sessionReply `json:"sessions"`
}

func (c call) getSessions(context.Context, *none) (sessionsReply, error) {
	out := sessionsReply{[]*sessionReply{}}
	for _, info := range c.workspace.Sessions() {
		out.Sessions = append(out.Sessions, c.newSessionReply(info))
	}
	return out, nil
}

type deleteReply struct {
	Deleted loose.String `json:"deleted"`
}

func (c call) deleteSession(ctx context.Context, in *sessionRequest) (deleteReply, error) {
	return deleteReply{in.SessionID}, c.workspace.Delete(ctx, string(in.SessionID))
}

const defaultProcess = "default"

type startRequest struct {
	SessionID loose.String `json:"session_id"`
	Spec      struct {
		ProcessID loose.String      `json:"process_id"`
		Command   loose.String      `json:"command"`
		Args      []string          `json:"args"`
		Env       map[string]string `json:"env"`
		Cwd       loose.String      `json:"cwd"`
		MemoryMB  loose.Int         `json:"memory_mb"`
	} `json:"spec"`
}

func (r *startRequest) spec() *session.ProcessSpec {
	return &session.ProcessSpec{
		ID:       string(cmp.Or(r.Spec.ProcessID, defaultProcess)),
		Command:  string(r.Spec.Command),
		Args:     r.Spec.Args,
		Env:      r.Spec.Env,
		Dir:      string(cmp.Or(r.Spec.Cwd, box.WorkspacePath)),
		MemoryMB: int(r.Spec.MemoryMB),
	}
}

func (c call) startProcess(ctx context.Context, in *startRequest) (*processReply, error) {
	if err := c.checkRelayPort(); err != nil {
		c.refuseProcess(in, err)
		return nil, err
	}
	info, err := c.workspace.StartProcess(ctx, string(in.SessionID), in.spec())
	return newProcessReply(info), err
}

func (c call) refuseProcess(in *startRequest, why error) {
	if scope, err := scopeOf(&c.context); err == nil {
		c.principal.RefuseProcess(scope, string(in.SessionID), in.spec(), why)
	}
}

type processRequest struct {
	SessionID loose.String `json:"session_id"`
	ProcessID loose.String `json:"process_id"`
}

func (r *processRequest) id() string { return string(cmp.Or(r.ProcessID, defaultProcess)) }

func (c call) getProcess(_ context.Context, in *processRequest) (*processReply, error) {
	info, err := c.workspace.Process(string(in.SessionID), in.id())
	if err == nil && info.Running {
		err = c.checkRelayPort()
	}
	return newProcessReply(info), err
}

type stopReply struct {
	Stopped string `json:"stopped"`
}

func (c call) stopProcess(ctx context.Context, in *processRequest) (stopReply, error) {
	return stopReply{in.id()}, c.workspace.StopProcess(ctx, string(in.SessionID), in.id())
}
