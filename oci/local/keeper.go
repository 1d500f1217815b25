//go:build linux

package local

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"langbox/box"
	"langbox/internal/link"
	"langbox/internal/spawn"
	"langbox/internal/statedir"
)

// keeperMark is a file in the folder of a keeper.
const keeperMark = "keeper"

// A Keeper implements [box.FDStore] with an agent that runs nothing, and is started when it is first needed.
// A sandbox's own agent would not do: a socket of the host's network is a way out.
type Keeper struct {
	Machine *Machine

	mu      sync.Mutex
	sandbox *sandbox // guarded by mu
	closed  bool     // guarded by mu
}

// Keep implements [box.FDStore].
func (k *Keeper) Keep(name string, conn syscall.Conn) (release func(), err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.closed:
		err = net.ErrClosed
	case k.sandbox == nil || k.sandbox.Dead(): // a dead one goes with the run's folder
		k.sandbox, err = k.launch()
	}
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) { release, err = k.sandbox.agent.Keep(name, int(fd)) })
	return release, cmp.Or(controlErr, err)
}

func (k *Keeper) launch() (s *sandbox, err error) {
	plan := &box.Plan{Label: "the keeper of connections", Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits, Patience: statedir.Patience}
	if plan.ID, plan.Dir, err = k.Machine.State.NewSandbox(); err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(plan.Dir, keeperMark), nil, 0o600); err != nil {
		return nil, err
	}
	attr := spawn.Attr{Args: []string{"langbox-agent", link.ModeAgent}}
	launched, err := k.Machine.Launch(context.Background(), plan, attr, nil, func(int, io.Writer) error { return nil })
	s, _ = launched.(*sandbox)
	return s, err
}

// Inherit passes each connection that earlier daemons have left to take, oldest first, and then ends their keepers.
func (k *Keeper) Inherit(ctx context.Context, take func(name string, conn net.Conn)) {
	ctx, cancel := context.WithTimeout(ctx, resumeTimeout)
	defer cancel()
	for _, run := range k.Machine.State.Inherited {
		entries, _ := os.ReadDir(run) // then there is nothing to inherit
		for _, entry := range entries {
			dir := filepath.Join(run, entry.Name())
			if _, err := os.Lstat(filepath.Join(dir, keeperMark)); err != nil {
				continue
			}
			if agent, err := link.Dial(ctx, filepath.Join(dir, socketName), link.Greeting{Kept: syscall.S_IFSOCK}); err == nil {
				passOn(agent, take)
				agent.Close()
			}
		}
	}
}

func passOn(agent *link.Client, take func(string, net.Conn)) {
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

// Close ends the keeper or, with handOver, leaves it to the next daemon.
func (k *Keeper) Close(ctx context.Context, handOver bool) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch k.closed = true; {
	case k.sandbox == nil:
		return nil
	case handOver && k.sandbox.Detach(statedir.Patience) == nil:
		return nil
	}
	return k.sandbox.Close(ctx)
}
