//go:build linux

package stream

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/libp2p/go-yamux/v5"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

var errFull = errors.New("no PID is free")

// A child is the server's side of a [Process].
type child struct {
	*link.Child
	mark     uint64
	stdin    *os.File // may be nil
	outputs  [2]*proc.Output
	oomKills int // the sandbox's count at its start

	reading sync.RWMutex // held shared during a read of an output
}

// newChild takes over our ends of stdout, stderr and perhaps stdin.
func newChild(mark uint64, started *link.Child, ends fds.List) *child {
	c := &child{Child: started, mark: mark, oomKills: oomKills()}
	for i := range c.outputs {
		c.outputs[i] = proc.NewOutput(proc.Pollable(ends[i], "pipe"))
	}
	if len(ends) > 2 {
		c.stdin = proc.Pollable(ends[2], "pipe")
	}
	return c
}

func (s *server) start(mark uint64, r *start) error {
	s.starting.Lock()
	defer s.starting.Unlock()
	own, commands := countThreads()
	if commands == 0 || s.maxThreads == 0 {
		s.maxThreads = own + r.PIDs
	}
	if own+commands >= s.maxThreads {
		return errFull
	}

	cmd := &box.Command{Script: string(r.Script), Args: link.Convert[string](r.Args)}
	args, script, err := proc.ShellArgs(cmd, s.files.Name())
	if err != nil {
		return err
	}
	defer script.Close() // it may be nil
	theirs, ours, err := proc.Pipes(r.Stdin, box.CurrentUser())
	if err != nil {
		return err
	}
	defer theirs.Close()
	files := slices.Clip(theirs)
	if script != nil {
		files = append(files, int(script.Fd()))
	}
	r.Args, r.Tag, r.Keep = link.Convert[[]byte](args), strconv.FormatUint(mark, 10), len(ours)
	r.Rlimits = map[int]uint64{markResource: mark, unix.RLIMIT_NPROC: uint64(s.maxThreads), unix.RLIMIT_CORE: 0}
	started, err := s.agent.Spawn(context.Background(), &r.Spawn, slices.Concat(files, ours))
	if err == nil {
		err = started.Started(context.Background())
	}
	if err != nil {
		ours.Close()
		return err
	}
	s.children.Store(mark, newChild(mark, started, ours))
	return nil
}

// report tells the client that a process runs, and later how it ended.
func (s *server) report(call *yamux.Stream, c *child) error {
	go func() {
		// The client sends nothing more. It resets the stream if it gives up, and closes it once the process has ended.
		_, err := call.Read(make([]byte, 1))
		if refused, ok := errors.AsType[*yamux.StreamError](err); ok && refused.Remote {
			_ = stopTree(c.mark, 0) // a process that survives ends with the sandbox
			s.release(c)
		}
	}()
	if err := answer(call, reply{}, nil); err != nil {
		return err
	}
	exited, reported := c.Wait()
	if !reported {
		return errors.New("the agent has gone")
	}
	for _, output := range c.outputs {
		output.Cut()
	}
	err := answer(call, reply{Exited: &exited, OOMKilled: oomKills() > c.oomKills}, nil)
	return errors.Join(err, call.CloseWrite())
}

func (c *child) relay(call *yamux.Stream, fd int) error {
	if fd == 1 || fd == 2 {
		c.reading.RLock()
		defer c.reading.RUnlock()
		_, err := io.Copy(call, c.outputs[fd-1])
		return err
	}
	// Without an end from the client, the input stays open for the next connection.
	if _, err := io.Copy(c.stdin, call); err != nil {
		return err
	}
	c.Drop(link.Drop{StdinOnly: true})
	return c.stdin.Close()
}

func (c *child) suspend() {
	for _, output := range c.outputs {
		output.Suspend()
	}
}

// release leaves the output of background processes to the agent, which discards it.
func (s *server) release(c *child) {
	if !s.children.CompareAndDelete(c.mark, c) {
		return
	}
	c.suspend()
	c.reading.Lock()
	defer c.reading.Unlock()
	_ = c.stdin.Close() // it may be nil, or closed already
	stdout, stderr := c.outputs[0].Close(), c.outputs[1].Close()
	c.Drop(link.Drop{Drain: stdout || stderr})
}
