package provision

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/config"
)

// Storage bounds what sandboxes write.
type Storage struct {
	Quotas box.Quotas // nil where the system has none

	// Guest leaves the quota of a host directory as it is, for a process that runs one command and exits.
	Guest bool

	// AllowSoft lets managed mode run without quotas.
	AllowSoft bool
}

var errNoQuotas = errors.New("quotas need Linux")

// Method returns what would bound a directory in dir, or why nothing can and the fix.
func (s *Storage) Method(dir string) (box.Bound, error) {
	if s.Quotas == nil {
		return box.Unbounded, errNoQuotas
	}
	return s.Quotas.Method(dir)
}

// ScratchMethod returns what would bound a directory of a sandbox's own, or why nothing can and the fix.
func (s *Storage) ScratchMethod() (box.Bound, error) {
	if s.Quotas == nil {
		return box.Unbounded, errNoQuotas
	}
	return s.Quotas.DirMethod()
}

// QuotaMethod returns what would bound a client's workspace, or why nothing can and the fix.
func (p *Provisioner) QuotaMethod(c *config.Box) (box.Bound, error) {
	if c.NetworkMode {
		return p.Storage.ScratchMethod()
	}
	return p.Storage.Method(c.DefaultWorkspace)
}

// AcquireDir makes a host directory if it is missing, and keeps it under a quota until that is released.
// With require, a quota that is not in force is an error.
func (p *Provisioner) AcquireDir(host *hostfs.Host, name string, limitMB int, require bool) (*box.Quota, error) {
	dir, quota, err := p.Storage.acquire(host, box.Mount{HostPath: name}, true, limitMB)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	if err := p.Storage.require(require, name, quota); err != nil {
		quota.Release()
		return nil, err
	}
	return quota, nil
}

// acquire opens the source of a mount under its quota, which the caller must release.
func (s *Storage) acquire(host *hostfs.Host, m box.Mount, create bool, limitMB int) (*os.File, *box.Quota, error) {
	dir, err := open(host, m, create)
	if err != nil {
		return nil, nil, err
	}
	if s.Quotas == nil {
		quota := &box.Quota{Release: func() {}}
		if limitMB > 0 {
			quota.Missing = errNoQuotas
		}
		return dir, quota, nil
	}
	_ = dir.Close() // it would keep an image busy

	if s.Guest && limitMB == 0 {
		limitMB = box.KeepQuota
	}
	quota, err := s.Quotas.Hold(dir.Name(), host.User, limitMB)
	if err != nil {
		return nil, nil, err
	}
	// The directory may have become a mount point.
	held, err := host.Open(dir.Name(), create)
	if err == nil && held.Name() != dir.Name() {
		err = errors.Join(box.ErrInvalid.Errorf("%q was replaced while it was being opened", m.HostPath), held.Close())
	}
	if err != nil {
		quota.Release()
		return nil, nil, err
	}
	return held, quota, nil
}

func (s *Storage) require(required bool, what string, quota *box.Quota) error {
	if required && !s.AllowSoft && quota.Missing != nil {
		return box.ErrNotReady.Errorf("no hard quota on %s: %w", what, quota.Missing)
	}
	return nil
}

func (s *Storage) makeDir(sandboxDir, name string, limitMB int) (string, box.Bound, error) {
	if s.Quotas == nil {
		return "", box.Unbounded, errNoQuotas
	}
	return s.Quotas.MakeDir(sandboxDir, name, limitMB)
}

// makeWorkspace makes a workspace that lives as long as its sandbox.
func (s *Storage) makeWorkspace(shape *box.Shape, limitMB int) (*os.File, *box.Quota, error) {
	var dir string
	quota := &box.Quota{Release: func() {}}
	if limitMB > 0 {
		dir, quota.Bound, quota.Missing = s.makeDir(shape.Dir, "workspace", limitMB)
	}
	if dir == "" {
		dir = filepath.Join(shape.Dir, "workspace")
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, nil, err
	}
	if err := errors.Join(os.Chmod(dir, 0o755), os.Chown(dir, shape.Owner.UID, shape.Owner.GID)); err != nil {
		return nil, nil, err
	}
	file, err := os.Open(dir)
	return file, quota, err
}

// scratch finds room for a sandbox's /tmp and HOME: on disk where that can be bounded,
// and otherwise in a part of its memory. If the disk is nearly full, err says so.
func (s *Storage) scratch(shape *box.Shape, limitMB int, err error, log *slog.Logger) box.Scratch {
	if limitMB == 0 {
		return box.Scratch{}
	}
	if scratch := (box.Scratch{MB: limitMB}); err == nil {
		if scratch.Dir, scratch.Bound, err = s.makeDir(shape.Dir, "scratch", limitMB); err == nil {
			return scratch
		}
	}
	if installs := shape.Network == box.NetworkOn || !shape.ReadOnlyRoot; installs && os.Geteuid() == 0 {
		log.Warn("/tmp is in memory, not on disk", "sandbox", shape.ID, "why", err)
	}
	return box.Scratch{Bound: box.ByMemory, MB: min(limitMB, shape.Limits.MemoryMB/2)}
}

// remove removes the directory of a sandbox that has ended.
func (s *Storage) remove(sandboxDir string) error {
	if s.Quotas != nil {
		if err := s.Quotas.Reclaim(sandboxDir); err != nil {
			return err
		}
	}
	return statedir.Remove(sandboxDir)
}

// Bounds says what limits the room in each writable place of a session.
type Bounds struct {
	Workspace box.Bound `json:"workspace"`
	Missing   string    `json:"missing"` // why the workspace has no quota, although it asked for one
	Scratch   box.Bound `json:"scratch"`
	ScratchMB int       `json:"scratch_mb"`
	Root      bool      `json:"root"` // the root is read-only, or in the scratch space
}

// boundsOf returns what is really in force.
func boundsOf(traits box.Traits, shape *box.Shape, quota *box.Quota) Bounds {
	b := Bounds{Scratch: shape.Scratch.Bound, ScratchMB: shape.Scratch.MB}
	switch {
	case quota.Missing != nil:
		b.Missing = quota.Missing.Error()
	case traits.Remote && quota.Bound != box.Unbounded:
		b.Missing = "the quota limits the host's directory, and cannot bind commands on another machine"
	case !traits.Isolated && quota.Bound == box.ByProject:
		b.Missing = "a project quota cannot bind commands that have no isolation"
	default:
		b.Workspace = quota.Bound
	}
	b.Root = traits.Confined() && (shape.ReadOnlyRoot || traits.RootInScratch(shape.Scratch))
	return b
}
