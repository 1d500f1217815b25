//go:build linux

package local

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/agent/setup"
	"langbox/internal/agent/spawn"
	"langbox/internal/fds"
)

// A processMounter is a child that runs [setup.Mount]. A daemon that cannot mount needs one,
// because only a process with a single thread can join a jail's user namespace.
type processMounter struct {
	socket  *os.File
	process *os.Process
}

func startMounter(agent string, first *os.File) (mounter, error) {
	theirs, ours, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	stdio := int(theirs.Fd())
	pid, err := spawn.Start(&spawn.Attr{
		Path: agent, Args: []string{"langbox-agent", link.ModeMount}, Env: link.AgentEnv(), Dir: "/",
		Files: fds.List{stdio, stdio, stdio, int(first.Fd())}, UserNamespace: first, Ambient: setup.MountCapabilities(),
	})
	if err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	process, _ := os.FindProcess(pid) // it cannot fail on Linux
	return processMounter{ours, process}, nil
}

func (m processMounter) mount(binds []box.Bind, live bool) error {
	request := setup.MountRequest{Live: live}
	for _, bind := range binds {
		named, err := setup.NameBind(bind)
		if err != nil {
			return err
		}
		request.Binds = append(request.Binds, named)
	}
	var reply setup.MountReply
	err := m.socket.SetDeadline(time.Now().Add(startTimeout))
	if err == nil {
		err = json.NewEncoder(m.socket).Encode(request)
	}
	if err == nil {
		err = json.NewDecoder(m.socket).Decode(&reply)
	}
	switch {
	case err != nil:
		return fmt.Errorf("add the mounts: %w", err)
	case reply.Unsupported:
		return errors.ErrUnsupported
	case reply.Error != "":
		return errors.New(reply.Error)
	}
	return nil
}

// close does not wait for the process, whose exit is slow: the kernel then frees a copy of the host's mounts.
func (m processMounter) close() {
	_ = m.socket.Close()
	go reap(m.process, exitGrace) //nolint:errcheck // it holds nothing of the sandbox
}
