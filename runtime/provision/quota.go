package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"time"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/proc"
	"langbox/runtime/files"
	"langbox/runtime/owner"
)

// ErrOverQuota marks the errors that report a workspace which is too large.
var ErrOverQuota = box.ErrInvalid.Errorf("the workspace exceeds its quota")

// errTooManyFiles is the [ErrOverQuota] of a workspace whose bytes could not all be counted.
var errTooManyFiles = fmt.Errorf("%w: it has too many files and directories", ErrOverQuota)

// honestWriterStop is how long a writer whose bytes the kernel counts can stay over the quota.
const honestWriterStop = 3 * time.Second

// A usage is a reading of a sandbox that has a workspace_quota_mb.
type usage struct {
	counted int64 // the bytes that only langbox holds to the quota, and not the kernel
	shared  int64 // the same for a private chat's /shared
	load    box.Load

	overSince time.Time // zero while the quota holds
	suspect   int64     // how much the workspace has grown, long after overSince, while this sandbox was running
}

// CheckQuota returns an [ErrOverQuota] if the workspace and the other writable mounts exceed the quota together.
// Sessions can share those directories, so isCause says whether this sandbox has added to them since the last check.
func (s *Sandbox) CheckQuota(ctx context.Context, maxEntries int) (isCause bool, err error) {
	if s.request.Spec.WorkspaceQuotaMB == 0 {
		return false, nil
	}
	now := usage{load: s.Inner.Load()}
	now.counted, err = s.measure(ctx, maxEntries, 0)
	now.shared = s.measureShared(ctx)
	over := errors.Is(err, ErrOverQuota)
	if over {
		now.overSince = time.Now()
	}
	last := s.usage.Swap(new(now))
	quota := int64(s.request.Spec.WorkspaceQuotaMB) << 20
	switch {
	case !over && last != nil && now.shared > quota && now.hasAddedToShared(last):
		return true, fmt.Errorf("%w of %d MB (workspace_quota_mb) for %s", ErrOverQuota, quota>>20, box.SharedPath)
	case !over || !s.request.Spec.HasHostWorkspace():
		return over, err
	case last == nil:
		return false, err
	}

	written := now.load.Written - last.load.Written
	if errors.Is(err, errTooManyFiles) {
		// The count has stopped early and shows no growth, so all that was written since the last whole count is blamed.
		s.usage.Store(last)
		return written > quota && !s.isServer(), err
	}

	// A process can hide what it writes, but not that it runs.
	growth := now.counted - last.counted
	now.overSince, now.suspect = cmp.Or(last.overSince, now.overSince), last.suspect
	if growth > 0 && time.Since(now.overSince) > honestWriterStop && mayHaveRun(last.load, now.load) {
		now.suspect += growth
	}
	s.usage.Store(&now)
	hasWritten := s.request.Backend.Traits().Remote || 2*written >= growth
	// A server also writes its own files, which are outside the quota.
	return growth > 0 && (hasWritten && !s.isServer() || now.suspect > quota), err
}

// measureShared counts /shared apart from a chat's own files, so that no chat can use up the quota of another.
func (s *Sandbox) measureShared(ctx context.Context) (bytes int64) {
	if s.isPrivate() && s.Layout.Bounds.Workspace == box.Unbounded {
		s.measureMount(s.request.Shared, func(root *os.Root) {
			used := files.MeasureAll(ctx, root, ".", s.request.Spec.WorkspaceQuotaMB*box.FilesPerMB)
			bytes = max(used.Bytes, int64(used.Entries)<<20/box.FilesPerMB)
		})
	}
	return bytes
}

func (now *usage) hasAddedToShared(last *usage) bool {
	elsewhere := now.load.Written - last.load.Written - max(0, now.counted-last.counted)
	return now.shared > last.shared && 2*elsewhere >= now.shared-last.shared
}

// mayHaveRun is always true without cgroups.
func mayHaveRun(before, after box.Load) bool {
	return after.CPUTime == 0 || after.CPUTime != before.CPUTime
}

// WatchQuota returns an [ErrOverQuota] once a long command or a background process takes the sandbox over its quota.
// It returns nil when ctx ends, and at once if there is no quota.
func (s *Sandbox) WatchQuota(ctx context.Context, maxEntries int) error {
	const (
		interval     = time.Second
		restPerCheck = 20 // keeps the checks of a large workspace to a small part of a processor
	)
	for pause := interval; s.request.Spec.WorkspaceQuotaMB > 0 && proc.Sleep(ctx, pause); {
		began := time.Now()
		if !s.mayHaveWritten() {
			continue
		}
		if isCause, err := s.CheckQuota(ctx, maxEntries); isCause {
			return err
		}
		pause = max(interval, restPerCheck*time.Since(began))
	}
	return nil
}

// mayHaveWritten reports whether the sandbox could have changed the host's files since the last check of its quota.
func (s *Sandbox) mayHaveWritten() bool {
	last := s.usage.Load()
	return last == nil || !s.request.Backend.Traits().Remote && mayHaveRun(last.load, s.Inner.Load())
}

// CheckRoom returns why the daemon may not add growth bytes to the workspace.
func (s *Sandbox) CheckRoom(ctx context.Context, maxEntries int, growth int64) error {
	if s.request.Spec.WorkspaceQuotaMB > 0 {
		if _, err := s.measure(ctx, maxEntries, growth); err != nil {
			return err
		}
	}
	if s.Layout.Bounds.Workspace != box.Unbounded {
		return nil // the directory reports the figures of its quota
	}
	return s.reserve.Check(s.Layout.Workspace, growth)
}

// measure counts what the kernel does not, and checks the quota with growth more bytes.
// What cannot be measured is not counted: the workspace may hold the only copy of its files.
func (s *Sandbox) measure(ctx context.Context, maxEntries int, growth int64) (counted int64, err error) {
	spec, _ := s.Current()
	room, limit := int64(spec.WorkspaceQuotaMB)<<20, "limits.max_workspace_entries"
	if !s.request.NetworkMode {
		maxEntries, limit = spec.WorkspaceQuotaMB*box.FilesPerMB, "workspace_quota_mb"
	}
	var sum files.Usage
	count := func(root *os.Root) {
		u := files.MeasureAll(ctx, root, ".", maxEntries)
		sum.Bytes, sum.Entries, sum.Errors = sum.Bytes+u.Bytes, sum.Entries+u.Entries, sum.Errors+u.Errors
	}

	// A command can remove the permissions of the top directory too.
	if info, err := os.Lstat(s.Layout.Workspace); err == nil && !spec.HasHostWorkspace() {
		_ = os.Chmod(s.Layout.Workspace, info.Mode()|hostfs.Enterable) // if this fails, so does the next step
	}
	err = s.InWorkspace(func(root *os.Root) error {
		stat, err := statfs(root)
		if err != nil || s.Layout.Bounds.Workspace == box.Unbounded {
			count(root)
			return nil //nolint:nilerr // the count needs no figures of the disk
		}
		// The kernel limits the bytes, and counts the inodes. Its count may include others, so a breach needs a walk.
		if s.request.NetworkMode && (stat.Files == 0 || stat.Files-stat.Ffree > uint64(maxEntries)) {
			count(root)
		}
		sum.Bytes, growth, room = 0, 0, int64(stat.Bavail*uint64(stat.Bsize))
		return nil
	})
	if err != nil && !spec.HasHostWorkspace() {
		return 0, err
	}
	for _, name := range s.otherWritable(spec) {
		fileSize := s.measureMount(name, count)
		sum.Bytes += fileSize
	}

	switch {
	case sum.Entries > maxEntries:
		return sum.Bytes, fmt.Errorf("%w: more than %d (%s)", errTooManyFiles, maxEntries, limit)
	case sum.Bytes+growth > room:
		return sum.Bytes, fmt.Errorf("%w of %d MB (workspace_quota_mb), which also covers HOME and changed skills",
			ErrOverQuota, spec.WorkspaceQuotaMB)
	case sum.Errors > 0 && ctx.Err() == nil:
		s.log.Warn("a part of the workspace could not be measured", "session", s.request.Label)
	}
	return sum.Bytes, context.Cause(ctx)
}

// otherWritable returns the places outside the workspace that count against its quota, and that the kernel does not
// count there. The files of an MCP server have only the disk's reserve.
func (s *Sandbox) otherWritable(spec *box.Spec) (names []string) {
	var changed map[string]bool
	if s.Owner != nil && !s.isServer() && (!s.isPrivate() || s.Layout.Bounds.Workspace == box.Unbounded) {
		names, changed = []string{filepath.Join(s.Owner.Path, owner.Home)}, s.changedSkills()
	}
	for _, m := range spec.Mounted() {
		switch _, isSkill := s.skill(m); {
		case isSkill && changed[path.Base(m.MountPath)]: // The chat cannot free the layer of a skill that has gone.
			names = append(names, filepath.Join(s.Owner.Path, owner.Skills, path.Base(m.MountPath)))
		case !isSkill && m.Mode == box.ReadWrite && !box.Within(m.HostPath, filepath.Clean(s.Layout.Workspace)):
			names = append(names, m.HostPath)
		}
	}
	return names
}

// measureMount calls count on a directory, and returns the size of any other source.
func (s *Sandbox) measureMount(name string, count func(*os.Root)) int64 {
	host := s.request.Host
	root, _, err := host.OpenRoot(name, false)
	if err != nil {
		return host.Stat(name).Size
	}
	defer root.Close()
	_ = hostfs.As(host.User, func() error { // OpenRoot has just acted as this user
		count(root)
		return nil
	})
	return 0
}
