package rpc

import (
	"context"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime"
)

type enforcedReply struct {
	Memory bool `json:"memory_mb"`
	PIDs   bool `json:"pids_limit"`
	CPU    bool `json:"cpus"`
}

type storageReply struct {
	Workspace      *box.Bound `json:"workspace"`
	WorkspaceError string     `json:"workspace_error,omitempty"`
	Scratch        *box.Bound `json:"scratch"`
	ScratchMB      *int       `json:"scratch_mb"`
	RootBounded    bool       `json:"root_bounded"`
}

type sessionReply struct {
	SessionID        string        `json:"session_id"`
	BackendName      box.Family    `json:"backend_name"`
	Engine           string        `json:"engine"`
	BackendSessionID string        `json:"backend_session_id"`
	Generation       string        `json:"session_generation"`
	Status           string        `json:"status"`
	IdleTTLSec       *int          `json:"idle_ttl_sec"`
	Network          box.Network   `json:"network"`
	Image            string        `json:"image"`
	HostPath         *string       `json:"host_path"`
	HostPathMode     box.Mode      `json:"host_path_mode"`
	MountPath        string        `json:"mount_path"`
	Persistent       bool          `json:"persistent"`
	CPUs             float64       `json:"cpus"`
	MemoryMB         int           `json:"memory_mb"`
	PIDsLimit        int           `json:"pids_limit"`
	ReadOnlyRootfs   bool          `json:"read_only_rootfs"`
	WorkspaceQuotaMB int           `json:"workspace_quota_mb"`
	LimitsEnforced   enforcedReply `json:"limits_enforced"`
	Storage          storageReply  `json:"storage"`
	CreatedAt        string        `json:"created_at"`
	LastUsedAt       string        `json:"last_used_at"`

	ManagedProcesses map[string]*processReply `json:"managed_processes,omitempty"`
	ManagedProcess   *processReply            `json:"managed_process,omitempty"`
}

func (c call) newSessionReply(info runtime.SessionInfo) *sessionReply {
	spec, b := info.Spec, info.Bounds
	out := &sessionReply{
		SessionID: info.ID, BackendName: spec.Backend, Engine: info.Engine, BackendSessionID: info.SandboxID,
		Generation: info.SandboxID, Status: "idle", IdleTTLSec: orNull(spec.IdleTTLSec),
		Network: spec.Network, Image: spec.Image, Persistent: spec.Persistent, ReadOnlyRootfs: spec.ReadOnlyRoot,
		HostPath: orNull(spec.Workspace.HostPath), HostPathMode: spec.Workspace.Mode, MountPath: spec.Workspace.MountPath,
		CPUs: spec.Limits.CPUs, MemoryMB: spec.Limits.MemoryMB, PIDsLimit: spec.Limits.PIDs,
		WorkspaceQuotaMB: spec.WorkspaceQuotaMB, LimitsEnforced: enforcedReply(info.Enforced),
		CreatedAt: timestamp(info.CreatedAt), LastUsedAt: timestamp(info.LastUsedAt),
		Storage:          storageReply{orNull(b.Workspace), b.Missing, orNull(b.Scratch), orNull(b.ScratchMB), b.Root},
		ManagedProcesses: map[string]*processReply{},
	}
	switch {
	case info.Closing:
		out.Status = "closing"
	case info.Busy:
		out.Status = "running"
	}
	if c.principal.Config().NetworkMode && spec.Workspace.Mode != box.Unmounted {
		out.HostPath = &info.Folder
	}
	for _, process := range info.Processes {
		out.ManagedProcesses[process.ID] = newProcessReply(process)
	}
	out.ManagedProcess = out.ManagedProcesses[defaultProcess]
	return out
}

func (c call) createSession(ctx context.Context, in *specRequest) (any, error) {
	r := in.request()
	if err := in.complete(&r.Spec); err != nil {
		return nil, c.refuse(in, err)
	}
	info, err := c.workspace.Create(ctx, r)
	return c.newSessionReply(info), err
}

// A sessionRequest names a session, and for some actions one of its processes.
type sessionRequest struct {
	SessionID loose.String `json:"session_id"`
	ProcessID loose.String `json:"process_id"`
}

func (c call) getSession(_ context.Context, in *sessionRequest) (any, error) {
	info, err := c.workspace.Session(string(in.SessionID))
	return c.newSessionReply(info), err
}

func (c call) getSessions(context.Context, *none) (any, error) {
	return field("sessions", each(c.workspace.Sessions(), c.newSessionReply)), nil
}

func (c call) deleteSession(ctx context.Context, in *sessionRequest) (any, error) {
	return field("deleted", in.SessionID), c.workspace.Delete(ctx, string(in.SessionID))
}

func (c call) shutdown(ctx context.Context, _ *none) (any, error) {
	return none{}, c.principal.DeleteAll(ctx)
}
