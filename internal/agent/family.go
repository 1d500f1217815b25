//go:build linux

package agent

import (
	"errors"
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
	pid    int
	kept   fds.List // stdout, stderr and, while it is open, stdin
	exited *link.Exited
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
		if len(c.kept) == 0 {
			delete(f.children, id) // a command whose caller went with the last daemon
		} else if err := daemon.Send(&link.Message{ID: id, Kept: &link.Kept{Exited: c.exited}, Files: c.kept}); err != nil {
			return err
		}
	}
	return daemon.Send(&link.Message{Hello: &link.Hello{Version: link.Version, LastID: f.lastID}, Files: egress})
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
	f.children[id] = &child{pid: pid, kept: kept}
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

func (f *family) signal(id uint64, signal syscall.Signal) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if c := f.children[id]; c != nil {
		_ = unix.Kill(-c.pid, signal) // the group may be gone
	}
}

func (f *family) drop(id uint64, request *link.Drop) {
	f.mu.Lock()
	defer f.mu.Unlock()
	const outputs = 2
	switch c := f.children[id]; {
	case c == nil:
	case !request.StdinOnly:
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
