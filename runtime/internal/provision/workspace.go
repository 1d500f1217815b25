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
	"langbox/runtime/artifacts"
	"langbox/runtime/transfer"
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

// ErrOverQuota marks the errors by which [Sandbox.CheckUsage] reports a workspace that is too large.
var ErrOverQuota = box.ErrInvalid.Errorf("the workspace exceeds its quota")

// CheckUsage holds a private workspace of network mode to its limits, with growth more bytes in it.
// In that mode LangBot cannot see the workspace, and the kernel may have no quota on it.
// What cannot be measured is not counted: the workspace may hold the only copy of its files.
func (s *Sandbox) CheckUsage(ctx context.Context, root *os.Root, maxEntries int, growth int64) error {
	if !s.Layout.Metered {
		return nil
	}
	if s.Layout.Bounds.Workspace != box.Unbounded {
		// The kernel limits the bytes, and counts the inodes. Its count may include others, so only a walk can prove a breach.
		if stat, err := statfs(root); err == nil && stat.Files > 0 && stat.Files-stat.Ffree <= uint64(maxEntries) {
			return nil
		}
	}
	switch u, quotaMB := transfer.MeasureAll(ctx, root, ".", maxEntries), s.request.Spec.WorkspaceQuotaMB; {
	case u.Entries > maxEntries:
		return fmt.Errorf("%w: it has more than %d files and directories (limits.max_workspace_entries)", ErrOverQuota, maxEntries)
	case s.Layout.Bounds.Workspace == box.Unbounded && u.Bytes+growth > int64(quotaMB)<<20:
		return fmt.Errorf("%w of %d MB (workspace_quota_mb)", ErrOverQuota, quotaMB)
	case u.Errors > 0 && ctx.Err() == nil:
		s.log.Warn("a part of the workspace could not be measured", "session", s.request.Label)
	}
	return context.Cause(ctx)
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

// StorageLimit names the bound that a command has reached if it ran out of space. It returns "" if that bound is not langbox's.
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
		limit := fmt.Sprintf("/tmp and HOME can hold %d MB (storage.scratch_mb)", bounds.ScratchMB)
		if bounds.Root && !s.request.Spec.ReadOnlyRoot {
			limit = "the root, " + limit
		}
		if bounds.Scratch == box.ByMemory {
			limit = fmt.Sprintf("/tmp and HOME are in memory, and can hold %d MB (half of memory_mb, at most storage.scratch_mb)", bounds.ScratchMB)
		}
		limits = append(limits, limit)
	}
	// A program may have removed its partial file, so a workspace with room can still have been the cause.
	if spec := s.request.Spec; bounds.Workspace != box.Unbounded {
		limits = append(limits, fmt.Sprintf("%s can hold %d MB (workspace_quota_mb)", spec.Workspace.MountPath, spec.WorkspaceQuotaMB))
	}
	return strings.Join(limits, ", and ")
}

// Meter is [Sandbox.CheckUsage] for the time before and after a command.
func (s *Sandbox) Meter(ctx context.Context, maxEntries int) error {
	if !s.Layout.Metered {
		return nil
	}
	// A command can remove the permissions of the top directory too.
	if info, err := os.Lstat(s.Layout.Workspace); err == nil && info.Mode()&hostfs.Enterable != hostfs.Enterable {
		_ = os.Chmod(s.Layout.Workspace, info.Mode()|hostfs.Enterable) // if this fails, so does the next step
	}
	return s.InWorkspace(func(root *os.Root) error { return s.CheckUsage(ctx, root, maxEntries, 0) })
}

// AddArtifact makes a tree appear in the sandbox, where it stays until the end. It calls pin if the tree is not there yet.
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
