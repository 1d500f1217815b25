package server

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"sync"
	"time"

	"langbox/box"
	"langbox/runtime/provision"
)

// A Process is a server from its start to its end. It implements [box.Process].
// One goroutine, in supervise, starts the inner processes, of which at most one runs at a time.
type Process struct {
	session *Session
	server  box.Server
	request *provision.Request
	command *box.Command // relocated
	handle  string
	mayStop bool // also after it has been called

	ctx      context.Context // ends when the server is to end, or is left to the next daemon
	cancel   context.CancelCauseFunc
	stderr   *io.PipeWriter
	messages io.Reader
	ready    chan struct{} // closed once sandbox is set, or will never be
	sandbox  *provision.Sandbox
	resolved *box.Command   // what last started; only supervise uses it
	visitors sync.WaitGroup // added to with mu held, and only before ctx ends

	done   chan struct{} // closed once result and err are set
	result box.Result
	err    error

	saving sync.Mutex // keeps an older record from replacing a newer one; taken before mu

	mu      sync.Mutex // guards the rest
	changed sync.Cond
	inner   box.Process // the latest, until it is released
	open    bool        // inner takes the client's messages
	stdout  io.Reader   // of inner, from when it opens until its end has been read
	paused  bool        // inner has been stopped, and another follows
	wanted  bool        // a message waits for the next inner process
	upgrade bool        // the operator has asked for an upgrade
	talk    conversation
}

var (
	errStopped   = errors.New("the server was stopped")
	errSuspended = errors.New("the runtime is restarting")
)

func (s *Session) newProcess(server box.Server, cmd *box.Command, handle string) *Process {
	p := &Process{
		session: s, server: server, request: s.Request(server), command: cmd, handle: handle,
		mayStop: bool(s.Rules.Of(server).StopWhenIdle), ready: make(chan struct{}), done: make(chan struct{}),
	}
	p.changed.L = &p.mu
	p.messages, p.stderr = io.Pipe()
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	context.AfterFunc(p.ctx, func() { p.update(func() {}) })
	return p
}

// Start starts a server in the background, because its installation can take minutes. cmd is a [box.Program].
// Its failures show in its standard error. opened is called once [Process.Dir] is known.
func (s *Session) Start(id string, cmd *box.Command, opened func()) *Process {
	p := s.newProcess(box.Server{ID: id, Name: NameOf(cmd.Args[1:])}, relocate(id, cmd), "server-"+rand.Text())
	go p.supervise(func() error {
		defer opened()
		defer close(p.ready)
		return p.openSandbox(ProjectOf(cmd.Dir) == id)
	})
	return p
}

// update changes the guarded fields, and wakes all who wait for them.
func (p *Process) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.changed.Broadcast()
}

// awaitLocked reports false if the server is ending.
func (p *Process) awaitLocked(condition func() bool) bool {
	for !condition() && p.ctx.Err() == nil {
		p.changed.Wait()
	}
	return p.ctx.Err() == nil
}

// Server returns the server's id and name.
func (p *Process) Server() box.Server { return p.server }

// Dir returns the directory of the server's sandbox, or "" while it has none.
func (p *Process) Dir() string {
	select {
	case <-p.ready:
		if p.sandbox != nil {
			return p.sandbox.Dir
		}
	default:
	}
	return ""
}

func (p *Process) visit(ctx context.Context) (context.Context, *provision.Sandbox, func(), error) {
	select {
	case <-p.ready:
	case <-ctx.Done():
		return nil, nil, nil, context.Cause(ctx)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil || p.sandbox == nil {
		return nil, nil, nil, box.ErrProcessConflict.Errorf("the MCP server %s is ending", p.server.Name)
	}
	p.visitors.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(p.ctx, func() { cancel(box.ErrProcessConflict.Errorf("%w", context.Cause(p.ctx))) })
	return ctx, p.sandbox, func() {
		stop()
		cancel(nil)
		p.visitors.Done()
	}, nil
}

// Stdin implements [box.Process]. Each write must be one message.
func (p *Process) Stdin() io.WriteCloser { return input{p} }

type input struct{ *Process }

func (p input) Write(line []byte) (int, error) {
	p.mu.Lock()
	isOpen := p.awaitLocked(func() bool {
		if !p.open && !p.wanted {
			p.wanted = true
			p.changed.Broadcast()
		}
		return p.open
	})
	inner, matters := p.inner, isOpen && p.talk.sent(line)
	p.mu.Unlock()
	if !isOpen {
		return 0, context.Cause(p.ctx)
	}

	if matters {
		p.update(func() {})
		p.save()
	}
	return inner.Stdin().Write(line)
}

// MakeRoom implements [box.MakeRoom].
func (p input) MakeRoom(size int) bool {
	inner := p.latest()
	return inner != nil && box.MakeRoom(inner.Stdin(), size)
}

// Close is the first step of stopping the server.
func (p input) Close() error {
	p.cancel(errStopped)
	if inner := p.latest(); inner != nil {
		return inner.Stdin().Close()
	}
	return nil
}

// Stdout implements [box.Process]. It holds nothing back, so what has not been read stays for the next daemon.
func (p *Process) Stdout() io.Reader { return output{p} }

type output struct{ *Process }

func (p output) Read(buffer []byte) (int, error) {
	for {
		p.mu.Lock()
		p.awaitLocked(func() bool { return p.stdout != nil })
		from := p.stdout
		p.mu.Unlock()
		if from == nil {
			return 0, io.EOF
		}

		n, err := from.Read(buffer)
		if n == 0 && err != nil {
			p.update(func() { p.stdout = nil })
			continue
		}
		p.mu.Lock()
		p.talk.received(buffer[:n])
		p.mu.Unlock()
		return n, nil
	}
}

// Stderr implements [box.Process]. It also has langbox's notes.
func (p *Process) Stderr() io.Reader { return p.messages }

// Resize implements [box.Process].
func (*Process) Resize(box.WindowSize) {}

func (p *Process) latest() box.Process {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inner
}

// Load implements [box.Process]. A server that is stopped for now uses nothing.
func (p *Process) Load() box.Load {
	if inner := p.latest(); inner != nil {
		return inner.Load()
	}
	return box.Load{}
}

// Done implements [box.Process].
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait implements [box.Process].
func (p *Process) Wait() (box.Result, error) {
	<-p.done
	return p.result, p.err
}

// Stop implements [box.Process].
func (p *Process) Stop(grace time.Duration) (err error) {
	p.cancel(errStopped)
	if inner := p.latest(); inner != nil {
		err = inner.Stop(grace)
	}
	<-p.done
	return err
}

// Handle implements [box.Process].
func (p *Process) Handle() string { return p.handle }

// Release implements [box.Process]. It destroys the sandbox.
func (p *Process) Release() {
	p.visitors.Wait()
	if p.inner != nil {
		p.inner.Release()
	}
	if p.sandbox != nil {
		p.session.close(p.sandbox)
	}
}
