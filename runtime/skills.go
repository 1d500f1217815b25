package runtime

import (
	"context"
	"fmt"

	"langbox/box"
	"langbox/runtime/skills"
)

// WithSkills runs use on the workspace's skills, which all its generations share.
// The context of use also ends with the generation.
func (w *Workspace) WithSkills(ctx context.Context, use func(context.Context, *skills.Store) error) error {
	if err := context.Cause(w.ctx); err != nil {
		return err
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	ctx, cancel := w.bind(ctx)
	defer cancel()
	p, rules := w.principal, w.principal.rules()
	c, tenant, limitMB := rules.Config, w.tenant(rules.Config), 0
	if rules.Managed() {
		limitMB = rules.Operator.SkillsMB
	}
	places := skills.Places{
		Root: tenant.Dir(c.SkillsRoot), Workspace: tenant.Dir(c.DefaultWorkspace), Workdir: p.identity.Workdir,
	}
	quota, err := p.provisioner.AcquireDir(p.host(c), places.Root, limitMB, rules.Managed())
	if err != nil {
		return fmt.Errorf("local.skills_root: %w", err)
	}
	defer quota.Release()
	store, err := skills.Open(p.host(c), places, p.runtime.Log.With("workspace", w.namespace))
	if err != nil {
		return err
	}
	defer store.Close()

	indexFile := p.runtime.State.SkillIndex(p.host(c).User.UID, w.namespace)
	store.Index = &w.skillIndex
	store.Index.Restore(indexFile)
	err = use(ctx, store)
	if err := store.Index.Save(indexFile); err != nil { // The next call tries again.
		p.runtime.Log.Warn("cannot record the directories of the skills", "workspace", w.namespace, "error", err)
	}
	return err
}

// CheckSkillsDisk refuses to add to the skills while their disk is nearly full.
func (w *Workspace) CheckSkillsDisk() error {
	return w.principal.runtime.Operator.Reserve.Check(w.principal.Config().SkillsRoot, 0)
}

// skillRoot returns the directory of a skill's package.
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
