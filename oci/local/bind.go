//go:build linux

package local

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/mounts"
	"langbox/internal/thread"
	"langbox/oci"
)

// Bind implements [box.Binder]. The daemon mounts from outside, so nothing in the sandbox needs a privilege.
func (s *sandbox) Bind(bind box.Bind) error {
	tree, err := mounts.Clone(int(bind.Source.Fd()))
	if errors.Is(err, unix.EPERM) {
		return errors.ErrUnsupported
	} else if err != nil {
		return err
	}
	defer unix.Close(tree)
	first, err := s.openFirstProcess()
	if err != nil {
		return err
	}
	defer unix.Close(first)
	return thread.Disposable(func() error {
		root, err := mounts.Enter(first)
		if err != nil {
			return err
		}
		defer unix.Close(root)
		attrs, _ := mounts.ParseOptions(oci.BindOptions(bind.ReadOnly))
		return mounts.AttachLive(root, tree, bind.Target, attrs)
	})
}

// openFirstProcess returns a pidfd of process 1 of the sandbox. A sandbox without a PID namespace has none.
func (s *sandbox) openFirstProcess() (int, error) {
	for _, pid := range s.tree.AgentPIDs() {
		fd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			continue
		}
		// The cgroup is read again, because the id may have passed to another process before it was opened.
		if isFirstProcess(pid) && slices.Contains(s.tree.AgentPIDs(), pid) {
			return fd, nil
		}
		_ = unix.Close(fd)
	}
	return 0, errors.ErrUnsupported
}

func isFirstProcess(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // a process that has gone is not
	_, rest, _ := strings.Cut(string(status), "\nNSpid:")
	ids, _, _ := strings.Cut(rest, "\n")
	return strings.HasSuffix(ids, "\t1")
}
