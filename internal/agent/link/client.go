//go:build linux

package link

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

// maxKept bounds the number of processes in a greeting. It is well above the number that a session can have.
const maxKept = 4096

// stuckTimeout is how long the daemon tries to send a message to an agent once it no longer needs the agent's work.
const stuckTimeout = time.Second

// Errors of [Client.Spawn] and [Child.Started].
var (
	ErrNotSent = errors.New("the agent is gone")                                   // the command has not run
	ErrLost    = errors.New("the agent disconnected without a reply")              // the command may have run
	ErrPending = errors.New("the agent has not replied yet")                       // the command may still start
	ErrBadDir  = errors.New("cannot create or enter the directory in the sandbox") // the command has not run
)

// A Client is the daemon's end of a link.
type Client struct {
	// Egress and Inherited are what the agent held when the connection opened.
	// Their files belong to the caller.
	Egress    fds.List
	Inherited []Inherited

	Terminals bool // see [Hello]

	conn *Conn
	lost chan struct{}

	mu      sync.Mutex
	lastID  uint64            // guarded by mu
	running map[uint64]*Child // guarded by mu; nil once the link is lost
}

// Inherited is a process that an earlier daemon started, with the descriptors that the agent kept for the process.
type Inherited struct {
	*Child
	Tag   string
	Files fds.List
}

// A Child is a process that the agent started.
type Child struct {
	id       uint64
	client   *Client
	answered chan struct{}
	started  *Started // set before answered is closed
	done     chan struct{}
	exited   *Exited // set before done is closed, unless the link was lost
}

// Dial connects to the agent that listens on the socket at path.
// It refuses an agent whose greeting has descriptors that want does not allow.
func Dial(ctx context.Context, path string, want Greeting) (*Client, error) {
	socket, err := dial(path)
	if err != nil {
		return nil, err
	}
	c := &Client{conn: NewConn(socket, MaxFromAgent), lost: make(chan struct{}), running: map[uint64]*Child{}}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err = c.greet(want)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		c.closeFiles()
		_ = socket.Close()
		return nil, err
	}
	go c.listen()
	return c, nil
}

func (c *Client) closeFiles() {
	c.Egress.Close()
	for _, process := range c.Inherited {
		process.Files.Close()
	}
}

func (c *Client) greet(want Greeting) error {
	for range maxKept + 1 {
		m, err := c.conn.Receive()
		if err != nil {
			return err
		}
		if m.Kept != nil {
			c.Inherited = append(c.Inherited, Inherited{c.track(m.ID), m.Kept.Tag, m.Files})
			if err := want.checkKept(m.Files); err != nil {
				return err
			}
			if m.Kept.Exited != nil {
				c.finish(m.ID, m.Kept.Exited)
			}
			continue
		}
		c.Egress = m.Files
		if m.Hello == nil || m.Hello.Version != Version {
			break
		}
		c.lastID, c.Terminals = m.Hello.LastID, m.Hello.Terminals
		return want.checkEgress(m.Files)
	}
	return fmt.Errorf("the agent does not speak version %d of the link", Version)
}

func (c *Client) track(id uint64) *Child {
	if c.running[id] != nil { // the agent has sent the same id twice
		c.finish(id, nil)
	}
	child := &Child{id: id, client: c, answered: make(chan struct{}), done: make(chan struct{})}
	c.running[id] = child
	return child
}

func (c *Client) finish(id uint64, exited *Exited) {
	child := c.running[id]
	delete(c.running, id)
	child.exited = exited
	close(child.done)
}

func (c *Client) listen() {
	for {
		m, err := c.conn.Receive()
		if err != nil {
			break
		}
		m.Files.Close()
		if !c.deliver(m) {
			break
		}
	}
	_ = c.conn.Close()
	close(c.lost)
	c.mu.Lock()
	defer c.mu.Unlock()
	for id := range c.running {
		c.finish(id, nil)
	}
	c.running = nil
}

// deliver reports whether m was expected.
// An unexpected message ends the link, so that an agent cannot keep the daemon busy.
func (c *Client) deliver(m *Message) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	child := c.running[m.ID]
	switch {
	case child != nil && m.Exited != nil:
		c.finish(m.ID, m.Exited)
	case child != nil && m.Started != nil && child.started == nil:
		child.started = m.Started
		close(child.answered)
		if m.Started.Error != "" {
			c.finish(m.ID, nil)
		}
	default:
		return false
	}
	return true
}

// Spawn asks for a process, and [Child.Started] gives the answer. A large request blocks until the agent reads it.
// Half a request cannot be withdrawn, so Spawn closes the link if it is still blocked soon after ctx has ended.
func (c *Client) Spawn(ctx context.Context, spawn *Spawn, files fds.List) (*Child, error) {
	c.mu.Lock()
	if c.running == nil {
		c.mu.Unlock()
		return nil, ErrNotSent
	}
	c.lastID++
	child := c.track(c.lastID)
	c.mu.Unlock()

	sent := make(chan struct{})
	defer close(sent)
	defer context.AfterFunc(ctx, func() {
		if !proc.Wait(stuckTimeout, sent) {
			_ = c.conn.Close()
		}
	})()
	if err := c.conn.Send(&Message{ID: child.id, Spawn: spawn, Files: files}); err != nil {
		c.Close()
		return nil, fmt.Errorf("%w: %w", ErrNotSent, err)
	}
	return child, nil
}

// Started waits for the answer to [Client.Spawn], and closes the link if the agent takes too long.
// If ctx ends first, the error is [ErrPending], and Started can be called again.
func (c *Child) Started(ctx context.Context) error {
	defer time.AfterFunc(sendTimeout, c.client.Close).Stop()
	select {
	case <-c.answered:
	case <-c.done:
	case <-ctx.Done():
		return ErrPending
	}
	switch {
	case c.started == nil:
		return ErrLost
	case c.started.BadDir:
		return fmt.Errorf("%w: %q", ErrBadDir, c.started.Error)
	case c.started.Error != "":
		return fmt.Errorf("the agent says %q", c.started.Error)
	}
	return nil
}

// Done is closed when the link has ended.
func (c *Client) Done() <-chan struct{} { return c.lost }

// Lost reports whether the link has ended.
func (c *Client) Lost() bool {
	select {
	case <-c.lost:
		return true
	default:
		return false
	}
}

// Close ends the link, and with it the sandbox.
func (c *Client) Close() {
	_ = c.Detach(0) // if the message is lost, the agent is killed with its cgroup
}

// Detach ends the link. The sandbox then waits up to timeout for the next daemon.
func (c *Client) Detach(timeout time.Duration) error {
	defer time.AfterFunc(stuckTimeout, func() { _ = c.conn.Close() }).Stop()
	err := c.conn.Send(&Message{Detach: &Detach{Timeout: timeout}})
	_ = c.conn.Close()
	<-c.lost
	return err
}

// Linger sets how long the sandbox waits for the next daemon if this daemon is killed.
func (c *Client) Linger(timeout time.Duration) error {
	return c.conn.Send(&Message{Linger: &Detach{Timeout: timeout}})
}

// Done is closed when the process has exited or the link is lost.
func (c *Child) Done() <-chan struct{} { return c.done }

// Wait returns how the process ended, or false if the link was lost first.
func (c *Child) Wait() (exited Exited, ok bool) {
	<-c.done
	if c.exited == nil {
		return exited, false
	}
	return *c.exited, true
}

// Signal signals the process's group. Like Drop, it can fail only if the sandbox has ended.
func (c *Child) Signal(signal syscall.Signal) {
	_ = c.client.conn.Send(&Message{ID: c.id, Signal: &Signal{Number: signal}})
}

// Resize changes the size of the process's terminal.
func (c *Child) Resize(size box.WindowSize) {
	_ = c.client.conn.Send(&Message{ID: c.id, Resize: &size})
}

// Drop makes the agent close the descriptors that it keeps for the process.
func (c *Child) Drop(drop Drop) {
	_ = c.client.conn.Send(&Message{ID: c.id, Drop: &drop})
}
