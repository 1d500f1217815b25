//go:build linux

package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"
	"golang.org/x/sys/unix"

	"langbox/internal/agent/link"
	"langbox/internal/proc"
)

const (
	maxCalls    = 1 << 14
	orphanGrace = 2 * time.Second
)

type server struct {
	agent *link.Client
	files *os.Root
	seen  atomic.Pointer[versions] // at the last listing that was not a part of an apply

	starting   sync.Mutex // held from the check for a free PID until the command has taken that PID
	maxThreads int        // guarded by starting; the RLIMIT_NPROC of all running commands
	children   sync.Map   // each *child by its mark, until it is released
}

// Serve answers one [Client] on standard input and output. The client's file names are relative to dir.
func Serve(dir string) error {
	runtime.GOMAXPROCS(2) // its threads count against the limit on PIDs
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return os.NewSyscallError("become non-dumpable", err)
	}
	files, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	s := &server{files: files}
	ctx, cancel := context.WithTimeout(context.Background(), replyTimeout)
	defer cancel()
	proc.Await(replyTimeout, func() bool { // a new agent may not listen yet
		s.agent, err = link.Dial(ctx, link.InsideAddress, link.Greeting{Kept: unix.S_IFIFO})
		return !errors.Is(err, unix.ECONNREFUSED)
	})
	if err != nil {
		return fmt.Errorf("reach the agent: %w", err)
	}
	session, err := yamux.Server(conn{struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout}}, settings(maxCalls), nil)
	for err == nil {
		var call *yamux.Stream
		if call, err = session.AcceptStream(); err == nil {
			go s.serve(call)
		}
	}
	return err
}

// serve resets the stream after a failure that it cannot report, so that the client sees that bytes are missing.
func (s *server) serve(call *yamux.Stream) {
	var r request
	err := receive(call, maxRequest, &r)
	if err == nil {
		err = s.dispatch(call, &r)
	}
	if err != nil {
		reset(call)
	}
	_ = call.Close()
}

func (s *server) dispatch(call *yamux.Stream, r *request) error {
	switch {
	case r.Hello != nil:
		return answer(call, reply{Greeting: greeting()}, s.greet(r.Hello))
	case r.Detach != nil:
		return answer(call, reply{}, s.agent.Detach(r.Detach.Timeout))
	case r.Dial != nil:
		return answer(call, reply{Yes: reaches(r.Dial)}, nil)
	case r.Fork:
		return answer(call, reply{Yes: forkIsRefused()}, nil)
	case r.List != nil:
		return s.list(call, r.List)
	case r.Apply != nil:
		return s.apply(call, r.Apply)
	case r.Fetch != nil:
		return s.fetch(call, r.Fetch)
	case r.Start != nil:
		if err := s.start(r.Process, r.Start); err != nil {
			return answer(call, reply{}, err)
		}
	}
	found, _ := s.children.Load(r.Process)
	switch c, ok := found.(*child); {
	case !ok && r.Pipe == nil:
		return answer(call, reply{}, errors.New("no such process"))
	case !ok:
	case r.Start != nil || r.Adopt:
		return s.report(call, c)
	case r.Pipe != nil:
		return c.relay(call, *r.Pipe)
	case r.Stop != nil:
		return answer(call, reply{}, stopTree(c.mark, r.Stop.Grace))
	case r.Suspend:
		c.suspend()
		return answer(call, reply{}, nil)
	case r.Release:
		s.release(c)
		return answer(call, reply{}, nil)
	}
	return errors.ErrUnsupported
}

func answer(call io.Writer, r reply, err error) error {
	if err != nil {
		r = reply{Error: err.Error(), BadDir: errors.Is(err, link.ErrBadDir), Full: errors.Is(err, errFull)}
	}
	return send(call, r)
}

func (s *server) greet(h *hello) error {
	for _, inherited := range s.agent.Inherited {
		mark, _ := strconv.ParseUint(inherited.Tag, 10, 64)
		if slices.Contains(h.Keep, mark) && len(inherited.Files) >= 2 {
			s.children.Store(mark, newChild(mark, inherited.Child, inherited.Files))
			continue
		}
		inherited.Files.Close()
		go func() {
			_ = stopTree(mark, orphanGrace) // a process that survives ends with the sandbox
			inherited.Drop(link.Drop{})
		}()
	}
	s.agent.Inherited = nil
	return s.agent.Linger(h.Linger)
}

func reaches(d *dial) bool {
	ctx, cancel := context.WithTimeout(context.Background(), d.Timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, d.Address)
	return err == nil && conn.Close() == nil
}
