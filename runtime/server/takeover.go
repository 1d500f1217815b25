package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/internal/statedir"
	"langbox/runtime/provision"
)

// recordName is in the directory of the server's sandbox, which only the daemon can read.
const recordName = "server.json"

// A record is what the next daemon needs to go on with a server, and to start it again. It has the server's variables.
type record struct {
	Version int               `json:"version"`
	Name    string            `json:"name"`
	Args    []string          `json:"args"`
	Dir     string            `json:"dir"`
	Env     map[string]string `json:"env"`
	Layout  provision.Layout  `json:"layout"`
	Handle  string            `json:"handle"` // of the inner process, if that has the client's messages
	Paused  bool              `json:"paused"`
	Talk    conversation      `json:"conversation"`
}

const version = 1

func (p *Process) save() {
	if p.request.Linger == 0 {
		return
	}
	p.saving.Lock()
	defer p.saving.Unlock()
	r := record{Version: version, Name: p.server.Name, Args: p.command.Args[1:], Dir: p.command.Dir, Env: p.command.Env}
	_, r.Layout = p.sandbox.Current()
	p.mu.Lock()
	r.Paused, r.Talk = p.paused, p.talk
	r.Talk.Pending = nil // A list that is out of date would keep the server busy for ever.
	if errors.Is(context.Cause(p.ctx), errSuspended) {
		r.Talk.Pending = maps.Clone(p.talk.Pending)
	}
	if p.open {
		r.Handle = p.inner.Handle()
	}
	p.mu.Unlock()
	if err := p.session.Provisioner.State.Record(filepath.Join(p.sandbox.Dir, recordName), r); err != nil {
		p.session.Provisioner.Log.Warn("a record was not written, so a restart may end an MCP server", "error", err)
	}
}

// Suspend implements [box.Process]. Call [Process.Detach] afterwards.
func (p *Process) Suspend() {
	proc.Wait(openWait, p.ready) // A server without a sandbox would be lost.
	p.update(func() { p.cancel(errSuspended) })
	if inner := p.latest(); inner != nil {
		inner.Suspend()
	}
}

// Detach leaves the sandbox to the next daemon, or else destroys it.
func (p *Process) Detach() {
	<-p.done
	p.visitors.Wait()
	if p.sandbox == nil {
		return
	}
	if p.save(); p.sandbox.Detach() != nil {
		p.session.close(p.sandbox)
	}
}

// Resume takes over the server whose sandbox has the directory dir, if check accepts that sandbox.
// If it fails, the sweep of the state directory ends the sandbox.
func (s *Session) Resume(
	ctx context.Context, id, handle, dir string, budget box.Limits, check func(*provision.Sandbox) error,
) (*Process, error) {
	var r record
	if err := statedir.ReadJSON(filepath.Join(dir, recordName), &r); err != nil {
		return nil, err
	}
	if r.Version != version || len(r.Args) == 0 {
		return nil, fmt.Errorf("its record has version %d, and this langbox reads %d", r.Version, version)
	}
	cmd := box.Program(r.Args...)
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.Budget = r.Dir, r.Env, true, &budget
	p := s.newProcess(box.Server{ID: id, Name: r.Name}, cmd, handle)

	budgets := map[string]box.Limits{}
	if r.Handle != "" {
		budgets[r.Handle] = budget
	}
	sandbox, err := s.Provisioner.Resume(ctx, p.request, dir, r.Layout, budgets)
	if err != nil {
		return nil, err
	}
	p.inner = sandbox.Inherited[r.Handle]
	if r.Handle != "" && p.inner == nil && !r.Talk.isIdle(p.mayStop) {
		err = errors.New("its process is gone")
	}
	if err = errors.Join(err, check(sandbox)); err != nil {
		return nil, errors.Join(err, sandbox.Close(ctx))
	}

	s.Provisioner.State.Keep(dir)
	p.sandbox, p.paused, p.talk = sandbox, r.Paused, r.Talk
	if p.inner != nil {
		p.open, p.stdout = true, p.inner.Stdout()
	}
	close(p.ready)
	go p.supervise(func() error { return nil })
	return p, nil
}
