//go:build linux

package agent

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/agent/spawn"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

// A supervisor starts, tracks and reaps the agent's children.
type supervisor struct {
	shell   string
	spawned chan struct{} // wakes the reaper when it has no children to wait for

	mu       sync.Mutex
	daemon   *link.Conn        // guarded by mu
	lastID   uint64            // guarded by mu
	children map[uint64]*child // guarded by mu; until the daemon drops them
}

type child struct {
	pid     int
	tag     string
	kept    fds.List // stdout, stderr and, while it is open, stdin
	lasting bool
	exited  *link.Exited

	terminal *terminal // nil if it has none, and once it has been reaped

	shared   bool   // the sandbox had other processes at its start
	noRoutes string // the count at its start, if the daemon asked for that
}

// outputs is the number of kept descriptors that are output pipes. They come first.
const outputs = 2

// drain discards the child's output, so that background processes do not get SIGPIPE.
func (c *child) drain() {
	for i, fd := range c.kept {
		pipe := os.NewFile(uintptr(fd), "pipe")
		go func() {
			defer pipe.Close()
			if i < outputs {
				_, _ = proc.Drain(io.Discard, pipe)
			}
		}()
	}
	c.kept = nil
}

func newSupervisor() *supervisor {
	s := &supervisor{shell: "/bin/sh", spawned: make(chan struct{}, 1), children: map[uint64]*child{}}
	if unix.Access(s.shell, unix.X_OK) != nil {
		if found, err := exec.LookPath("sh"); err == nil {
			s.shell = found
		}
	}
	go s.reap()
	return s
}

// greet sends a newly connected daemon every descriptor that the agent keeps.
func (s *supervisor) greet(daemon *link.Conn, egress fds.List) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.daemon = daemon
	for id, c := range s.children {
		kept := &link.Kept{Tag: c.tag, Exited: c.exited}
		if err := daemon.Send(&link.Message{ID: id, Kept: kept, Files: c.kept}); err != nil {
			return err
		}
	}
	return daemon.Send(&link.Message{
		Hello: &link.Hello{Version: link.Version, LastID: s.lastID, Terminals: true}, Files: egress,
	})
}

// endCommands sends SIGTERM to running commands, because their callers left with the daemon.
// The next daemon kills any that remain. Background children of finished commands keep running.
func (s *supervisor) endCommands() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, c := range s.children {
		if c.lasting {
			continue
		}
		c.drain()
		if c.exited != nil {
			delete(s.children, id)
		} else {
			_ = unix.Kill(-c.pid, unix.SIGTERM)
		}
	}
}

// send ignores errors, because the receive loop also sees a broken link.
func (s *supervisor) send(m *link.Message) { _ = s.daemon.Send(m) }

func (s *supervisor) spawn(id uint64, request *link.Spawn, files fds.List) {
	// The lock keeps the reaper from reporting an end before the start.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastID = id
	used, kept := files[:len(files)-request.Keep], files[len(files)-request.Keep:]
	c := &child{tag: request.Tag, kept: kept, lasting: request.Lasting, shared: hasChildren()}
	if request.Offline {
		c.noRoutes = noRoutes()
	}
	started := s.start(c, request, used)
	used.Close()
	s.send(&link.Message{ID: id, Started: started})
	if started.Error != "" {
		kept.Close()
		c.terminal.close()
		return
	}
	s.children[id] = c
	select {
	case s.spawned <- struct{}{}:
	default:
	}
}

func (s *supervisor) start(c *child, request *link.Spawn, files fds.List) *link.Started {
	err := os.MkdirAll(request.Dir, 0o777)
	if err != nil {
		return &link.Started{Error: err.Error(), BadDir: true}
	}
	for target, source := range request.Copies {
		copyIfAbsent(target, source)
	}
	if request.Terminal != nil {
		if c.terminal, err = openTerminal(*request.Terminal, files); err != nil {
			return &link.Started{Error: "open a terminal: " + err.Error()}
		}
	}
	shell, args := proc.ChooseShell(request.Shell, s.shell, link.Convert[string](request.Args))
	own := len(files) - request.Cgroups
	c.pid, err = spawn.Start(&spawn.Attr{
		Path:    shell,
		Args:    args,
		Env:     link.Convert[string](request.Env),
		Dir:     request.Dir,
		Files:   files[:own],
		Cgroups: files[own:],
		CPUs:    request.CPUs,
		Rlimits: request.Rlimits,

		Terminal: c.terminal != nil,
	})
	if err != nil {
		return &link.Started{Error: err.Error(), BadDir: unix.Access(request.Dir, unix.X_OK) != nil}
	}
	return &link.Started{}
}

// copyIfAbsent ignores errors, because a command that frees space must still start.
func copyIfAbsent(target, source string) {
	content, err := os.ReadFile(source)
	if err != nil {
		return
	}
	if file, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644); err == nil {
		if _, err := file.Write(content); err != nil {
			_ = os.Remove(target) // The next command tries again.
		}
		_ = file.Close()
	}
}

func (s *supervisor) signal(id uint64, signal syscall.Signal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.children[id]; c != nil {
		_ = unix.Kill(-c.pid, signal) // the group may be gone
	}
}

func (s *supervisor) resize(id uint64, size box.WindowSize) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.children[id]; c != nil && c.terminal != nil {
		c.terminal.resize(size)
	}
}

func (s *supervisor) drop(id uint64, request *link.Drop) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch c := s.children[id]; {
	case c == nil:
	case !request.StdinOnly:
		if request.Drain {
			c.drain()
		}
		c.kept.Close()
		delete(s.children, id)
	case len(c.kept) > outputs:
		c.kept[outputs:].Close()
		c.kept = c.kept[:outputs]
	}
}

func (s *supervisor) reap() {
	for range s.spawned {
		for {
			var status syscall.WaitStatus
			pid, err := syscall.Wait4(-1, &status, 0, nil)
			if errors.Is(err, unix.ECHILD) {
				break
			}
			if err == nil {
				s.report(pid, &link.Exited{Code: proc.ExitCode(status)})
			}
		}
	}
}

func (s *supervisor) report(pid int, exited *link.Exited) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, c := range s.children {
		if c.pid != pid || c.exited != nil {
			continue
		}
		if t := c.terminal; t != nil {
			// The daemon stops reading when it learns of the exit, so the terminal's last output must be in the pipe by then.
			c.terminal = nil
			go func() {
				t.close()
				s.report(pid, exited)
			}()
		} else {
			exited.Shared = c.shared || id != s.lastID
			exited.NoRoute = c.noRoutes != "" && c.noRoutes != noRoutes()
			c.exited = exited
			s.send(&link.Message{ID: id, Exited: exited})
		}
	}
}

// hasChildren reports whether any process of a command is left. The agent is the parent of every orphan.
func hasChildren() bool {
	return !errors.Is(unix.Waitid(unix.P_ALL, 0, nil, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil), unix.ECHILD)
}

// killAll does for the Host backend what the kernel does when PID 1 exits.
// Each orphan becomes the agent's child, so killing children until none is left kills all descendants.
func (s *supervisor) killAll() {
	if isInit() {
		return
	}
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if !hasChildren() {
			return
		}
		lists, _ := filepath.Glob("/proc/self/task/*/children")
		for _, list := range lists {
			pids, _ := os.ReadFile(list) // a thread may have ended
			for field := range strings.FieldsSeq(string(pids)) {
				if pid, err := strconv.Atoi(field); err == nil {
					_ = unix.Kill(pid, unix.SIGKILL)
				}
			}
		}
	}
}
