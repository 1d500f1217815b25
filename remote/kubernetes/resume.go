//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/statedir"
	"langbox/remote"
)

// recordName is the file, in the shape's directory, that the next daemon reads.
const recordName = "pod.json"

// A record holds what was found before a pod ran its first command. The pod's own word is worth nothing after that.
type record struct {
	Pod      string       `json:"pod"` // if missing, the name has no kind of access
	Network  access       `json:"network"`
	Enforced box.Enforced `json:"enforced"`
	Env      []string     `json:"env"`
	Binds    []savedBind  `json:"binds"`
}

// A savedBind has no device number, because that changes when a volume is mounted again.
type savedBind struct {
	Source   []byte `json:"source"` // a path need not be valid UTF-8
	Inode    uint64 `json:"inode"`
	Target   string `json:"target"`
	ReadOnly bool   `json:"read_only"`
}

func (r record) save(dir string, binds []box.Bind) error {
	for _, bind := range binds {
		var stat unix.Stat_t
		if err := unix.Fstat(int(bind.Source.Fd()), &stat); err != nil {
			return err
		}
		r.Binds = append(r.Binds, savedBind{[]byte(bind.Source.Name()), stat.Ino, bind.Target, bind.ReadOnly})
	}
	return statedir.WriteJSON(filepath.Join(dir, recordName), &r, false)
}

// open fails unless the path still leads, through no link, to the same file.
func (b savedBind) open() (box.Bind, error) {
	path := string(b.Source)
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
	if err != nil {
		return box.Bind{}, &os.PathError{Op: "open", Path: path, Err: err}
	}
	bind := box.Bind{Source: os.NewFile(uintptr(fd), path), Target: b.Target, ReadOnly: b.ReadOnly}
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Ino != b.Inode {
		return box.Bind{}, errors.Join(fmt.Errorf("%q has been replaced", path), bind.Source.Close())
	}
	return bind, nil
}

// Open implements [box.Backend].
func (b *Backend) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits,
) (box.Sandbox, map[string]box.Process, error) {
	ctx, cancel := context.WithTimeout(ctx, linger)
	defer cancel()
	if err := b.connect(ctx); err != nil {
		return nil, nil, err
	}
	saved := record{Pod: namePrefix + shape.ID}
	if err := statedir.ReadJSON(filepath.Join(shape.Dir, recordName), &saved); err != nil {
		return nil, nil, err
	}

	m := b.newMachine(shape, saved)
	s := b.sandboxOn(m)
	processes, err := m.resume(ctx, s, budgets)
	if err != nil {
		return nil, nil, errors.Join(err, s.Destroy(ctx))
	}
	// This check comes last, so that the pod's files come back even if the pod cannot be kept.
	if network, err := b.accessOf(shape.Network); network != saved.Network {
		return nil, nil, errors.Join(errors.New("the operator's file now gives it another network"), err, s.Destroy(ctx))
	}
	return s, processes, nil
}

func (m *machine) resume(
	ctx context.Context, s *remote.Sandbox, budgets map[string]box.Limits,
) (map[string]box.Process, error) {
	var binds []box.Bind
	for _, saved := range m.Binds {
		bind, err := saved.open()
		if err != nil {
			return nil, err
		}
		defer bind.Source.Close()
		binds = append(binds, bind)
	}

	var marks []uint64
	for handle := range budgets {
		mark, _ := strconv.ParseUint(handle, 10, 64) // no process has the mark 0
		marks = append(marks, mark)
	}
	if err := m.connect(ctx, marks); err != nil {
		return nil, err
	}
	processes, agent := map[string]box.Process{}, m.link.Load()
	for _, mark := range marks {
		if adopted, err := agent.Adopt(ctx, mark); err == nil { // the runtime reports the others as lost
			processes[adopted.Handle()] = process{adopted, agent}
		}
	}
	return processes, s.Resume(ctx, binds, processes)
}
