package runtime

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/transfer"
)

// A SessionRef names a session that must exist and, if Generation is set, be that one.
type SessionRef struct{ ID, Generation string }

// borrow holds a session, which the caller must release.
func (w *Workspace) borrow(ref SessionRef) (*session, error) {
	w.principal.mu.Lock()
	defer w.principal.mu.Unlock()
	s, err := w.live(ref.ID)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(w.admitted(), s.checkGeneration(ref.Generation)); err != nil {
		return nil, err
	}
	s.hold()
	return s, nil
}

// checkGeneration is for a session that is ready. A sandbox's id is new each time, so it serves as the generation.
func (s *session) checkGeneration(expected string) error {
	if expected != "" && expected != s.sandboxID {
		return errGenerationGone(s.id)
	}
	return nil
}

func errGenerationGone(id string) error {
	return box.ErrNoSession.Errorf("session %s not found with that expected_session_generation", id)
}

// inWorkspace runs use on the host's side of a held session's workspace, with its owner's rights.
func (s *session) inWorkspace(use func(*os.Root) error) (err error) {
	p := s.workspace.principal
	var root *os.Root
	if s.spec.HasHostWorkspace() {
		root, _, err = p.host(p.Config()).OpenRoot(s.room.Folder, false)
	} else {
		root, err = os.OpenRoot(s.room.Folder) // in the state folder, which the owner cannot pass
	}
	if err != nil {
		return err
	}
	defer root.Close()
	return hostfs.As(p.identity.User, func() error { return use(root) })
}

// withFile lends use a path of a session, as a name in its workspace. A failure with no other class is the path's.
func (w *Workspace) withFile(ctx context.Context, ref SessionRef, file string, use func(ctx context.Context, s *session, root *os.Root, name string) error) error {
	s, err := w.borrow(ref)
	if err != nil {
		return err
	}
	defer s.release(true)
	ctx, cancel := bind(ctx, s.ctx)
	defer cancel()
	top := path.Clean(s.spec.Workspace.MountPath)
	if err := box.CheckPath("path", file); err != nil {
		return err
	}
	if file != path.Clean(file) || !box.Within(file, top) || s.overlapsMount(file) {
		return box.ErrInvalid.Errorf("path %.200q must be clean, below %s, and apart from every extra mount", file, top)
	}
	if copies, ok := s.sandbox.(box.Syncer); ok {
		if err := copies.Sync(ctx); err != nil { // for what a background process has written there
			return err
		}
	}
	name := cmp.Or(strings.TrimPrefix(file[len(top):], "/"), ".")
	err = s.inWorkspace(func(root *os.Root) error { return use(ctx, s, root, name) })
	if err != nil && box.ClassOf(err) == "" && ctx.Err() == nil {
		return box.ErrInvalid.Errorf("path %.200q: %w", file, err)
	}
	return err
}

func (s *session) overlapsMount(file string) bool {
	return slices.ContainsFunc(s.spec.Mounted(), func(m box.Mount) bool { return box.Within(file, m.MountPath) || box.Within(m.MountPath, file) })
}

func (s *session) checkWritable() error {
	if s.room.ReadOnly {
		return box.ErrInvalid.Errorf("the workspace of session %s is read-only", s.id)
	}
	return nil
}

// Upload puts a file in a session's workspace. On failure, an earlier file of that name stays whole.
func (w *Workspace) Upload(ctx context.Context, ref SessionRef, file string, content *io.SectionReader) error {
	return w.withFile(ctx, ref, file, func(ctx context.Context, s *session, root *os.Root, name string) error {
		growth := content.Size()
		if old, err := root.Lstat(name); err == nil {
			growth -= old.Size()
		}
		if err := cmp.Or(s.checkWritable(), s.checkUsage(ctx, root, growth)); err != nil {
			return err
		}
		return transfer.Put(ctx, root, name, content)
	})
}

// A Download is a file on its way out of a workspace. The caller closes it.
type Download struct {
	*os.File
	Size int64
}

// Download opens a regular file of a session's workspace.
func (w *Workspace) Download(ctx context.Context, ref SessionRef, file string) (d Download, err error) {
	limit := int64(w.principal.Config().Limits.MaxRPCFileBytes)
	err = w.withFile(ctx, ref, file, func(_ context.Context, _ *session, root *os.Root, name string) error {
		opened, info, err := transfer.Open(root, name, limit)
		if err == nil {
			d = Download{opened, info.Size()}
		}
		return err
	})
	return d, err
}

var errLegacyMode = box.ErrInvalid.Errorf("this needs file_transfer_mode: network")

// DownloadFolder returns a zip of a folder of a session's workspace.
func (w *Workspace) DownloadFolder(ctx context.Context, ref SessionRef, folder string) (d Download, err error) {
	if !w.principal.Config().NetworkMode {
		return d, errLegacyMode
	}
	if d.File, err = w.principal.TempFile(); err != nil {
		return d, err
	}
	err = w.withFile(ctx, ref, folder, func(ctx context.Context, _ *session, root *os.Root, name string) error {
		return transfer.Archive(ctx, root, name, d.File)
	})
	if err == nil {
		d.Size, err = d.Seek(0, io.SeekCurrent)
	}
	if err != nil {
		return d, errors.Join(err, d.Close())
	}
	return d, nil
}

// CleanUpRun removes the files that one of LangBot's runs has left in a workspace.
// It reports false if they went with their session's generation.
func (w *Workspace) CleanUpRun(ctx context.Context, ref SessionRef, run string) (bool, error) {
	const maxRun = 512
	if !w.principal.Config().NetworkMode {
		return false, errLegacyMode
	}
	if run == "" || run == "." || run == ".." || len([]rune(run)) > maxRun || strings.ContainsAny(run, "/\\\x00") {
		return false, box.ErrInvalid.Errorf("io_scope must be one element of a path, of at most %d characters", maxRun)
	}
	err := w.withFile(ctx, ref, box.WorkspacePath, func(ctx context.Context, s *session, root *os.Root, _ string) error {
		err := s.checkWritable()
		for _, dir := range []string{"inbox", "outbox", ".langbot-snapshots"} {
			if err == nil && len(run) <= maxNameBytes {
				err = transfer.Remove(ctx, root, dir+"/"+run)
			}
		}
		return err
	})
	if ref.Generation != "" && box.ClassOf(err) == box.ErrNoSession {
		return false, nil
	}
	return err == nil, err
}

// maxNameBytes is the longest name that a file can have.
const maxNameBytes = 255

// checkUsage holds a private workspace of network mode to its limits, with growth more bytes in it.
// There, LangBot cannot see it, and the kernel may have no quota on it.
func (s *session) checkUsage(ctx context.Context, root *os.Root, growth int64) error {
	if !s.room.Metered {
		return nil
	}
	maxEntries := int(s.workspace.principal.Config().Limits.MaxWorkspaceEntries)
	switch u := transfer.Measure(ctx, root, ".", maxEntries); {
	case u.Entries > maxEntries:
		return box.ErrInvalid.Errorf("the workspace has more than %d files and folders (limits.max_workspace_entries)", maxEntries)
	case s.room.Bounds.Workspace != box.Unbounded:
		return nil
	case u.Bytes+growth > int64(s.spec.WorkspaceQuotaMB)<<20:
		return box.ErrInvalid.Errorf("the workspace exceeds its quota of %d MB (workspace_quota_mb)", s.spec.WorkspaceQuotaMB)
	case u.Errors > 0:
		return cmp.Or(context.Cause(ctx), box.ErrInvalid.Errorf("the workspace has a folder that cannot be read, so its quota cannot be checked"))
	}
	return nil
}

// meter is [session.checkUsage] around a command. A breach ends the session, as no command could repair it.
func (s *session) meter(ctx context.Context) error {
	if !s.room.Metered {
		return nil
	}
	err := s.inWorkspace(func(root *os.Root) error { return s.checkUsage(ctx, root, 0) })
	if box.ClassOf(err) == box.ErrInvalid {
		s.workspace.principal.mu.Lock()
		defer s.workspace.principal.mu.Unlock()
		s.cancel(err)
	}
	return err
}

// TempFile returns a file in the state folder that has no name, and so cannot outlive the daemon.
func (p *Principal) TempFile() (*os.File, error) {
	file, err := os.CreateTemp(p.runtime.State.Dir, "upload")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
