// Package relay supervises a long-lived process, typically a stdio MCP
// server, and relays whole lines between it and one client at a time.
package relay

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"langbox/box"
	"langbox/internal/proc"
)

const (
	// previewLength is how many characters of standard error are kept.
	previewLength = 4000

	// drainTimeout is how long an attached client has to read the remaining output of an exited process.
	drainTimeout = 5 * time.Second

	killedCode = 137
)

// A Process is a supervised [box.Process].
type Process struct {
	process box.Process
	limits  box.Limits
	started time.Time
	stderr  tail

	exited     chan struct{} // closed once exit and ended are set
	exit       box.Result
	ended      time.Time
	outputDone chan struct{} // closed when no more lines will come
	released   chan struct{}

	suspended  chan struct{}
	stderrRead chan struct{}
	spool      spool // used only by readOutput

	activeSlot chan struct{} // a lock that the active client holds
	input      chan []byte
	inputSpace *semaphore.Weighted // bytes of input
	requests   requestTable

	mu       sync.Mutex
	client   *Attachment   // guarded by mu
	attached chan struct{} // guarded by mu; closed while there is a client
	waiting  int           // guarded by mu
	stopped  chan struct{} // guarded by mu; nil until Stop, and closed once that has ended the tree
}

// Supervise starts to supervise a process, which must have a standard input.
func Supervise(process box.Process, limits box.Limits) *Process {
	return Past{}.Supervise(process, limits)
}

// A Past is the state of a process that survives a restart of the daemon. Use the
// zero value for a process that ends with the daemon.
type Past struct {
	Spool string // the file for output that has been read but not delivered
	State State  // the last state that an earlier daemon saved, if any

	Stderr io.Writer // if set, gets a copy of standard error, with the saved preview and the notes of langbox
}

// Supervise is like the function [Supervise], for a process with saved state.
func (past Past) Supervise(process box.Process, limits box.Limits) *Process {
	p := past.newProcess()
	p.process, p.limits = process, limits
	go p.writeInput()
	go p.readOutput()
	go p.supervise()
	return p
}

// Ended returns the record of a process that no longer exists. If the saved
// state is running, the process is reported as killed.
func (past Past) Ended() *Process {
	p := past.newProcess()
	if p.exit.Code, p.ended = past.State.ExitCode, past.State.ExitedAt; past.State.Running {
		p.exit.Code, p.ended = killedCode, time.Now()
		p.note("The process was lost in a restart of langbox.")
	}
	close(p.exited)
	close(p.outputDone)
	close(p.released)
	return p
}

func (past Past) newProcess() *Process {
	p := &Process{
		started: cmp.Or(past.State.StartedAt, time.Now()), spool: spool{path: past.Spool}, suspended: make(chan struct{}), stderrRead: make(chan struct{}),
		exited: make(chan struct{}), outputDone: make(chan struct{}), released: make(chan struct{}),
		activeSlot: make(chan struct{}, 1), attached: make(chan struct{}),
		input: make(chan []byte, maxQueuedLines), inputSpace: semaphore.NewWeighted(maxQueuedBytes),
	}
	p.stderr.copy = cmp.Or(past.Stderr, io.Discard)
	if !past.State.StartedAt.IsZero() {
		p.requests.epoch = rand.Text()[:8]
		_, _ = p.stderr.Write([]byte(past.State.StderrPreview + "\n"))
	}
	return p
}

// Suspend leaves the process and its undelivered output to the next daemon. It returns
// when reading has stopped. Detach the sandbox afterwards.
func (p *Process) Suspend() {
	close(p.suspended)
	p.process.Suspend()
	if client, _ := p.currentClient(); client != nil {
		client.cancel(ErrSuspended)
	}
	<-p.outputDone
	<-p.stderrRead
}

func (p *Process) supervise() {
	_, _ = proc.Drain(&p.stderr, p.process.Stderr())
	close(p.stderrRead)
	exit, err := p.process.Wait()
	select {
	case <-p.suspended:
		return // The next daemon reports the exit.
	default:
	}
	switch {
	case err != nil:
		exit.Code = killedCode
		p.note("The process ended with its sandbox.")
	case exit.Usage.LimitHit == box.Memory && exit.Code != 0:
		p.note("A process of this server was killed for exceeding its memory limit of %d MB. "+
			"Raise memory_mb in its box options, or box.default_memory_mb.", p.limits.MemoryMB)
	case exit.Usage.LimitHit == box.PIDs && exit.Code != 0:
		p.note("The server reached its limit of %d processes and threads. Raise pids_limit in this server's box options.", p.limits.PIDs)
	case exit.Usage.LimitHit.Shortage() != "" && exit.Code != 0:
		p.note("The server failed because %s. Raising its own limits cannot help.", exit.Usage.LimitHit.Shortage())
	}
	for _, refusal := range exit.Refused {
		p.note("Network access refused: %s.", refusal)
	}
	p.exit, p.ended = exit, time.Now()
	close(p.exited)

	if stopped := p.stopInProgress(); stopped != nil {
		<-stopped // A wrapper such as npx exits at once on TERM, but the server behind it still gets its grace period.
	}
	_ = p.process.Stop(0) // This kills the remaining children. A child that is stuck ends with the session.
	select {
	case <-p.outputDone:
	case <-time.After(drainTimeout):
		p.disconnectClient()
		<-p.outputDone
	}
	p.disconnectClient()
	p.process.Release()
	close(p.released)
}

func (p *Process) note(format string, args ...any) {
	p.stderr.line("[langbox] ERROR: " + fmt.Sprintf(format, args...))
}

// Stop closes the process's input, sends TERM, and sends KILL after grace. It
// returns when the process and its children are gone.
func (p *Process) Stop(grace time.Duration) error {
	var err error
	select {
	case <-p.exited:
	default:
		stopped := make(chan struct{})
		p.mu.Lock()
		p.stopped = stopped
		p.mu.Unlock()
		_ = p.process.Stdin().Close()
		err = p.process.Stop(grace)
		close(stopped)
	}
	p.disconnectClient()
	select {
	case <-p.released:
	case <-p.suspended:
	}
	return err
}

func (p *Process) stopInProgress() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stopped
}

// Stopped reports whether [Process.Stop] was called before the process had exited.
func (p *Process) Stopped() bool { return p.stopInProgress() != nil }

// Exited returns a channel that is closed when the process has exited.
func (p *Process) Exited() <-chan struct{} { return p.exited }

// Released returns a channel that is closed when the process's children and resources are gone too.
func (p *Process) Released() <-chan struct{} { return p.released }

// State is a process at one moment.
type State struct {
	Running       bool      `json:"running"`
	Attached      bool      `json:"-"`
	StartedAt     time.Time `json:"started_at"`
	ExitedAt      time.Time `json:"exited_at,omitzero"` // unless Running
	ExitCode      int       `json:"exit_code"`          // unless Running
	StderrPreview string    `json:"stderr"`
}

// State returns the process's state.
func (p *Process) State() State {
	state := State{StartedAt: p.started}
	select {
	case <-p.exited:
		state.ExitedAt, state.ExitCode = p.ended, p.exit.Code
	default:
		state.Running = true
	}
	state.StderrPreview = p.stderr.text()
	client, _ := p.currentClient()
	state.Attached = client != nil
	return state
}

// A tail keeps the end of a stream. Standard error is never logged: it may
// hold a server's secrets, and a flood would fill the log.
type tail struct {
	mu    sync.Mutex
	bytes []byte    // guarded by mu
	copy  io.Writer // guarded by mu
}

const tailSize = 4 * previewLength

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, _ = t.copy.Write(p) // The preview must not depend on the copy.
	t.bytes = append(t.bytes, p[max(0, len(p)-tailSize):]...)
	if len(t.bytes) > 2*tailSize {
		t.bytes = append(t.bytes[:0], t.bytes[len(t.bytes)-tailSize:]...)
	}
	return len(p), nil
}

func (t *tail) line(text string) { _, _ = t.Write([]byte("\n" + text + "\n")) }

func (t *tail) text() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	runes := []rune(strings.TrimSpace(string(t.bytes)))
	return string(runes[max(0, len(runes)-previewLength):])
}
