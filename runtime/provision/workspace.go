package provision

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/files/artifacts"
)

// InWorkspace runs use on the host's side of the workspace, with the rights of the sandbox's owner.
func (s *Sandbox) InWorkspace(use func(*os.Root) error) (err error) {
	var root *os.Root
	if s.request.Spec.HasHostWorkspace() {
		root, _, err = s.request.Host.OpenRoot(s.Layout.Workspace, false)
	} else {
		root, err = os.OpenRoot(s.Layout.Workspace) // it is in the state directory, which the owner cannot enter
	}
	if err != nil {
		return err
	}
	defer root.Close()
	return hostfs.As(s.request.Host.User, func() error { return use(root) })
}

// statfs reports the quota of a directory that has one, and otherwise its file system.
func statfs(root *os.Root) (stat unix.Statfs_t, err error) {
	dir, err := hostfs.OpenDir(root, ".")
	if err != nil {
		return stat, err
	}
	defer dir.Close()
	err = unix.Fstatfs(int(dir.Fd()), &stat)
	return stat, err
}

// ScratchPlaces names the places whose files end with the sandbox.
func (s *Sandbox) ScratchPlaces() string {
	if s.Owner != nil && s.request.Backend.Traits().Home != "" {
		return "/tmp"
	}
	return "/tmp and HOME"
}

// StorageLimit names the bound that a command has reached if it ran out of space.
// It returns "" if that bound is not langbox's.
func (s *Sandbox) StorageLimit() string {
	const fullBytes = 1 << 20
	bounds, full := s.Layout.Bounds, false
	_ = s.InWorkspace(func(root *os.Root) error { // a workspace that is gone was not the cause
		stat, err := statfs(root)
		full = err == nil && (stat.Bavail*uint64(stat.Bsize) < fullBytes || stat.Files > 0 && stat.Ffree == 0)
		return err
	})
	var limits []string
	if bounds.Scratch != box.Unbounded && !full {
		limit := fmt.Sprintf("%s can hold %d MB (storage.scratch_mb)", s.ScratchPlaces(), bounds.ScratchMB)
		if bounds.Root && !s.request.Spec.ReadOnlyRoot {
			limit = "together with the root, " + limit
		}
		if bounds.Scratch == box.ByMemory {
			limit = fmt.Sprintf("%s can hold %d MB, in memory (half of memory_mb, at most storage.scratch_mb)",
				s.ScratchPlaces(), bounds.ScratchMB)
		}
		limits = append(limits, limit)
	}
	// A program may have removed its partial file, so a workspace with room can still have been the cause.
	if spec := s.request.Spec; bounds.Workspace != box.Unbounded {
		limit := fmt.Sprintf("%s can hold %d MB (workspace_quota_mb)", spec.Workspace.MountPath, spec.WorkspaceQuotaMB)
		limits = append(limits, limit)
	}
	return strings.Join(limits, ", and ")
}

// AddArtifact makes a tree appear in the sandbox, where it stays until the end.
// It calls pin if the tree is not there yet.
func (s *Sandbox) AddArtifact(ctx context.Context, digest box.Digest, pin func() (*artifacts.Tree, error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	target := filepath.Join(s.Dir, box.ArtifactsDir, digest.Hex())
	if _, err := os.Lstat(target); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	tree, err := pin()
	if err != nil {
		return err
	}
	if err := tree.LinkTo(ctx, target, filepath.Join(s.Dir, "next-artifact")); err != nil {
		tree.Unpin()
		return err
	}
	s.held = append(s.held, tree.Unpin)
	return nil
}
