package runtime

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"langbox/box"
	"langbox/internal/hostfs"
)

// openBinds fills in plan.Binds, which the caller must close even on failure.
// If the workspace is too full for a mount point, it leaves that mount out, so that a command can still make room.
func openBinds(plan *box.Plan, workspace *os.File, readOnly bool, spec *box.Spec, host *hostfs.Host, log *slog.Logger) (complete bool, err error) {
	complete = true
	plan.Binds = []box.Bind{{Source: workspace, Target: path.Clean(spec.Workspace.MountPath), ReadOnly: readOnly}}
	for _, m := range spec.Mounted() {
		source, err := openSource(m, host)
		if err != nil {
			return false, err
		}
		if source == nil {
			log.Warn("mount skipped: its source is missing", "session", plan.Label, "host_path", m.HostPath)
			continue
		}
		plan.Binds = append(plan.Binds, box.Bind{Source: source, Target: m.MountPath, ReadOnly: m.Mode == box.ReadOnly})
		switch err := makeMountPoint(plan.Binds, host); {
		case errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT):
			log.Warn("mount skipped: the workspace is full", "session", plan.Label, "mount_path", m.MountPath)
			plan.Binds, complete, _ = plan.Binds[:len(plan.Binds)-1], false, source.Close()
		case err != nil:
			return false, box.ErrInvalid.Errorf("extra_mounts: make the mount point %q: %w", m.MountPath, err)
		}
	}
	return complete, nil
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

// openWorkspace returns the workspace and its quota, which the caller must release.
func (s *session) openWorkspace(plan *box.Plan, host *hostfs.Host) (*os.File, *box.Quota, error) {
	storage := &s.workspace.principal.runtime.Storage
	if !s.spec.HasHostWorkspace() {
		return storage.makeWorkspace(plan, s.spec.WorkspaceQuotaMB)
	}
	workspace, quota, err := storage.hold(host, s.spec.Workspace.HostPath, s.spec.WorkspaceQuotaMB)
	if err != nil {
		return nil, nil, fmt.Errorf("host_path %w", err)
	}
	return workspace, quota, nil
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
