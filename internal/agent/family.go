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

	"langbox/internal/fds"
	"langbox/internal/link"
	"langbox/internal/proc"
	"langbox/internal/spawn"
)

// family is the agent's children.
type family struct {
	shell string
	born  chan struct{} // wakes a reaper that had run out of children

	mu       sync.Mutex
	daemon   *link.Conn        // guarded by mu
	lastID   uint64            // guarded by mu
	children map[uint64]*child // guarded by mu; until the daemon drops them
}

type child struct {
	pid     int // 0 if there are only files
	tag     string
	kept    fds.List // stdout, stderr and, while it is open, stdin
	lasting bool
	exited  *link.Exited
}

// outputs is how many of a child's files are.
const outputs = 2

// drain keeps what still runs from dying of a closed pipe, whether or not there is a daemon.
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

func newFamily() *family {
	f := &family{shell: "/bin/sh", born: make(chan struct{}, 1), children: map[uint64]*child{}}
	if unix.Access(f.shell, unix.X_OK) != nil {
		if found, err := exec.LookPath("sh"); err == nil {
			f.shell = found
		}
	}
	go f.reap()
	return f
}

// introduce hands a newly connected daemon all that the agent holds for it.
func (f *family) introduce(daemon *link.Conn, egress fds.List) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.daemon = daemon
	for id, c := range f.children {
		if err := daemon.Send(&link.Message{ID: id, Kept: &link.Kept{Tag: c.tag, Exited: c.exited}, Files: c.kept}); err != nil {
			return err
		}
	}
	return daemon.Send(&link.Message{Hello: &link.Hello{Version: link.Version, LastID: f.lastID}, Files: egress})
}

// endCommands tells those under way to end, as their callers have gone with the daemon.
// The next daemon sees to it that they do. The background children of finished ones live on.
func (f *family) endCommands() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for id, c := range f.children {
		if c.lasting {
			continue
		}
		if c.drain(); c.exited != nil {
			delete(f.children, id)
		} else {
			_ = unix.Kill(-c.pid, unix.SIGTERM)
		}
	}
}

// tell ignores failure, which the receiving side of the link sees too.
func (f *family) tell(m *link.Message) { _ = f.daemon.Send(m) }

func (f *family) spawn(id uint64, request *link.Spawn, files fds.List) {
	// The lock keeps the reaper from reporting an end before the start.
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastID = id
	used, kept := files[:len(files)-request.Keep], files[len(files)-request.Keep:]
	pid, started := f.start(request, used)
	used.Close()
	f.tell(&link.Message{ID: id, Started: started})
	if started.Error != "" {
		kept.Close()
		return
	}
	f.children[id] = &child{pid: pid, tag: request.Tag, kept: kept, lasting: request.Lasting}
	select {
	case f.born <- struct{}{}:
	default:
	}
}

func (f *family) start(request *link.Spawn, files fds.List) (int, *link.Started) {
	if err := os.MkdirAll(request.Dir, 0o777); err != nil {
		return 0, &link.Started{Error: err.Error(), BadDir: true}
	}
	own := len(files) - request.Cgroups
	pid, err := spawn.Start(&spawn.Attr{
		Path:    f.shell,
		Args:    link.Convert[string](request.Args),
		Env:     link.Convert[string](request.Env),
		Dir:     request.Dir,
		Files:   files[:own],
		Cgroups: files[own:],
	})
	if err != nil {
		return 0, &link.Started{Error: err.Error(), BadDir: unix.Access(request.Dir, unix.X_OK) != nil}
	}
	return pid, &link.Started{}
}

func (f *family) keep(id uint64, tag string, files fds.List) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.children[id] = &child{tag: tag, kept: files, lasting: true}
}

func (f *family) signal(id uint64, signal syscall.Signal) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if c := f.children[id]; c != nil && c.pid > 0 {
		_ = unix.Kill(-c.pid, signal) // the group may be gone
	}
}

func (f *family) drop(id uint64, request *link.Drop) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch c := f.children[id]; {
	case c == nil:
	case !request.StdinOnly:
		if request.Drain {
			c.drain()
		}
		c.kept.Close()
		delete(f.children, id)
	case len(c.kept) > outputs:
		c.kept[outputs:].Close()
		c.kept = c.kept[:outputs]
	}
}

func (f *family) reap() {
	for range f.born {
		for {
			var status syscall.WaitStatus
			pid, err := syscall.Wait4(-1, &status, 0, nil)
			if errors.Is(err, unix.ECHILD) {
				break
			}
			if err == nil {
				f.report(pid, &link.Exited{Code: proc.ExitCode(status)})
			}
		}
	}
}

func (f *family) report(pid int, exited *link.Exited) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for id, c := range f.children {
		if c.pid == pid && c.exited == nil {
			c.exited = exited
			f.tell(&link.Message{ID: id, Exited: exited})
		}
	}
}

// killAll does on Host what the kernel does when PID 1 exits. Each orphan
// becomes the agent's child, so killing children until none is left ends them all.
func (f *family) killAll() {
	if isInit() {
		return
	}
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if errors.Is(unix.Waitid(unix.P_ALL, 0, nil, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil), unix.ECHILD) {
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
