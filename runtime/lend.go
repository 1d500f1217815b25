package runtime

import (
	"cmp"
	"path"
	"path/filepath"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/hostfs"
)

// lend refuses the host's files that a tenant of managed mode may not see. It returns the spec's
// extra mounts with their links resolved, so that no link that a sandbox can change leads to one.
func (w *Workspace) lend(c *config.Box, spec *box.Spec) (mounts []box.Mount, err error) {
	for _, m := range spec.ExtraMounts {
		if m.Mode != box.ReadOnly || !box.Within(path.Clean(m.MountPath), box.WorkspacePath) {
			return nil, box.ErrNotAdmitted.Errorf("in managed mode, an extra mount must be read-only, and below %s", box.WorkspacePath)
		}
		if m.HostPath, err = w.resolveLent(c, m.HostPath); err != nil {
			return nil, err
		}
		if own := hostfs.ResolveSetting(w.tenantDir(c)); m.HostPath != own && box.Within(m.HostPath, own) {
			// The tenant's code could put a link in its place before it is opened.
			return nil, box.ErrNotAdmitted.Errorf("in managed mode, an extra mount cannot come from inside the workspace, which is mounted already")
		}
		mounts = append(mounts, m)
	}
	for _, a := range spec.Artifacts {
		if a.HostPath == "" {
			continue
		}
		_, badTree := w.resolveLent(c, a.HostPath)
		_, badManifest := w.resolveLent(c, a.ManifestPath)
		if err := cmp.Or(badTree, badManifest); err != nil {
			return nil, err
		}
	}
	return mounts, nil
}

func (w *Workspace) resolveLent(c *config.Box, name string) (string, error) {
	resolved, err := hostfs.Resolve(name)
	if err != nil {
		return "", box.ErrNotAdmitted.Errorf("in managed mode, the path of an extra mount must resolve: %w", err)
	}
	return resolved, w.checkLent(c, resolved)
}

// checkLent judges a path that has no links. Outside managed mode, any will do.
func (w *Workspace) checkLent(c *config.Box, resolved string) error {
	if !c.Admission.Required {
		return nil
	}
	if !underMountRoots(c, resolved) {
		return box.ErrNotAdmitted.Errorf("in managed mode, an extra mount must come from under local.allowed_mount_roots")
	}
	// What else is kept by tenant is in the state folder, which no source may overlap.
	for _, store := range []string{c.DefaultWorkspace, c.SkillsRoot} {
		all := hostfs.ResolveSetting(filepath.Join(store, tenantsDir))
		if box.Within(all, resolved) || box.Within(resolved, all) && !box.Within(resolved, filepath.Join(all, w.scope.Namespace())) {
			return box.ErrNotAdmitted.Errorf("in managed mode, an extra mount must not hold, or lie in, another workspace's folder")
		}
	}
	return nil
}
