package provision

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"langbox/box"
	"langbox/internal/hostfs"
)

// openMounts returns the binds, which the caller must close even on failure, and the workspace's quota.
func (s *Sandbox) openMounts() ([]box.Bind, *box.Quota, error) {
	spec := s.request.Spec
	if err := s.openOwner(); err != nil {
		return nil, nil, err
	}
	workspace, quota, err := s.openWorkspace()
	if err != nil {
		return nil, nil, err
	}
	s.held = append(s.held, quota.Release)
	s.Layout.Workspace, s.Layout.ReadOnly = workspace.Name(), s.request.readOnly()

	first := box.Bind{Source: workspace, Target: path.Clean(spec.Workspace.MountPath), ReadOnly: s.Layout.ReadOnly}
	first.OnlyData = s.isServer()
	binds, err := s.openOwnBinds([]box.Bind{first})
	if err != nil {
		return binds, nil, err
	}
	binds, result, err := s.openBinds(binds, spec, spec.Mounted())
	s.mounted.Store(result)
	return binds, quota, err
}

func (s *Sandbox) openWorkspace() (*os.File, *box.Quota, error) {
	spec := s.request.Spec
	if !spec.HasHostWorkspace() {
		return s.storage.makeWorkspace(&s.shape, spec.WorkspaceQuotaMB)
	}
	return s.acquireWorkspaceAt(spec.Workspace, spec.WorkspaceQuotaMB)
}

func (s *Sandbox) acquireWorkspaceAt(m box.Mount, limitMB int) (*os.File, *box.Quota, error) {
	if s.isPrivate() {
		return s.openPrivateWorkspace(limitMB)
	}
	workspace, quota, err := s.acquire(m, true, limitMB)
	if err != nil {
		return nil, nil, fmt.Errorf("host_path %w", err)
	}
	return workspace, quota, nil
}

// acquire is [Storage.acquire] for a mount of this sandbox.
func (s *Sandbox) acquire(m box.Mount, create bool, limitMB int) (*os.File, *box.Quota, error) {
	source, quota, err := s.storage.acquire(s.request.Host, m, create, limitMB)
	if err == nil && m.Mode == box.ReadWrite {
		s.addDisk(source)
	}
	return source, quota, err
}

// openBinds appends some of spec's mounts to binds, also on failure, and returns
// what the sandbox has once they are attached.
// The fingerprint is taken before that, so that a directory which is swapped meanwhile shows at the next request.
// A mount is left out if the workspace is too full for its mount point, so that a command can still make room.
func (s *Sandbox) openBinds(binds []box.Bind, spec *box.Spec, mounts []box.Mount) ([]box.Bind, *mounted, error) {
	result := s.newMounted(spec)
	skills, err := s.openSkills(mounts)
	defer func() {
		for _, unused := range skills {
			_ = unused.Close() // a nil file is refused harmlessly
		}
	}()
	if err != nil {
		return binds, nil, err
	}
	add := func(bind box.Bind) (err error) {
		if !bind.InMemory {
			err = s.makeMountPoint(binds, bind)
		}
		if err == nil {
			binds = append(binds, bind)
			return nil
		}
		_ = bind.Source.Close() // a nil file is refused harmlessly
		if !isFull(err) {
			return hostfs.Errorf("extra_mounts: make the mount point %q: %w", bind.Target, err)
		}
		s.log.Warn("mount skipped: the workspace is full", "session", s.request.Label, "mount_path", bind.Target)
		result.skipped = append(result.skipped, bind.Target)
		return nil
	}

	if now := s.mounted.Load(); result.inMemory && (now == nil || !now.inMemory) {
		if err := add(box.Bind{Target: skillsPath(spec)}); err != nil {
			return binds, nil, err
		}
	}
	for _, m := range mounts {
		bind := box.Bind{Target: m.MountPath, ReadOnly: m.Mode == box.ReadOnly}
		if source, isSkill := skills[m.MountPath]; !isSkill {
			bind.Source, err = s.acquireSource(m)
		} else if !slices.Contains(result.skipped, skillsPath(spec)) {
			bind.Source, bind.ReadOnly, bind.InMemory = source, true, result.inMemory
			delete(skills, m.MountPath)
		}
		if err == nil && bind.Source == nil {
			s.log.Warn("mount skipped: its source is missing", "session", s.request.Label, "host_path", m.HostPath)
		} else if err == nil {
			err = add(bind)
		}
		if err != nil {
			return binds, nil, err
		}
	}
	result.fingerprint = s.fingerprint(result, mounts)
	return binds, result, nil
}

func closeSources(binds []box.Bind) {
	for _, bind := range binds {
		_, _ = bind.Source.Close(), bind.Layer.Close() // a nil file is refused harmlessly
	}
}

func isFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

// acquireSource opens the source of an extra mount, and keeps its files from moving into or out of an image.
func (s *Sandbox) acquireSource(m box.Mount) (*os.File, error) {
	source, quota, err := s.acquire(m, false, box.KeepQuota)
	if err != nil {
		return nil, sourceError(err)
	}
	s.held = append(s.held, quota.Release)
	return source, nil
}

// sourceError returns nil for a missing source.
// LangBot lists every skill on every command, even if its directory is gone.
func sourceError(err error) error {
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return fmt.Errorf("extra_mounts: host_path %w", err)
}

// acquireMounts checks and holds the sources that a running sandbox has mounted.
func (s *Sandbox) acquireMounts() error {
	if err := s.openOwner(); err != nil {
		return err
	}
	if err := s.acquireWorkspace(); err != nil {
		return err
	}
	binds, err := s.openOwnBinds(nil)
	defer closeSources(binds)
	if err != nil {
		return err
	}
	for _, m := range s.request.Spec.Mounted() {
		source, err := s.acquireSource(m)
		if err != nil {
			return err
		}
		_ = source.Close() // a nil file is refused harmlessly
	}
	return nil
}

func (s *Sandbox) acquireWorkspace() error {
	r := s.request
	if !r.Spec.HasHostWorkspace() {
		return nil
	}
	workspace := r.Spec.Workspace
	workspace.HostPath = s.Layout.Workspace
	// The first call keeps the second from moving the files from under the sandbox.
	for _, limitMB := range []int{box.KeepQuota, r.Spec.WorkspaceQuotaMB} {
		dir, quota, err := s.acquireWorkspaceAt(workspace, limitMB)
		if err != nil {
			return err
		}
		_, s.held = dir.Close(), append(s.held, quota.Release)
		if err := s.storage.require(r.RequireQuota, "the workspace", quota); err != nil {
			return err
		}
	}
	return nil
}

// makeMountPoint makes the mount point of a bind that lies inside an earlier bind.
// That must be done from outside, because the earlier bind may be read-only inside.
func (s *Sandbox) makeMountPoint(earlier []box.Bind, bind box.Bind) error {
	isDir := true
	if info, err := bind.Source.Stat(); err == nil { // a bind with no source is a directory
		isDir = info.IsDir()
	}
	for _, parent := range slices.Backward(earlier) {
		if box.Within(bind.Target, parent.Target) {
			name := strings.TrimPrefix(bind.Target, parent.Target)
			if parent.Source == nil {
				return s.request.Host.MakeMountPoint(parent.Layer, box.LayerFiles+name, isDir)
			}
			return s.request.Host.MakeMountPoint(parent.Source, name, isDir)
		}
	}
	return nil
}

// CheckMounts returns why the extra mounts of a spec would be refused. It skips those that the sandbox has asked for.
func (s *Sandbox) CheckMounts(spec *box.Spec) error {
	for _, m := range without(spec.Mounted(), s.mounted.Load().mounts) {
		if _, isSkill := s.skill(m); isSkill {
			m.Mode = box.ReadOnly
		}
		source, err := open(s.request.Host, m, false)
		if err := sourceError(err); err != nil {
			return err
		}
		_ = source.Close() // a nil file is refused harmlessly
	}
	return nil
}

func open(host *hostfs.Host, m box.Mount, create bool) (*os.File, error) {
	if m.Mode == box.ReadWrite {
		return host.OpenWritable(m.HostPath, create)
	}
	return host.Open(m.HostPath, create)
}

// HasMounts reports whether a new sandbox for spec would get the mounts that this sandbox has.
func (s *Sandbox) HasMounts(spec *box.Spec) bool {
	now := s.mounted.Load()
	isSame := slices.Equal(now.mounts, spec.Mounted()) && slices.Equal(now.fingerprint, s.fingerprint(now, now.mounts))
	return isSame && !slices.ContainsFunc(now.skipped, s.hasRoomFor)
}

// hasRoomFor reports whether the mount point of a skipped mount can now be made.
func (s *Sandbox) hasRoomFor(target string) bool {
	name, inside := strings.CutPrefix(target, path.Clean(s.request.Spec.Workspace.MountPath)+"/")
	return inside && s.makeDir(name) == nil
}

// makeDir makes a directory in a workspace of the host, and renames whatever a command has put in its way.
func (s *Sandbox) makeDir(name string) error {
	workspace, err := s.request.Host.Open(s.Layout.Workspace, true)
	if err != nil {
		return err
	}
	defer workspace.Close()
	return s.request.Host.MakeMountPoint(workspace, name, true)
}

// fingerprint returns a set of lines that changes when some of a sandbox's mounts are no longer what they were.
// A mount holds a directory and not its name, so the set changes when a skill
// is reinstalled at the same path, and when another session removes a mount point.
func (s *Sandbox) fingerprint(of *mounted, mounts []box.Mount) (lines []string) {
	identify := func(prefix, name string) {
		stat := s.request.Host.Stat(name)
		lines = append(lines, prefix+fmt.Sprintln(stat.Dev, stat.Ino, stat.Mode&hostfs.Enterable))
	}
	spec := of.spec
	workspace, skills := path.Clean(spec.Workspace.MountPath), skillsPath(spec)
	identifyPoint := func(target string) {
		if spec.HasHostWorkspace() && box.Within(target, workspace) && !slices.Contains(of.skipped, target) {
			identify("", spec.Workspace.HostPath+strings.TrimPrefix(target, workspace))
		}
	}

	identifyPoint(workspace)
	if of.inMemory {
		identifyPoint(skills)
	}
	for _, m := range mounts {
		if of.inMemory && box.Within(m.MountPath, skills) {
			identify(path.Base(m.MountPath)+" ", m.HostPath)
			continue
		}
		identify(fmt.Sprintf("%q", m), m.HostPath)
		identifyPoint(m.MountPath)
	}
	return asSet(lines)
}

func asSet(lines []string) []string {
	slices.Sort(lines)
	return slices.Compact(lines)
}
