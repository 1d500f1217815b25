package skills

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
)

// getAmong returns a function that gets one skill from a store of count skills, and opens the store as the daemon does.
func getAmong(t testing.TB, count int) func() {
	dir := hostfs.ResolveSetting(t.TempDir())
	for i := range count {
		expect.NoError(t, os.MkdirAll(fmt.Sprintf("%s/root/zip-%d-upload", dir, i), 0o755))
		expect.NoError(t, os.WriteFile(fmt.Sprintf("%s/root/zip-%d-upload/SKILL.md", dir, i), []byte(entryOf(fmt.Sprint("Skill ", i))), 0o644))
	}
	host, index := &hostfs.Host{User: box.CurrentUser(), HostRoot: dir}, new(Index)
	get := func() {
		s, err := Open(host, Places{Root: dir + "/root"}, slog.New(slog.DiscardHandler))
		expect.NoError(t, err)
		defer s.Close()
		s.Index = index
		if skill, err := s.Get(t.Context(), "skill-7"); skill == nil {
			t.Fatal("the skill was not found:", err)
		}
	}
	get()
	return get
}

func BenchmarkGet(b *testing.B) {
	for _, count := range []int{20, 200, maxPackages} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for get := getAmong(b, count); b.Loop(); {
				get()
			}
		})
	}
}

// Listing an entry or opening a package allocates, so allocations count the work.
func TestGettingASkillCostsNoMoreAmongMany(t *testing.T) {
	few, many := testing.AllocsPerRun(20, getAmong(t, 20)), testing.AllocsPerRun(20, getAmong(t, 200))
	if many > few+10 { // The race detector adds a few at random.
		t.Errorf("a look-up allocates %v times among 20 skills, and %v times among 200", few, many)
	}
}

func TestALookUpSeesWhatASandboxHasChanged(t *testing.T) {
	f := newFixture(t)
	f.host.SkillsRoot, f.host.Writable = f.dir+"/root", statedir.WritableDirs(f.dir+"/writable.json")
	f.put("root/a/SKILL.md", entryOf("x"))
	where := func() string {
		skill, err := f.Get(f.ctx, "x")
		expect.NoError(t, err)
		if skill == nil {
			return "nowhere"
		}
		return strings.TrimPrefix(skill.PackageRoot, f.dir+"/root/") + " " + strings.TrimSpace(skill.Instructions)
	}
	for _, step := range [][2]string{
		{"true", "a Use it."},
		{"sed -i s/Use/See/ a/SKILL.md", "a See it."},
		{"mv a b; ln -s b a", "b See it."},
		{"cp -r b c; sed -i s/x/y/ b/SKILL.md", "c See it."},
		{"mv c d; cp -r d e; touch -t 202001010000 d/SKILL.md", "d See it."},
		{"touch -t 201901010000 e/SKILL.md", "d See it."},
		{"rm -r d e", "nowhere"},
		{"mkdir g; cp -r b g/h; sed -i s/y/x/ g/h/SKILL.md", "g/h See it."},
		{"touch g/SKILL.md", "nowhere"},
		{"rm g/SKILL.md", "g/h See it."},
	} {
		f.sh("cd root; " + step[0])
		expect.Equal(t, "after "+step[0], where(), step[1])
	}
	mounted, err := f.host.OpenWritable(f.dir+"/root/g", false)
	expect.NoError(t, err)
	expect.NoError(t, mounted.Close())
	expect.Equal(t, "below a directory that a sandbox can write to", where(), "nowhere")
}

func TestOneNameMeansOneDirectory(t *testing.T) {
	f := newFixture(t)
	f.put("root/m/SKILL.md", entryOf("x"))
	f.put("root/z/SKILL.md", entryOf("x"))
	for _, change := range []string{"touch -t 202001010000 z/SKILL.md", "touch -t 201901010000 m/SKILL.md", "cp -r z a"} {
		f.sh("cd root; " + change)
		listed, err := f.List(f.ctx)
		expect.NoError(t, err)
		got, err := f.Get(f.ctx, "x")
		expect.NoError(t, err)
		expect.Equal(t, "after "+change,
			[]any{len(listed), listed[0].PackageRoot, got.PackageRoot}, []any{1, f.dir + "/root/m", f.dir + "/root/m"})
	}
	f.sh("rm -r root/a")
	expect.NoError(t, failure(f.Update(f.ctx, "x", Fields{Description: new("updated")})))
	expect.NoError(t, failure(f.WriteFile(f.ctx, "x", "note", "written")))
	expect.Equal(t, "the changed files", f.sh("cd root; grep -rlE 'updated|written' . | sort"), "./m/SKILL.md ./m/note")

	expect.Mentions(t, f.Delete(f.ctx, "x"), "nothing was deleted", "root/m/SKILL.md", "root/z/SKILL.md")
	expect.NoError(t, failure(f.WriteFile(f.ctx, "x", "SKILL.md", entryOf("y"))))
	expect.NoError(t, f.Delete(f.ctx, "y"))
	expect.Equal(t, "the skill and directory left", f.names()+" "+f.sh("ls root"), "x z")
}

func TestAStoreHasAtMostAThousandSkills(t *testing.T) {
	f := newFixture(t)
	for i := range maxPackages {
		f.put(fmt.Sprintf("root/d%d/SKILL.md", i), "")
	}
	f.refused(failure(f.Create(f.ctx, Fields{Name: "more"})), "at most 1000")
}

func TestASlowerSearchHidesNoNewSkill(t *testing.T) {
	f := newFixture(t)
	f.put("root/new/SKILL.md", entryOf("new"))
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	go func() {
		for ctx.Err() == nil {
			f.Index.dirs.Store(&map[string]string{}) // as a search does that began before the skill was made
		}
	}()
	for range 50 {
		expect.NoError(t, failure(f.ReadFile(f.ctx, "new", defaultEntry)))
	}
}
