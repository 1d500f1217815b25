package runtime

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"

	"langbox/box"
	"langbox/runtime/skills"
)

// skillsDir is the tenant root: the folder of the workspace's skills, in every generation.
func (w *Workspace) skillsDir() string {
	return filepath.Join(w.principal.Config().SkillsRoot, tenantsDir, w.scope.Namespace())
}

// openSkills is the one way to the tenant root.
func (w *Workspace) openSkills(ctx context.Context) (store *skills.Store, release func(), err error) {
	if err := cmp.Or(context.Cause(w.ctx), context.Cause(ctx)); err != nil {
		return nil, nil, err
	}
	p, namespace := w.principal, w.scope.Namespace()
	c := p.Config()
	places, limitMB := skills.Places{Root: w.skillsDir(), Workspace: w.tenantDir(c), Workdir: p.identity.Workdir}, 0
	if c.Admission.Required {
		limitMB = int(p.runtime.Operator.Storage.SkillsMB)
	}
	root, quota, err := p.runtime.Storage.hold(p.host(c), places.Root, limitMB)
	if err != nil {
		return nil, nil, fmt.Errorf("local.skills_root %w", err)
	}
	defer root.Close()
	if err = p.runtime.Storage.require(c, "the workspace's skills", quota); err == nil {
		store, err = skills.Open(p.host(c), places, p.runtime.Log.With("workspace", namespace))
	}
	if err != nil {
		quota.Release()
		return nil, nil, err
	}
	return store, func() {
		_ = store.Close()
		quota.Release()
	}, nil
}

// WithSkills lends use the workspace's skills. Its context also ends with the generation.
func (w *Workspace) WithSkills(ctx context.Context, use func(context.Context, *skills.Store) error) error {
	ctx, cancel := bind(ctx, w.ctx)
	defer cancel()
	store, release, err := w.openSkills(ctx)
	if err != nil {
		return err
	}
	defer release()
	return use(ctx, store)
}

// skillRoot returns the folder of a skill's package.
func (w *Workspace) skillRoot(ctx context.Context, name string) (packageRoot string, err error) {
	err = w.WithSkills(ctx, func(ctx context.Context, store *skills.Store) error {
		skill, err := store.Get(ctx, name)
		if err != nil {
			return err
		}
		if skill == nil {
			return box.ErrInvalid.Errorf("skill %.80q not found", name)
		}
		packageRoot = skill.PackageRoot
		return nil
	})
	return packageRoot, err
}
