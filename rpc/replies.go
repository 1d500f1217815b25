package rpc

import (
	"time"

	"langbox/box"
	"langbox/runtime"
	"langbox/runtime/provision"
	"langbox/runtime/session"
)

// orNull returns nil for a zero value, which is null in JSON.
func orNull[T comparable](value T) *T {
	if value == *new(T) {
		return nil
	}
	return &value
}

// timestamp formats a time in microseconds, the precision of Python's datetime.
func timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000000+00:00") }

type enforcedReply struct {
	Memory bool `json:"memory_mb"`
	PIDs   bool `json:"pids_limit"`
	CPU    bool `json:"cpus"`
}

type execReply struct {
	SessionID       string        `json:"session_id"`
	BackendName     box.Family    `json:"backend_name"`
	Engine          string        `json:"engine"`
	Status          string        `json:"status"`
	ExitCode        *int          `json:"exit_code"`
	Stdout          string        `json:"stdout"`
	Stderr          string        `json:"stderr"`
	DurationMS      int64         `json:"duration_ms"`
	PeakMemoryBytes *int64        `json:"peak_memory_bytes"`
	CPUTimeMS       *float64      `json:"cpu_time_ms"`
	LimitHit        *box.Resource `json:"limit_hit"`
}

func newExecReply(session string, r *box.Result) *execReply {
	out := &execReply{
		SessionID: session, BackendName: r.Backend.Family, Engine: r.Backend.Engine,
		Status: "completed", ExitCode: &r.Code, Stdout: r.Stdout, Stderr: r.Stderr, DurationMS: r.Duration.Milliseconds(),
		PeakMemoryBytes: orNull(r.Usage.PeakMemory),
		CPUTimeMS:       orNull(float64(r.Usage.CPUTime.Microseconds()) / 1000),
		LimitHit:        orNull(r.Usage.LimitHit),
	}
	if r.TimedOut {
		out.Status, out.ExitCode = "timed_out", nil
	}
	return out
}

type storageReply struct {
	Workspace      *box.Bound `json:"workspace"`
	WorkspaceError string     `json:"workspace_error,omitempty"`
	Scratch        *box.Bound `json:"scratch"`
	ScratchMB      *int       `json:"scratch_mb"`
	RootBounded    bool       `json:"root_bounded"`
}

func newStorageReply(b provision.Bounds) storageReply {
	return storageReply{orNull(b.Workspace), b.Missing, orNull(b.Scratch), orNull(b.ScratchMB), b.Root}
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
	spec := info.Spec
	out := &sessionReply{
		SessionID: info.ID, BackendName: spec.Backend, Engine: info.Engine, BackendSessionID: info.SandboxID,
		Generation: info.SandboxID, Status: "idle", IdleTTLSec: orNull(spec.IdleTTLSec),
		Network: spec.Network, Image: spec.Image,
		HostPath: orNull(spec.Workspace.HostPath), HostPathMode: spec.Workspace.Mode, MountPath: spec.Workspace.MountPath,
		Persistent: spec.Persistent, CPUs: spec.Limits.CPUs, MemoryMB: spec.Limits.MemoryMB, PIDsLimit: spec.Limits.PIDs,
		ReadOnlyRootfs: spec.ReadOnlyRoot, WorkspaceQuotaMB: spec.WorkspaceQuotaMB, LimitsEnforced: enforcedReply(info.Enforced),
		Storage: newStorageReply(info.Bounds), CreatedAt: timestamp(info.CreatedAt), LastUsedAt: timestamp(info.LastUsedAt),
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

type processReply struct {
	SessionID     string   `json:"session_id"`
	ProcessID     string   `json:"process_id"`
	Status        string   `json:"status"`
	Command       string   `json:"command"`
	Args          []string `json:"args"`
	Cwd           string   `json:"cwd"`
	EnvKeys       []string `json:"env_keys"`
	Attached      bool     `json:"attached"`
	StartedAt     string   `json:"started_at"`
	ExitedAt      *string  `json:"exited_at"`
	ExitCode      *int     `json:"exit_code"`
	StderrPreview string   `json:"stderr_preview"`
}

func newProcessReply(info session.ProcessInfo) *processReply {
	out := &processReply{
		SessionID: info.Session, ProcessID: info.ID, Status: "running", Command: info.Command, Cwd: info.Dir,
		Args: append([]string{}, info.Args...), EnvKeys: append([]string{}, info.EnvKeys...), // never null
		Attached: info.Attached, StartedAt: timestamp(info.StartedAt), StderrPreview: info.StderrPreview,
	}
	if !info.Running {
		out.Status, out.ExitedAt, out.ExitCode = "exited", new(timestamp(info.ExitedAt)), &info.ExitCode
	}
	return out
}
