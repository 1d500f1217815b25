package runtime

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
)

// Storage bounds what sandboxes write.
type Storage struct {
	Quotas box.Quotas // nil where the system has none

	// Guest leaves the quota of a host folder as it is, for a process that only visits.
	Guest bool

	// AllowSoft lets managed mode do without quotas.
	AllowSoft bool
}

var errNoQuotas = errors.New("quotas need Linux")

// Method returns what would bound a folder in dir, or why nothing can and the fix.
func (s *Storage) Method(dir string) (box.Bound, error) {
	if s.Quotas == nil {
		return box.Unbounded, errNoQuotas
	}
	return s.Quotas.Method(dir)
}

// hold opens a host folder, which it makes if need be, under its quota.
func (s *Storage) hold(host *hostfs.Host, name string, limitMB int) (*os.File, *box.Quota, error) {
	dir, err := host.Open(name, true)
	if err != nil {
		return nil, nil, err
	}
	if s.Quotas == nil {
		return dir, &box.Quota{Missing: onlyIf(limitMB > 0, errNoQuotas), Release: func() {}}, nil
	}
	defer dir.Close()
	if s.Guest && limitMB == 0 {
		limitMB = box.KeepQuota
	}
	quota, err := s.Quotas.Hold(dir, host.User, limitMB)
	if err != nil {
		return nil, nil, err
	}
	held, err := host.Open(dir.Name(), true)
	if err == nil && held.Name() != dir.Name() {
		err = errors.Join(box.ErrInvalid.Errorf("%q was replaced while it was being opened", name), held.Close())
	}
	if err != nil {
		quota.Release()
		return nil, nil, err
	}
	return held, quota, nil
}

// holdAgain is hold for a folder that a sandbox has mounted already, whose files must therefore not move.
func (s *Storage) holdAgain(host *hostfs.Host, name string, limitMB int) (*box.Quota, error) {
	dir, inUse, err := s.hold(host, name, box.KeepQuota)
	if err != nil {
		return nil, err
	}
	defer inUse.Release()
	again, quota, err := s.hold(host, name, limitMB)
	_, _ = dir.Close(), again.Close() // nil is refused harmlessly
	return quota, err
}

// holdMounts keeps the files of the extra mounts from moving until the session's quota is released. Open them afterwards.
func (s *session) holdMounts(host *hostfs.Host) error {
	quotas := s.workspace.principal.runtime.Storage.Quotas
	if quotas == nil {
		return nil
	}
	if s.quota == nil {
		s.quota = &box.Quota{Release: func() {}}
	}
	for _, m := range s.spec.Mounted() {
		source, err := openSource(m, host)
		if err != nil {
			return err
		}
		if source == nil {
			continue
		}
		held, err := quotas.Hold(source, host.User, box.KeepQuota)
		if _ = source.Close(); err != nil {
			return fmt.Errorf("extra_mounts: %w", err)
		}
		others := s.quota.Release
		s.quota.Release = func() { held.Release(); others() }
	}
	return nil
}

func onlyIf(condition bool, err error) error {
	if condition {
		return err
	}
	return nil
}

// require refuses a tenant of managed mode a folder whose quota is not in force.
func (s *Storage) require(c *config.Box, what string, quota *box.Quota) error {
	if bool(c.Admission.Required) && !s.AllowSoft && quota.Missing != nil {
		return box.ErrNotReady.Errorf("no hard quota on %s: %w", what, quota.Missing)
	}
	return nil
}

func (s *Storage) makeFolder(sandboxDir, name string, limitMB int, patient bool) (string, box.Bound, error) {
	if s.Quotas == nil {
		return "", box.Unbounded, errNoQuotas
	}
	return s.Quotas.MakeFolder(sandboxDir, name, limitMB, patient)
}

// makeWorkspace makes a workspace that lives as long as its sandbox.
func (s *Storage) makeWorkspace(plan *box.Plan, limitMB int) (*os.File, *box.Quota, error) {
	var dir string
	quota := &box.Quota{Release: func() {}}
	if limitMB > 0 {
		dir, quota.Bound, quota.Missing = s.makeFolder(plan.Dir, "workspace", limitMB, true)
	}
	if dir == "" {
		dir = filepath.Join(plan.Dir, "workspace")
	}
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chmod(dir, 0o755), os.Chown(dir, plan.Owner.UID, plan.Owner.GID)); err != nil {
		return nil, nil, err
	}
	file, err := os.Open(dir)
	return file, quota, err
}

// scratch finds room for a sandbox's /tmp and HOME: on disk where that can be bounded,
// else in a part of its memory. An image is made only for a session that is likely to install things.
func (s *Storage) scratch(plan *box.Plan, limitMB int) box.Scratch {
	if limitMB == 0 {
		return box.Scratch{}
	}
	installs := plan.Network == box.NetworkOn || !plan.ReadOnlyRoot
	if dir, bound, err := s.makeFolder(plan.Dir, "scratch", limitMB, installs); err == nil {
		return box.Scratch{Bound: bound, Dir: dir, MB: limitMB}
	}
	return box.Scratch{Bound: box.ByMemory, MB: min(limitMB, plan.Limits.MemoryMB/2)}
}

// remove removes the folder of a sandbox that has ended.
func (s *Storage) remove(sandboxDir string) error {
	if sandboxDir == "" {
		return nil
	}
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
	Missing   string    `json:"missing"` // why the workspace has no quota, though it asked for one
	Scratch   box.Bound `json:"scratch"`
	ScratchMB int       `json:"scratch_mb"`
	Root      bool      `json:"root"` // it is read-only, or in the scratch space
}

// boundsOf tells what is really in force. Code that is not isolated can leave a project, and write anywhere.
func boundsOf(family box.Family, plan *box.Plan, quota *box.Quota) Bounds {
	b := Bounds{Workspace: quota.Bound, Scratch: plan.Scratch.Bound, ScratchMB: plan.Scratch.MB}
	switch {
	case quota.Missing != nil:
		b.Missing = quota.Missing.Error()
	case !hasScratch(family) && quota.Bound != box.Unbounded && (family == box.E2B || quota.Bound == box.ByProject):
		b.Workspace, b.Missing = box.Unbounded, "it limits the host's folder, and cannot bind the commands of backend "+string(family)
	}
	b.Root = hasScratch(family) && (plan.ReadOnlyRoot || family == box.Nsjail && plan.Scratch.Bound != box.Unbounded)
	return b
}

// hasScratch reports whether a family's sandboxes write only where we let them.
func hasScratch(family box.Family) bool { return family == box.Nsjail || family == box.Docker }

// QuotaMethod returns what would bound a workspace, or why nothing can and the fix.
func (p *Principal) QuotaMethod() (box.Bound, error) {
	return p.quotaMethod(p.Config())
}

func (p *Principal) quotaMethod(c *config.Box) (box.Bound, error) {
	if s := &p.runtime.Storage; c.NetworkMode && s.Quotas != nil {
		return s.Quotas.FolderMethod()
	}
	return p.runtime.Storage.Method(c.DefaultWorkspace)
}
