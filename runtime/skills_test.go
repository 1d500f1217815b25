package runtime

import (
	"context"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/runtime/skills"
)

func TestSkillsOutliveAGenerationAndStayWithTheirTenant(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.WithSkills(t.Context(), func(ctx context.Context, store *skills.Store) error {
		_, err := store.Create(ctx, skills.Fields{Name: "pdf"})
		return err
	}))
	next, err := f.principal.Enter(t.Context(), Scope{Instance: "i", Workspace: "w", Generation: 2})
	expect.NoError(t, err)
	root, err := next.skillRoot(t.Context(), "pdf")
	expect.NoError(t, err)
	expect.Equal(t, "the package", root, f.dir+"/data/box/skills/tenants/"+firstScope.Namespace()+"/pdf")
	_, err = f.skillRoot(t.Context(), "pdf")
	expect.Equal(t, "the old generation", box.ClassOf(err), box.ErrForbidden)

	other, err := f.principal.Enter(t.Context(), Scope{Instance: "i", Workspace: "other", Generation: 1})
	expect.NoError(t, err)
	_, err = other.skillRoot(t.Context(), "pdf")
	expect.Equal(t, "another tenant", box.ClassOf(err), box.ErrInvalid)
}
