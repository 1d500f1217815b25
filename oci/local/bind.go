//go:build linux

package local

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/mounts"
	"langbox/internal/thread"
)

// mount adds binds from outside. Once the sandbox is attached, commands may be running in it.
func (s *Sandbox) mount(binds []box.Bind) (err error) {
	defer s.closeMounter()
	if len(binds) == 0 {
		return nil
	}
	if s.mounter == nil {
		if s.mounter, err = s.openMounter(); err != nil {
			return err
		}
	}
	return s.mounter.mount(binds, s.attached)
}

func (s *Sandbox) closeMounter() {
	if s.mounter != nil {
		s.mounter.close()
	}
	s.mounter = nil
}

// A mounter adds binds to a sandbox, once. It works from outside, so nothing in the sandbox needs a privilege.
type mounter interface {
	mount(binds []box.Bind, live bool) error // see [mounts.Join]
	close()
}

func (s *Sandbox) openMounter() (mounter, error) {
	first, err := s.openFirstProcess()
	if err != nil {
		return nil, err
	}
	if mounts.Permitted() {
		return threadMounter{first}, nil
	}
	defer first.Close()
	return startMounter(s.machine.Agent, first)
}

// A threadMounter mounts from a thread of the daemon.
type threadMounter struct{ first *os.File }

func (m threadMounter) mount(binds []box.Bind, live bool) error {
	return thread.Disposable(func() error { return mounts.Join(int(m.first.Fd()), binds, live) })
}

func (m threadMounter) close() { _ = m.first.Close() }

// openFirstProcess returns a pidfd of process 1 of the sandbox. A sandbox without a PID namespace has none.
func (s *Sandbox) openFirstProcess() (*os.File, error) {
	for _, pid := range s.agentPIDs() {
		fd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			continue
		}
		// The list is read again, because the id may have passed to another process before it was opened.
		if isFirstProcess(pid) && slices.Contains(s.agentPIDs(), pid) {
			return os.NewFile(uintptr(fd), "pidfd"), nil
		}
		_ = unix.Close(fd)
	}
	return nil, errors.ErrUnsupported
}

// agentPIDs includes the agent. Without cgroups, the agent is the process that was started, or the child of nsjail.
func (s *Sandbox) agentPIDs() []int {
	started := s.tree.StartedPID()
	if pids := s.tree.AgentPIDs(); len(pids) > 0 || started == 0 {
		return pids
	}
	children, _ := os.ReadFile(fmt.Sprintf("/proc/%[1]d/task/%[1]d/children", started)) // a process that has gone has none
	if pid, err := strconv.Atoi(strings.TrimSpace(string(children))); err == nil {
		return []int{started, pid}
	}
	return []int{started}
}

func isFirstProcess(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // a process that has gone is not
	_, rest, _ := strings.Cut(string(status), "\nNSpid:")
	ids, _, _ := strings.Cut(rest, "\n")
	return strings.HasSuffix(ids, "\t1")
}
