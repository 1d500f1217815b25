package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"

	"langbox/box"
	"langbox/runtime/owner"
)

// ownMounts returns the mounts that a sandbox gets beyond its spec. A relative path is in the owner's directory.
func (r *Request) ownMounts() (mounts []box.Mount) {
	if r.Shared != "" {
		mounts = append(mounts, box.Mount{HostPath: r.Shared, MountPath: box.SharedPath, Mode: r.Spec.Workspace.Mode})
	}
	if home := r.Backend.Traits().Home; r.Owner != nil && home != "" {
		mounts = append(mounts, box.Mount{HostPath: owner.Home, MountPath: home, Mode: box.ReadWrite})
	}
	if r.Owner != nil && r.Owner.Kind == owner.Server {
		mounts = append(mounts, box.Mount{HostPath: owner.Files, MountPath: box.ServerPath, Mode: box.ReadWrite})
	}
	// A client that puts its workspace at or above such a path gets what it has asked for.
	return slices.DeleteFunc(mounts, func(m box.Mount) bool {
		workspace := path.Clean(r.Spec.Workspace.MountPath)
		return box.Within(m.MountPath, workspace) || box.Within(workspace, m.MountPath)
	})
}

// openOwner keeps the owner's directory from being removed until the sandbox ends.
func (s *Sandbox) openOwner() (err error) {
	if s.request.Owner == nil {
		return nil
	}
	if s.Owner, err = s.request.Owner.Open(s.request.Host); err != nil {
		s.Owner = nil
		return fmt.Errorf("the directory that outlives the sandbox: %w", err)
	}
	s.held = append(s.held, s.Owner.Release)
	s.addDisk(s.Owner.File)
	return nil
}

func (s *Sandbox) isServer() bool { return s.request.Server.ID != "" }

// isPrivate reports whether the workspace lies in the owner's directory.
func (s *Sandbox) isPrivate() bool {
	return s.Owner != nil && !s.isServer() && s.request.Shared != ""
}

// openPrivateWorkspace puts all files of a chat under one project quota.
// It makes no image, because an image would stay mounted for each chat that there ever was.
func (s *Sandbox) openPrivateWorkspace(limitMB int) (*os.File, *box.Quota, error) {
	host := s.request.Host
	workspace, err := host.OpenIn(s.Owner.File, owner.Workspace, true)
	if err != nil {
		return nil, nil, fmt.Errorf("host_path %w", err)
	}

	quota := &box.Quota{Release: func() {}}
	if method, missing := s.storage.Method(s.Owner.Path); method == box.ByProject {
		quota, err = s.storage.Quotas.Hold(s.Owner.Path, host.User, limitMB)
	} else if limitMB > 0 {
		quota.Missing = cmp.Or(missing, errors.New("the file system has no project quotas, and a chat gets no image"))
	}
	if err != nil {
		return nil, nil, errors.Join(err, workspace.Close())
	}
	return workspace, quota, nil
}

// openOwnBinds appends the binds of ownMounts, also on failure.
func (s *Sandbox) openOwnBinds(binds []box.Bind) ([]box.Bind, error) {
	for _, m := range s.request.ownMounts() {
		bind := box.Bind{Target: m.MountPath, ReadOnly: m.Mode == box.ReadOnly}
		var err error
		switch m.HostPath {
		case owner.Home:
			bind, err = s.openHome(m.MountPath)
		case owner.Files:
			bind.Source, err = s.request.Host.OpenIn(s.Owner.File, owner.Files, true)
		default:
			bind.OnlyData = s.isServer()
			bind.Source, err = s.acquireShared(m)
		}
		if isFull(err) && m.HostPath == owner.Home && !s.isServer() {
			s.log.Warn("HOME will not last: the disk is full", "session", s.request.Label)
			continue // the chat can still delete files
		}
		if err != nil {
			return binds, fmt.Errorf("%s: %w", m.MountPath, err)
		}
		binds = append(binds, bind)
	}
	return binds, nil
}

func (s *Sandbox) acquireShared(m box.Mount) (*os.File, error) {
	source, quota, err := s.acquire(m, true, s.request.Spec.WorkspaceQuotaMB)
	if err == nil {
		s.held = append(s.held, quota.Release)
	}
	return source, err
}

func (s *Sandbox) openHome(target string) (bind box.Bind, err error) {
	host, traits, files := s.request.Host, s.request.Backend.Traits(), path.Join(owner.Home, box.LayerFiles)
	bind.Target = target
	if traits.Container { // An image has files in HOME, such as uv and pip's configuration.
		bind.Layer, err = s.openLayer(owner.Home)
		return bind, err
	}

	if bind.Source, err = host.OpenIn(s.Owner.File, files, true); err == nil && traits.HostPrograms {
		libraries, _ := host.OpenIn(bind.Source, ".local/lib", true) // npx needs it, unless the chat has another idea
		_ = libraries.Close()
	}
	return bind, err
}

// openLayer makes a [box.Bind.Layer] in the owner's directory.
func (s *Sandbox) openLayer(name string) (*os.File, error) {
	for _, part := range []string{box.LayerFiles, box.LayerWork} {
		dir, err := s.request.Host.OpenIn(s.Owner.File, filepath.Join(name, part), true)
		if err != nil {
			return nil, err
		}
		_ = dir.Close()
	}
	return s.request.Host.OpenIn(s.Owner.File, name, false)
}

// Tidy removes what need not last of the owner's directory. Call it after Close, unless another sandbox follows.
func (s *Sandbox) Tidy(ctx context.Context) {
	if s.Owner == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	if err := s.Owner.Tidy(ctx); err != nil {
		s.log.Warn("an unused directory was not removed", "session", s.request.Label, "error", err)
	}
}

// Alias shows a directory of the owner at a second path, below the directory top of the workspace.
// Nobody can list top, so a program that serves the workspace to strangers does not serve the directory.
func (s *Sandbox) Alias(ctx context.Context, name, top, below string) error {
	source, err := s.request.Host.OpenIn(s.Owner.File, name, false)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := s.makeDir(top); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	top = path.Join(s.request.Spec.Workspace.MountPath, top)
	return s.attach(ctx, []box.Bind{
		{Target: top, Unlisted: true},
		{Source: source, Target: path.Join(top, below), InMemory: true},
	})
}
