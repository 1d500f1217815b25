// Package relay supervises a long-lived process, typically a stdio MCP
// server, and relays whole lines between it and one client at a time.
package relay

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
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
	process   box.Process
	started   time.Time
	stderr    tail
	spool     spool // used only by readOutput
	spillDir  string
	unwritten string // the file with the input that the next daemon must write first; "" without a spool

	exited     chan struct{} // closed once result, err and ended are set
	result     box.Result
	err        error
	ended      time.Time
	outputDone chan struct{} // closed when no more lines will come
	stderrDone chan struct{}
	inputDone  chan struct{}
	released   chan struct{}
	suspended  chan struct{}
	stopped    atomic.Bool
	stopping   sync.RWMutex // each Stop holds a read lock while it ends the tree

	connected  context.Context // ends every attachment
	disconnect context.CancelCauseFunc
	places     *semaphore.Weighted        // one for each client, active or waiting
	turn       *semaphore.Weighted        // held by the active client
	client     atomic.Pointer[Attachment] // the active client, if any
	attached   chan struct{}              // wakes readOutput when a client has become active
	input      chan []byte
	inputSpace *semaphore.Weighted // bytes of input
	requests   requestTable
}

// A Past is the state of a process that survives a restart of the daemon.
type Past struct {
	Spool string // the file for output that has been read but not delivered; "" if the process ends with the daemon
	State State  // the last state that an earlier daemon saved, if any

	SpillDir string    // where a long line waits
	Stderr   io.Writer // if set, gets a copy of standard error, with the saved preview and the notes of langbox
}

// Supervise starts to supervise a process, which must have a standard input.
func (past Past) Supervise(process box.Process, limits box.Limits) *Process {
	p := past.newProcess()
	p.process = process
	go p.writeInput()
	go p.readOutput()
	go p.supervise(limits)
	return p
}

// Ended returns the record of a process that no longer exists. If the saved
// state is running, the process is reported as killed.
func (past Past) Ended() *Process {
	p := past.newProcess()
	p.result.Code, p.ended = past.State.ExitCode, past.State.ExitedAt
	if past.State.Running {
		p.result.Code, p.ended = killedCode, time.Now()
		p.note("The process was lost in a restart of langbox.")
	}
	p.disconnect(ErrExited)
	close(p.exited)
	close(p.released)
	return p
}

func (past Past) newProcess() *Process {
	p := &Process{
		started: cmp.Or(past.State.StartedAt, time.Now()), spool: spool{path: past.Spool}, spillDir: past.SpillDir,
		exited: make(chan struct{}), released: make(chan struct{}), suspended: make(chan struct{}),
		outputDone: make(chan struct{}), stderrDone: make(chan struct{}), attached: make(chan struct{}, 1),
		places: semaphore.NewWeighted(maxWaiting + 1), turn: semaphore.NewWeighted(1),
		input: make(chan []byte, maxQueuedLines), inputSpace: semaphore.NewWeighted(maxQueuedBytes),
		inputDone: make(chan struct{}),
	}
	p.connected, p.disconnect = context.WithCancelCause(context.Background())
	p.stderr.copy = cmp.Or(past.Stderr, io.Discard)
	if past.Spool != "" {
		p.unwritten = past.Spool + ".input"
	}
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
	p.disconnect(ErrSuspended)
	proc.Wait(drainTimeout, p.inputDone) // A write to a remote process may stay blocked.
	<-p.outputDone
	<-p.stderrDone
}

func (p *Process) supervise(limits box.Limits) {
	_, _ = proc.Drain(&p.stderr, p.process.Stderr())
	close(p.stderrDone)
	result, err := p.process.Wait()
	if isClosed(p.suspended) {
		return // The next daemon reports the exit.
	}
	p.result, p.err, p.ended = result, err, time.Now()
	switch hit := result.Usage.LimitHit; {
	case err != nil:
		p.result.Code = killedCode
		p.note("The process ended with its sandbox.")
	case result.Code == 0:
	case hit == box.Memory:
		p.note("A process of this server was killed for exceeding its memory limit of %d MB. "+
			"Raise memory_mb in its box options, or box.default_memory_mb.", limits.MemoryMB)
	case hit == box.PIDs:
		p.note("The server reached its limit of %d processes and threads. "+
			"Raise pids_limit in this server's box options.", limits.PIDs)
	case hit.Shortage() != "":
		p.note("The server failed because %s. Raising its own limits cannot help.", hit.Shortage())
	}
	for _, refusal := range result.Refused {
		p.note("Network access refused: %s.", refusal)
	}
	close(p.exited)

	// A wrapper such as npx exits at once on TERM, but the server behind it still gets its grace period.
	p.stopping.Lock()
	_ = p.process.Stop(0) // This kills the remaining children. A child that is stuck ends with the session.
	p.stopping.Unlock()
	proc.Wait(drainTimeout, p.outputDone)
	p.disconnect(ErrExited)
	<-p.outputDone
	p.process.Release()
	close(p.released)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (p *Process) note(format string, args ...any) {
	fmt.Fprintf(&p.stderr, "\n[langbox] ERROR: %s\n", fmt.Sprintf(format, args...))
}

// Stop closes the process's input, sends TERM, and sends KILL after grace. It
// returns when the process and its children are gone.
func (p *Process) Stop(grace time.Duration) (err error) {
	if !isClosed(p.exited) {
		p.stopped.Store(true)
		p.stopping.RLock()
		_ = p.process.Stdin().Close()
		err = p.process.Stop(grace)
		p.stopping.RUnlock()
	}
	p.disconnect(ErrExited)
	select {
	case <-p.released:
	case <-p.suspended:
	}
	return err
}

// Wait returns how the process ended. Unlike [box.Process.Wait], it can be called after the release.
func (p *Process) Wait() (box.Result, error) {
	<-p.exited
	return p.result, p.err
}

// Stopped reports whether [Process.Stop] was called before the process had exited.
func (p *Process) Stopped() bool { return p.stopped.Load() }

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
	state := State{Running: !isClosed(p.exited), StartedAt: p.started, Attached: p.client.Load() != nil}
	if !state.Running {
		state.ExitedAt, state.ExitCode = p.ended, p.result.Code
	}
	state.StderrPreview = p.stderr.text() // This comes last, so that an exited process has its last notes.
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
	t.bytes = t.bytes[max(0, len(t.bytes)-tailSize):]
	return len(p), nil
}

func (t *tail) text() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	runes := []rune(strings.TrimSpace(string(t.bytes)))
	return string(runes[max(0, len(runes)-previewLength):])
}
