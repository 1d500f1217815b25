//go:build linux

package local

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"langbox/box"
	"langbox/internal/agent/link"
	"langbox/internal/agent/spawn"
	"langbox/internal/statedir"
)

// fdStoreMarker is the file that marks a sandbox's directory as a descriptor store.
const fdStoreMarker = "keeper"

// An FDStore implements [box.FDStore] with an agent that runs no command. The agent starts on first use.
// A sandbox's own agent cannot do this job, because a socket in the host's network would let the sandbox escape.
type FDStore struct {
	Machine *Machine

	mu      sync.Mutex
	sandbox *Sandbox // guarded by mu
	closed  bool     // guarded by mu
}

// Keep implements [box.FDStore].
func (f *FDStore) Keep(name string, conn syscall.Conn) (release func(), err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.closed:
		err = net.ErrClosed
	case f.sandbox != nil && f.sandbox.Err() != nil:
		if err := f.destroy(context.Background()); err != nil {
			f.Machine.Log.Warn("cannot remove the dead descriptor store", "error", err)
		}
		fallthrough
	case f.sandbox == nil:
		f.sandbox, err = f.launch()
	}
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) { release, err = f.sandbox.agent.Keep(name, int(fd)) })
	return release, cmp.Or(controlErr, err)
}

func (f *FDStore) launch() (s *Sandbox, err error) {
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits}
	if shape.ID, shape.Dir, err = f.Machine.State.NewSandbox(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, statedir.Remove(shape.Dir))
		}
	}()
	if err := os.WriteFile(filepath.Join(shape.Dir, fdStoreMarker), nil, 0o600); err != nil {
		return nil, err
	}
	attr := spawn.Attr{Args: []string{"langbox-agent", link.ModeAgent}}
	ctx := context.Background()
	if s, err = f.Machine.Launch(ctx, shape, attr, nil, nil); err != nil {
		return nil, err
	}
	session := &box.Session{Label: "langbox descriptor store", Linger: statedir.TakeoverTimeout}
	if err := s.Attach(ctx, session); err != nil {
		return nil, errors.Join(err, s.Destroy(ctx))
	}
	return s, nil
}

// Inherit calls take with each connection that earlier daemons stored, oldest first. It then ends their stores.
func (f *FDStore) Inherit(ctx context.Context, take func(name string, conn net.Conn)) {
	ctx, cancel := context.WithTimeout(ctx, resumeTimeout)
	defer cancel()
	for _, run := range f.Machine.State.Inherited {
		entries, _ := os.ReadDir(run) // an unreadable run has nothing to inherit
		for _, entry := range entries {
			dir := filepath.Join(run, entry.Name())
			if _, err := os.Lstat(filepath.Join(dir, fdStoreMarker)); err != nil {
				continue
			}
			if agent, err := link.Dial(ctx, filepath.Join(dir, socketName), link.Greeting{Kept: syscall.S_IFSOCK}); err == nil {
				takeConns(agent, take)
				agent.Close()
			}
		}
	}
}

func takeConns(agent *link.Client, take func(string, net.Conn)) {
	slices.SortFunc(agent.Inherited, link.ByAge)
	for _, kept := range agent.Inherited {
		for _, fd := range kept.Files {
			file := os.NewFile(uintptr(fd), kept.Tag)
			if conn, err := net.FileConn(file); errors.Join(err, file.Close()) == nil {
				take(kept.Tag, conn)
			}
		}
	}
}

// Close ends the store. With handOver, it leaves the store running for the next daemon.
func (f *FDStore) Close(ctx context.Context, handOver bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	switch {
	case f.sandbox == nil:
		return nil
	case handOver && f.sandbox.Detach() == nil:
		return nil
	}
	return f.destroy(ctx)
}

func (f *FDStore) destroy(ctx context.Context) error {
	s := f.sandbox
	f.sandbox = nil
	if err := s.Destroy(ctx); err != nil {
		return err // the directory stays, so that a sweep finds the cgroups
	}
	return statedir.Remove(s.shape.Dir)
}
