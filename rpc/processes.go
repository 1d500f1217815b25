package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime/session"
)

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

func (c call) startProcess(ctx context.Context, in *startRequest) (any, error) {
	if err := c.checkRelayPort(); err != nil {
		return nil, c.refuse(in, err)
	}
	info, err := c.workspace.StartProcess(ctx, string(in.SessionID), in.spec())
	return newProcessReply(info), err
}

func (c call) getProcess(_ context.Context, in *sessionRequest) (any, error) {
	info, err := c.workspace.Process(string(in.SessionID), string(cmp.Or(in.ProcessID, defaultProcess)))
	if err == nil && info.Running {
		err = c.checkRelayPort()
	}
	return newProcessReply(info), err
}

func (c call) stopProcess(ctx context.Context, in *sessionRequest) (any, error) {
	id := string(cmp.Or(in.ProcessID, defaultProcess))
	return field("stopped", id), c.workspace.StopProcess(ctx, string(in.SessionID), id)
}

// checkRelayPort must pass before a process is reported as running. After that report,
// LangBot sends its token and its MCP messages to whichever program listens on the port.
func (s *Server) checkRelayPort() error {
	if s.HoldRelayPort == nil {
		return nil
	}
	err := s.HoldRelayPort()
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w; stop the program that has the port, which `sudo ss -ltnp` shows", err)
	}
	if err != nil {
		return box.ErrUnavailable.Errorf("cannot open the relay port, which MCP servers need: %w", err)
	}
	return nil
}
