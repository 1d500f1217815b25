package runtime

import (
	"cmp"
	"os"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestATenantMountsNothingOfAnothers(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.configure(`{"admission": {"required": true}}`))
	root, own := f.dir+"/data/box/", "tenants/"+firstScope.Namespace()
	expect.NoError(t, cmp.Or(
		os.MkdirAll(root+"default/tenants/other", 0o755), os.MkdirAll(root+"default/"+own, 0o755), os.Mkdir(root+"shared", 0o755),
		os.Symlink("../other", root+"default/"+own+"/link"), os.Symlink("../../../shared", root+"default/"+own+"/out"),
	))
	apply := func(change func(*box.Spec)) error {
		o := request("", new(box.DefaultSpec()))
		o.Spec.FixedMounts = true
		change(&o.Spec)
		return f.applyPolicy(t.Context(), o)
	}
	mount := func(name string) error {
		return apply(func(s *box.Spec) {
			s.ExtraMounts = []box.Mount{{HostPath: root + name, MountPath: "/workspace/m", Mode: box.ReadOnly}}
		})
	}
	const no = box.ErrNotAdmitted
	for name, want := range map[string]box.Class{
		"shared": "", "skills/" + own: "", "skills/" + own + "/pdf": "", "default/" + own: "", "default/tenants2": "",
		"": no, "..": no, "default": no, "default/tenants": no, "default/tenants/other": no, "default/" + own + "/link": no,
		"skills": no, "skills/tenants": no, "skills/tenants/other/pdf": no, "skills/" + own + "/..": no, "skills/" + own + "2": no,
	} {
		err := mount(name)
		f.expectClass("mounting "+name, err, want)
		for _, a := range []box.Artifact{{HostPath: root + name, ManifestPath: root + "m.json"}, {HostPath: root + "shared", ManifestPath: root + name}} {
			err = apply(func(s *box.Spec) { s.Artifacts = []box.Artifact{a} })
			f.expectClass("an artifact at "+name, err, want)
		}
	}

	// The tenant can change its own directory between a check and an open.
	err := mount("default/" + own + "/directory")
	f.expectClass("a mount from inside the workspace", err, no)
	err = mount("default/" + own + "/out")
	f.expectClass("a link that leads to an allowed directory", err, no)
	_, err = f.pinArtifact(t.Context(), box.Artifact{HostPath: root + "shared", ManifestPath: root + "default/" + own + "/link/m.json"})
	expect.Mentions(t, err, "manifest_path", "is a link")
}
