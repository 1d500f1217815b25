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

	"golang.org/x/sync/errgroup"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/files"
	"langbox/runtime/session"
)

// A fileUser works on one path of a session, which name gives relative to the workspace root.
type fileUser func(ctx context.Context, lease *session.Lease, root *os.Root, name string) error

func (w *Workspace) withFile(ctx context.Context, ref SessionRef, file string, use fileUser) error {
	lease, err := w.acquireExisting(ref)
	if err != nil {
		return err
	}
	defer lease.Release(true)
	ctx, cancel := lease.Bind(ctx)
	defer cancel()
	spec, _ := lease.Sandbox().Current()
	name, err := nameInWorkspace(spec, file)
	if err != nil {
		return err
	}
	if err := lease.Sandbox().Inner.Sync(ctx); err != nil { // a background process may have written the file
		return err
	}
	if err := lease.Sandbox().InWorkspace(func(root *os.Root) error { return use(ctx, lease, root, name) }); err != nil {
		return hostfs.Errorf("path %.200q: %w", file, err)
	}
	return nil
}

func nameInWorkspace(spec *box.Spec, file string) (string, error) {
	if err := box.CheckPath("path", file); err != nil {
		return "", err
	}
	top := path.Clean(spec.Workspace.MountPath)
	overlaps := func(m box.Mount) bool { return box.Within(file, m.MountPath) || box.Within(m.MountPath, file) }
	if file != path.Clean(file) || !box.Within(file, top) || slices.ContainsFunc(spec.Mounted(), overlaps) {
		return "", box.ErrInvalid.Errorf("path %.200q must be clean, below %s, and apart from every extra mount", file, top)
	}
	return cmp.Or(strings.TrimPrefix(file[len(top):], "/"), "."), nil
}

func checkWritable(lease *session.Lease) error {
	if lease.Sandbox().Layout.ReadOnly {
		return box.ErrInvalid.Errorf("the workspace of session %s is read-only", lease.ID)
	}
	return nil
}

// Upload puts a file in a session's workspace. On failure, an earlier file of that name stays whole.
func (w *Workspace) Upload(ctx context.Context, ref SessionRef, file string, content *io.SectionReader) error {
	return w.withFile(ctx, ref, file, func(ctx context.Context, lease *session.Lease, root *os.Root, name string) error {
		if err := checkWritable(lease); err != nil {
			return err
		}
		growth := content.Size()
		if old, err := root.Lstat(name); err == nil {
			growth -= old.Size()
		}
		// This goroutine has the owner's rights, and the check opens the daemon's own directories.
		var check errgroup.Group
		check.Go(func() error { return lease.Sandbox().CheckRoom(ctx, lease.MaxEntries(), growth) })
		if err := check.Wait(); err != nil {
			return err
		}
		return files.Put(ctx, root, name, content)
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
	err = w.withFile(ctx, ref, file, func(_ context.Context, _ *session.Lease, root *os.Root, name string) error {
		d.File, d.Size, err = files.Open(root, name, limit)
		return err
	})
	return d, err
}

var errLegacyMode = box.ErrInvalid.Errorf("this needs file_transfer_mode: network")

// DownloadDir returns a zip of a directory of a session's workspace.
func (w *Workspace) DownloadDir(ctx context.Context, ref SessionRef, dir string) (d Download, err error) {
	if !w.principal.Config().NetworkMode {
		return d, errLegacyMode
	}
	if d.File, err = w.principal.TempFile(); err != nil {
		return d, err
	}
	err = w.withFile(ctx, ref, dir, func(ctx context.Context, _ *session.Lease, root *os.Root, name string) error {
		d.Size, err = files.Archive(ctx, root, name, d.File)
		return err
	})
	if err != nil {
		return d, errors.Join(err, d.Close())
	}
	return d, nil
}

// CleanUpRun removes the files that one of LangBot's runs has left in a workspace.
// It reports false if the session's generation, and with it the files, is already gone.
func (w *Workspace) CleanUpRun(ctx context.Context, ref SessionRef, run string) (bool, error) {
	const maxRun = 512
	if !w.principal.Config().NetworkMode {
		return false, errLegacyMode
	}
	if run == "" || run == "." || run == ".." || len([]rune(run)) > maxRun || strings.ContainsAny(run, "/\\\x00") {
		return false, box.ErrInvalid.Errorf("io_scope must be one element of a path, of at most %d characters", maxRun)
	}

	remove := func(ctx context.Context, lease *session.Lease, root *os.Root, _ string) error {
		err := checkWritable(lease)
		for _, dir := range []string{"inbox", "outbox", ".langbot-snapshots"} {
			if err == nil && len(run) <= hostfs.MaxName {
				err = files.Remove(ctx, root, dir+"/"+run)
			}
		}
		return err
	}
	err := w.withFile(ctx, ref, box.WorkspacePath, remove)
	if ref.Generation != "" && box.ClassOf(err) == box.ErrNoSession {
		return false, nil
	}
	return err == nil, err
}

// TempFile returns a file in the state directory that has no name, and so cannot outlive the daemon.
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
