package runtime

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"langbox/box"
	"langbox/internal/hostfs"
)

// openBinds fills in plan.Binds, which the caller must close even on failure.
func openBinds(plan *box.Plan, spec *box.Spec, host *hostfs.Host, log *slog.Logger) error {
	workspace, err := openWorkspace(plan, spec, host)
	if err != nil {
		return err
	}
	plan.Binds = []box.Bind{{Source: workspace, Target: path.Clean(spec.Workspace.MountPath), ReadOnly: spec.HasHostWorkspace() && spec.Workspace.Mode == box.ReadOnly}}
	for _, m := range spec.Mounted() {
		source, err := openSource(m, host)
		if err != nil {
			return err
		}
		if source == nil {
			log.Warn("mount skipped: its source is missing", "session", plan.Label, "host_path", m.HostPath)
			continue
		}
		plan.Binds = append(plan.Binds, box.Bind{Source: source, Target: m.MountPath, ReadOnly: m.Mode == box.ReadOnly})
		if err := makeMountPoint(plan.Binds, host); err != nil {
			return box.ErrInvalid.Errorf("extra_mounts: make the mount point %q: %w", m.MountPath, err)
		}
	}
	return nil
}

// openSource returns nil for a missing source: LangBot lists every skill on
// every command, also one whose folder has gone.
func openSource(m box.Mount, host *hostfs.Host) (*os.File, error) {
	source, err := host.Open(m.HostPath, false)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, box.ErrInvalid.Errorf("extra_mounts: host_path %w", err)
	}
	return source, nil
}

func vetSources(spec *box.Spec, host *hostfs.Host) error {
	for _, m := range spec.Mounted() {
		source, err := openSource(m, host)
		if err != nil {
			return err
		}
		_ = source.Close() // nil is refused harmlessly
	}
	return nil
}

func openWorkspace(plan *box.Plan, spec *box.Spec, host *hostfs.Host) (*os.File, error) {
	if spec.HasHostWorkspace() {
		workspace, err := host.Open(spec.Workspace.HostPath, true)
		if err != nil {
			return nil, box.ErrInvalid.Errorf("host_path %w", err)
		}
		return workspace, nil
	}
	scratch := filepath.Join(plan.Dir, "workspace")
	if err := errors.Join(os.Mkdir(scratch, 0o755), os.Chown(scratch, plan.Owner.UID, plan.Owner.GID)); err != nil {
		return nil, err
	}
	return os.Open(scratch)
}

// makeMountPoint makes that of the last bind, if it lies in an earlier one.
// It has to be done from outside: inside, the earlier one may be read-only.
func makeMountPoint(binds []box.Bind, host *hostfs.Host) error {
	last := binds[len(binds)-1]
	info, err := last.Source.Stat()
	if err != nil {
		return err
	}
	for _, parent := range slices.Backward(binds[:len(binds)-1]) {
		if box.Within(last.Target, parent.Target) {
			return host.MakeMountPoint(parent.Source, strings.TrimPrefix(last.Target, parent.Target), info.IsDir())
		}
	}
	return nil
}

// fingerprint changes when a sandbox's mounts no longer are what spec asks for.
// A mount holds a folder and not its name, so that includes a skill reinstalled
// at the same path, and a mount point that another session has removed.
func fingerprint(spec *box.Spec) string {
	var text []byte
	identify := func(name string) {
		var stat syscall.Stat_t
		_ = syscall.Stat(name, &stat) // missing is an identity too
		text = fmt.Appendln(text, stat.Dev, stat.Ino, stat.Mode&hostfs.Enterable)
	}
	workspace := path.Clean(spec.Workspace.MountPath)
	if spec.HasHostWorkspace() {
		identify(spec.Workspace.HostPath)
	}
	for _, m := range spec.Mounted() {
		text = fmt.Appendf(text, "%q", m)
		identify(m.HostPath)
		if spec.HasHostWorkspace() && box.Within(m.MountPath, workspace) {
			identify(spec.Workspace.HostPath + strings.TrimPrefix(m.MountPath, workspace))
		}
	}
	return string(text)
}
