//go:build linux

package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/proc"
)

// A Process is a [box.Process] with no terminal and no load. The error of its Wait is [ErrLost].
type Process struct {
	client         *Client
	mark           uint64
	streams        []*yamux.Stream // of its pipes
	stdin          io.WriteCloser
	stdout, stderr *output

	done chan struct{} // closed once these are set
	exit box.Result
	err  error
}

// Start runs a command in the environment env. All commands together may have pids processes and threads.
// After an error of a class, the command has not run.
func (c *Client) Start(ctx context.Context, cmd *box.Command, env []string, pids int) (*Process, error) {
	spawn := link.Spawn{
		Args: link.Convert[[]byte](cmd.Args), Env: link.Convert[[]byte](proc.Environ(env, cmd.Env)),
		Dir: cmd.Dir, Shell: cmd.Shell, Lasting: cmd.Budget != nil,
	}
	r := &request{Process: firstMark + rand.Uint64N(firstMark), Start: &start{spawn, []byte(cmd.Script), cmd.Stdin, pids}}
	p, err := c.follow(ctx, r, cmd.Stdin)
	if errors.Is(err, link.ErrBadDir) {
		err = fmt.Errorf("working directory %q: %w", cmd.Dir, err)
	}
	return p, err
}

// Adopt returns a process that was kept by [Connect].
func (c *Client) Adopt(ctx context.Context, mark uint64) (*Process, error) {
	return c.follow(ctx, &request{Process: mark, Adopt: true}, true)
}

// follow resets the stream of a start that it gives up on, and the server then kills the process.
func (c *Client) follow(ctx context.Context, r *request, stdin bool) (*Process, error) {
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	events, err := c.open(ctx, r)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { reset(events) })()

	p := &Process{client: c, mark: r.Process, done: make(chan struct{})}
	pipes := []int{1, 2}
	if stdin {
		pipes = append(pipes, 0)
	}
	_, err = readReply(events)
	for ; err == nil && len(pipes) > 0; pipes = pipes[1:] {
		var s *yamux.Stream
		if s, err = c.open(ctx, &request{Process: p.mark, Pipe: &pipes[0]}); err == nil {
			p.streams = append(p.streams, s)
		}
	}
	if err != nil {
		reset(append(p.streams, events)...)
		return nil, c.explain(ctx, err)
	}

	p.stdout, p.stderr = &output{stream: p.streams[0]}, &output{stream: p.streams[1]}
	if stdin {
		p.stdin = &input{stream: p.streams[2]}
	}
	go p.await(events)
	return p, nil
}

func (p *Process) await(events *yamux.Stream) {
	defer close(p.done)
	got, err := readReply(events)
	if err != nil || got.Exited == nil {
		p.client.Close() // only a new connection can find out what has become of the process
		p.err = ErrLost
		return
	}
	_ = events.Close()
	p.exit = box.Result{Code: got.Exited.Code, Shared: got.Exited.Shared}
	if got.OOMKilled {
		p.exit.Usage.LimitHit = box.Memory
	}
	p.stdout.expectEnd()
	p.stderr.expectEnd()
}

// Stdin implements [box.Process].
func (p *Process) Stdin() io.WriteCloser { return p.stdin }

// Stdout implements [box.Process].
func (p *Process) Stdout() io.Reader { return p.stdout }

// Stderr implements [box.Process].
func (p *Process) Stderr() io.Reader { return p.stderr }

// Done implements [box.Process].
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait implements [box.Process].
func (p *Process) Wait() (box.Result, error) {
	<-p.done
	return p.exit, p.err
}

// Stop implements [box.Process]. If the server does not confirm the end, Stop closes the connection.
func (p *Process) Stop(grace time.Duration) error {
	err := p.tell(grace, &request{Stop: &stop{grace}})
	if errors.Is(err, ErrLost) {
		err = nil // the next connection stops the process, or the sandbox ends
	}
	if err == nil && !proc.Wait(replyTimeout, p.done) {
		err = errors.New("the agent did not confirm that the process was killed")
	}
	if err != nil {
		p.client.Close()
	}
	<-p.done
	return err
}

// Handle implements [box.Process]. It is the process's mark, in decimal.
func (p *Process) Handle() string { return strconv.FormatUint(p.mark, 10) }

// Suspend implements [box.Process], except that output which is on its way can still be read.
func (p *Process) Suspend() {
	p.stdout.expectEnd()
	p.stderr.expectEnd()
	go func() { _ = p.tell(0, &request{Suspend: true}) }() // without it, the outputs still end in time
}

// Release implements [box.Process]. It does not wait for the server.
func (p *Process) Release() {
	reset(p.streams...)
	go func() { _ = p.tell(0, &request{Release: true}) }() // the next connection releases what this one could not
}

func (p *Process) tell(takes time.Duration, r *request) error {
	ctx, cancel := context.WithTimeout(context.Background(), takes+replyTimeout)
	defer cancel()
	r.Process = p.mark
	_, err := p.client.call(ctx, r)
	return err
}

// An input can be closed during a write, as a pipe can.
type input struct {
	stream  *yamux.Stream
	writing sync.Mutex
}

func (in *input) Write(data []byte) (int, error) {
	in.writing.Lock()
	defer in.writing.Unlock()
	return in.stream.Write(data)
}

func (in *input) Close() error {
	_ = in.stream.SetWriteDeadline(time.Unix(1, 0))
	in.writing.Lock()
	defer in.writing.Unlock()
	return in.stream.CloseWrite()
}

// An output ends without an error, because Wait reports a lost connection.
type output struct {
	stream *yamux.Stream
	ending atomic.Bool
	waited time.Duration // since ending was set
}

// expectEnd limits the time that reads may wait from now on, so that the server cannot hold a finished command open.
// The time that the reader takes between reads does not count.
func (o *output) expectEnd() {
	o.ending.Store(true)
	_ = o.stream.SetReadDeadline(time.Now().Add(replyTimeout))
}

func (o *output) Read(p []byte) (int, error) {
	if o.waited >= replyTimeout {
		return 0, io.EOF
	}
	if o.ending.Load() {
		began := time.Now()
		_ = o.stream.SetReadDeadline(began.Add(replyTimeout - o.waited))
		defer func() { o.waited += time.Since(began) }()
	}
	n, err := o.stream.Read(p)
	if err != nil {
		err = io.EOF
	}
	return n, err
}
