package skills

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
)

type fixture struct {
	*testing.T
	*Store
	ctx    context.Context
	dir    string // holds root, work, and the file secret
	logged strings.Builder
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{T: t, ctx: t.Context(), dir: hostfs.ResolveSetting(t.TempDir())}
	f.Store = f.open("root")
	f.put("secret", entryOf("secret"))
	return f
}

func (f *fixture) open(root string) *Store {
	places := Places{Root: f.dir + "/" + root, Workspace: f.dir + "/work", Workdir: f.dir}
	s, err := Open(&hostfs.Host{User: box.CurrentUser(), HostRoot: f.dir}, places, slog.New(slog.NewTextHandler(&f.logged, nil)))
	expect.NoError(f, err)
	f.Cleanup(func() { expect.NoError(f, s.Close()) })
	return s
}

func entryOf(name string) string { return "---\nname: " + name + "\n---\n\nUse it.\n" }

func (f *fixture) put(name, content string) {
	name = filepath.Join(f.dir, name)
	expect.NoError(f, cmp.Or(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(content), 0o644)))
}

// sh returns the words that a script prints.
func (f *fixture) sh(script string) string {
	f.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = f.dir, append(os.Environ(), "LC_ALL=C")
	output, err := cmd.CombinedOutput()
	if err != nil {
		f.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.Join(strings.Fields(string(output)), " ")
}

func (f *fixture) names() string {
	f.Helper()
	list, err := f.List(f.ctx)
	expect.NoError(f, err)
	var names []string
	for _, skill := range list {
		names = append(names, skill.Name)
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

func failure[T any](_ T, err error) error { return err }

func (f *fixture) refused(err error, parts ...string) {
	f.Helper()
	expect.Equal(f, fmt.Sprint("the class of ", err), box.ClassOf(err), box.ErrInvalid)
	expect.Mentions(f, err, parts...)
}

func TestATreeOfThePythonRuntimeOpensAsItIs(t *testing.T) {
	f := newFixture(t)
	f.put("root/report/SKILL.md", "---\nname: report\ndisplay_name: 'no'\ndescription: 'Use when: 报告 is long\n  enough to fold\n\n  next'\n---\n\nWrite.")
	f.put("root/tools-pdf-upload/skill.md", entryOf("pdf"))
	f.put("root/tools-pdf-upload/requirements.txt", "")
	f.put("root/tools-pdf-upload/inner/SKILL.md", entryOf("inside-a-package"))
	f.put("root/.a/b/c/d/e/deep/SKILL.md", "no front matter")
	f.put("root/.a/b/c/d/e/f/too-deep/SKILL.md", "")
	f.sh("touch -t 202001010000 root/report/SKILL.md; touch -t 202101010000 root/.a/b/c/d/e/deep/SKILL.md")
	list, err := f.List(f.ctx)
	expect.NoError(t, err)
	var got []string
	for _, s := range list {
		got = append(got, fmt.Sprintf("%q %s/%s %v", fieldsOf(s.Document), strings.TrimPrefix(s.PackageRoot, f.dir), s.EntryFile, s.PythonProject))
	}
	expect.Equal(t, "the listing", got, []string{
		`["pdf" "pdf" "" "Use it.\n"] /root/tools-pdf-upload/skill.md true`,
		`["deep" "deep" "" "no front matter"] /root/.a/b/c/d/e/deep/SKILL.md false`,
		`["report" "no" "Use when: 报告 is long enough to fold\nnext" "Write."] /root/report/SKILL.md false`,
	})
}

func TestOneBadPackageHidesNoOther(t *testing.T) {
	f := newFixture(t)
	f.put("root/SKILL.md", entryOf("top"))
	f.put("root/good/SKILL.md", entryOf("good"))
	f.put("root/bad/SKILL.md", "---\nname: bad\n  description: indented\n---\n")
	f.sh("cd root; mkdir fifo link flood; mkfifo fifo/SKILL.md; ln -s ../../secret link/SKILL.md; cd flood; seq 10001 | xargs touch")
	expect.Equal(t, "the skills", f.names(), "good")
	expect.Mentions(t, f.logged.String(), "bad/SKILL.md: line 3", "fifo/SKILL.md", "link/SKILL.md", "reached a limit", "entry file ignored")

	f.sh("rm -r root/flood")
	expect.NoError(t, failure(f.Create(f.ctx, Fields{Name: "bad"})))
	expect.Equal(t, "a repaired package", f.sh("ls root/bad"), "SKILL.md SKILL.md.broken")
}

func TestAFullListingFitsInAMessage(t *testing.T) {
	f := newFixture(t)
	for _, name := range []string{"a", "b", "c"} {
		f.put("root/"+name+"/SKILL.md", strings.Repeat("\x01", maxFileSize)) // six bytes each in JSON
	}
	expect.Equal(t, "skills listed", len(strings.Fields(f.names())), 2)
	expect.Mentions(t, f.logged.String(), "together exceed")
}

func TestCreateUpdateAndDeleteTouchOnlyTheirSkill(t *testing.T) {
	f := newFixture(t)
	f.put("root/taken/SKILL.md", entryOf("other"))
	f.put("root/group/a/skill.md", "---\nname: a\ndescription: kept\n---\nold")
	f.put("root/group/b/SKILL.md", entryOf("b"))
	for name, cause := range map[string]string{"other": "already exists", "taken": `holds the skill "other"`, "group": "holds the package", "--": "at least one", "": "at least one"} {
		f.refused(failure(f.Create(f.ctx, Fields{Name: name})), cause)
	}
	adopted, err := f.Create(f.ctx, Fields{Name: "c", PackageRoot: "root/group/a", Description: new(" ")})
	expect.NoError(t, err)
	expect.Equal(t, "adopted", fieldsOf(adopted.Document), [4]string{"c", "a", "kept", "old"})
	f.refused(failure(f.Update(f.ctx, "c", Fields{Name: "d"})), "renamed")
	f.refused(failure(f.Update(f.ctx, "c", Fields{PackageRoot: "root/taken"})), "package_root")
	f.refused(failure(f.Update(f.ctx, "c", Fields{Instructions: new(strings.Repeat("x", maxFileSize))})), "exceed")
	updated, err := f.Update(f.ctx, "c", Fields{Description: new(""), PackageRoot: adopted.PackageRoot})
	expect.NoError(t, err)
	expect.Equal(t, "updated", fieldsOf(updated.Document), [4]string{"c", "a", "", "old"})
	expect.Equal(t, "entry files", f.sh("ls -A root/group/a"), "skill.md")

	f.sh("mkdir -p root/group/a/x/y; chmod 0 root/group/a/x")
	expect.NoError(t, f.Delete(f.ctx, "c"))
	expect.Equal(t, "the skills", f.names(), "b other")
	expect.NoError(t, f.Delete(f.ctx, "b"))
	expect.Equal(t, "the tenant root", f.sh("ls -A root"), "taken")
	f.refused(f.Delete(f.ctx, "b"), "not found")
}

func TestASkillIsRegisteredFromItsOwnWorkspaceAlone(t *testing.T) {
	f := newFixture(t)
	f.put("work/drafts/x/SKILL.md", entryOf("x"))
	f.put("work/drafts/x/bin/go", "#!/bin/sh")
	f.put("elsewhere/SKILL.md", entryOf("y"))
	f.sh("ln -s ../elsewhere work/out; ln -s bin/go work/drafts/x/go")
	for _, outside := range []string{"elsewhere", "work/../elsewhere", ""} {
		f.refused(failure(f.Scan(f.ctx, outside)), "outside")
	}
	f.sh("ln -s drafts work/in")
	for _, link := range []string{"work/out", "work/in"} {
		f.refused(failure(f.Scan(f.ctx, link)), "is a link")
	}
	fields := Fields{Name: "copy", PackageRoot: f.dir + "/work/drafts"}
	for _, plant := range []string{"mkfifo", "ln -s ../../../secret"} {
		f.sh(plant + " work/drafts/x/planted")
		f.refused(failure(f.Create(f.ctx, fields)), "planted")
		expect.Equal(t, "left by a refusal", f.sh("rm work/drafts/x/planted; ls -A root"), "")
	}
	expect.NoError(t, failure(f.Create(f.ctx, fields)))
	expect.Equal(t, "the copy", f.sh("test -x root/copy/go; ls root/copy; grep name: work/drafts/x/SKILL.md"), "SKILL.md bin go name: x")
	f.put("work/drafts/z/SKILL.md", "")
	f.refused(failure(f.Scan(f.ctx, "work")), "2 skills")
}

func TestPlantedLinksAndFIFOsGainNothing(t *testing.T) {
	f := newFixture(t)
	f.put("root/a/SKILL.md", entryOf("a"))
	f.put("root/b/SKILL.md", entryOf("b"))
	f.sh(`cd root/a; mkfifo fifo; ln -s ../../secret out; ln -s "$PWD/../../secret" abs; ln -s ../b dir; ln -s ../../new dangling; ln -s loop loop; ln -s ..x in`)
	for _, name := range []string{"fifo", "fifo/x", "out", "abs", "dir/SKILL.md", "dangling", "loop", "../b/SKILL.md", f.dir + "/secret", "."} {
		f.refused(failure(f.ReadFile(f.ctx, "a", name)))
		f.refused(failure(f.WriteFile(f.ctx, "a", name, "overwritten")))
	}
	f.refused(failure(f.ListFiles(f.ctx, "a", "dir", true, 10)))
	f.refused(failure(f.ListFiles(f.ctx, "a", "fifo", true, 10)))
	expect.Equal(t, "outside", f.sh("ls -A . root; grep name secret"), ".: root secret root: a b name: secret")

	expect.NoError(t, failure(f.WriteFile(f.ctx, "a", "in", "#!/bin/sh")))
	expect.NoError(t, failure(f.WriteFile(f.ctx, "a", "..x", "still runs")))
	expect.Equal(t, "through a link inside", f.sh("test -x root/a/..x; cat root/a/in"), "still runs")
	listed, err := f.ListFiles(f.ctx, "a", "", false, 3)
	expect.NoError(t, err)
	expect.Equal(t, "the listing", listed, &DirListing{".", []File{{"SKILL.md", false, int64(len(entryOf("a")))}, {Path: "abs"}, {Path: "dangling"}}, true})
}

func TestAWriterBlocksOnlyItsOwnTenantsWriters(t *testing.T) {
	f := newFixture(t)
	f.put("root/a/SKILL.md", entryOf("a"))
	f.put("root/"+stagedPrefix+"x/SKILL.md", entryOf("half-made"))
	writer := f.open("root")
	expect.NoError(t, writer.lock(f.ctx))
	expect.NoError(t, failure(f.open("other").Create(f.ctx, Fields{Name: "b"})))
	expect.Equal(t, "read meanwhile", f.names(), "a")
	brief, cancel := context.WithTimeout(f.ctx, 20*time.Millisecond)
	defer cancel()
	expect.Mentions(t, f.Delete(brief, "a"), "deadline")
	expect.Equal(t, "a live writer's staging directory", f.sh("ls -A root"), stagedPrefix+"x a")
	writer.unlock()
	expect.Equal(t, "a dead writer's staging directory", f.names()+" "+f.sh("ls -A root"), "a a")
}

func TestOneOfManyCreatesOfANameWins(t *testing.T) {
	f := newFixture(t)
	errs := make([]error, 8)
	var creates sync.WaitGroup
	for i := range errs {
		s := f.open("root")
		creates.Go(func() { _, errs[i] = s.Create(f.ctx, Fields{Name: "a"}) })
	}
	creates.Wait()
	expect.Equal(t, "successes", len(slices.DeleteFunc(errs, func(err error) bool { return err != nil })), 1)
}

// createUnder creates a skill while the process is short of a resource.
func (f *fixture) createUnder(resource int, limit uint64, name string) error {
	var old unix.Rlimit
	expect.NoError(f, cmp.Or(unix.Getrlimit(resource, &old), unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: old.Max})))
	defer func() { expect.NoError(f, unix.Setrlimit(resource, &old)) }()
	return failure(f.Create(f.ctx, Fields{Name: name}))
}

func TestARepairLosesNothing(t *testing.T) {
	// The file size limit would also break the log that go test keeps for its cache, so run again without that log.
	if flag.Lookup("test.testlogfile").Value.String() != "" {
		if output, err := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$").CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return
	}
	f := newFixture(t)
	f.put("root/bad/SKILL.md", "---\na: b\nsecond\n---\n")
	f.put("root/bad/SKILL.md.broken", "first")
	f.refused(f.createUnder(unix.RLIMIT_FSIZE, 1, "bad"), "write SKILL.md")
	expect.Equal(t, "after a failed write", f.sh("ls -A root root/bad"), "root: bad root/bad: SKILL.md SKILL.md.broken")
	expect.NoError(t, failure(f.Create(f.ctx, Fields{Name: "bad"})))
	expect.Equal(t, "what is kept", f.sh("cat root/bad/SKILL.md.broken-* root/bad/SKILL.md.broken"), "--- a: b second --- first")

	f.sh("cd root; mkdir fifo out gone; mkfifo fifo/SKILL.md; ln -s ../../secret out/SKILL.md; ln -s nothing gone/SKILL.md")
	for _, name := range []string{"fifo", "out", "gone"} {
		expect.NoError(t, failure(f.Create(f.ctx, Fields{Name: name})))
	}
	expect.Equal(t, "the skills", f.names(), "bad fifo gone out")
}

func TestAShortageOfDescriptorsIsNotABadEntryFile(t *testing.T) {
	f := newFixture(t)
	f.put("root/good/SKILL.md", entryOf("other"))
	for limit := range uint64(40) {
		err := f.createUnder(unix.RLIMIT_NOFILE, limit, "good")
		if errors.Is(err, unix.EMFILE) {
			expect.Equal(t, "the class of a fault of the machine", box.ClassOf(err), "")
		} else {
			f.refused(err, "already holds")
		}
	}
	expect.Equal(t, "the package", f.sh("ls root/good")+" "+f.names(), "SKILL.md other")
	expect.Equal(t, "a bad entry file", isBadEntryFile(&os.PathError{Err: unix.EMFILE}), false)
}

func TestNoRootIsListedThatASandboxCanReplace(t *testing.T) {
	f := newFixture(t)
	f.host.SkillsRoot, f.host.Writable = f.dir+"/root", statedir.WritableDirs(f.dir+"/writable.json")
	f.put("root/report/SKILL.md", entryOf("report"))
	f.put("root/group/kept/SKILL.md", entryOf("kept"))
	for _, dir := range []string{"report", "group/kept"} {
		mounted, err := f.host.OpenWritable(f.dir+"/root/"+dir, false)
		expect.NoError(t, err)
		expect.NoError(t, mounted.Close())
	}
	expect.Equal(t, "the skills", f.names(), "kept report")
	f.sh("cd root/report; mkdir sub; mv SKILL.md sub")
	expect.Equal(t, "the skills after the move", f.names(), "kept")
	expect.Mentions(t, f.logged.String(), "a sandbox can write to it")
	f.refused(failure(f.Create(f.ctx, Fields{Name: "adopted", PackageRoot: "root/report/sub"})), "not a package")

	// LangBot trims package_root, and a name becomes a mount point.
	f.put("root/old/.. /SKILL.md", entryOf("parent"))
	f.put("root/old/x\x1f/SKILL.md", entryOf("separator"))
	f.put("root/long/SKILL.md", entryOf(strings.Repeat("𠀀", maxNameLength)))
	expect.Equal(t, "the skills with unusable names", f.names(), "kept")
}
