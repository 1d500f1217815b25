//go:build linux

package e2b

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/remote/e2btest"
)

const describe = `grep -r . | sed 's/conflict-[0-9a-f]*/conflict/' | LC_ALL=C sort | xargs`

func TestBothVersionsAreKept(t *testing.T) {
	f := newFixture(t)
	onHost := func(script string) string {
		shell := exec.Command("sh", "-ec", script)
		shell.Dir = f.workspace
		output, err := shell.Output()
		expect.NoError(t, err)
		return strings.TrimSpace(string(output))
	}
	for _, c := range []struct{ host, sandbox, want, note string }{
		{"echo host >f", "echo box >f", "d/f:old f.conflict:box f:host", "host's version keeps the name"},
		{"echo host >n", "echo box >n", "d/f:old f:old n.conflict:box n:host", `"/workspace/n.conflict-`},
		{"echo same >f", "echo same >f", "d/f:old f:same", ""},
		{"echo host >f", "rm f", "d/f:old f:host", "the sandbox removed it"},
		{"echo host >d/n", "rm -r d", "d/n:host f:old", "the sandbox removed it"},
		{"rm f", "echo box >f", "d/f:old f:box", "the host removed it"},
		{"rm -r d", "echo box >d/n", "d/n:box f:old", "the host removed it"},
		{"echo host >f", "rm f; mkdir f; echo box >f/n", "d/f:old f.conflict/n:box f:host", "keeps the name"},
		{"mkdir n; echo host >n/n", "echo box >n", "d/f:old f:old n.conflict:box n/n:host", "keeps the name"},
		{"rm -r d; echo host >d", "echo box >d/f", "d.conflict/f:box d:host f:old", "keeps the name"},
		{"echo host >d/f", "rm -r d; echo box >d", "d.conflict:box d/f:host f:old", "keeps the name"},
	} {
		for _, when := range []string{"during a command", "between commands"} {
			f.prints("rm -rf *; mkdir d; echo old | tee f >d/f", "")
			var got result
			if when == "during a command" {
				process := f.start(&box.Command{Script: "cat; " + c.sandbox, Stdin: true})
				onHost(c.host)
				expect.NoError(t, process.Stdin().Close())
				got = f.finish(process)
			} else {
				asUser := "cd /workspace; " + c.sandbox + "; find . -user root -exec chown user: {} +"
				f.asRoot(asUser)
				onHost(c.host)
				got = f.run(":")
			}
			what := c.host + " against " + c.sandbox + ", " + when
			expect.Equal(t, what+": the host", onHost(describe), c.want)
			expect.Equal(t, what+": the sandbox", f.run(describe), result{stdout: c.want})
			expect.Equal(t, what+": a note", strings.Contains(got.stderr, "changed on both sides"), c.note != "")
			expect.Mentions(t, got.stderr, c.note)
		}
	}
}

func TestTheWorkspaceKeepsAVersionOfAMountedFile(t *testing.T) {
	f, one := newFixture(t), filepath.Join(t.TempDir(), "one")
	expect.NoError(t, os.WriteFile(one, []byte("old"), 0o644))
	f.bind(one, "/srv/one", false)
	process := f.start(&box.Command{Script: "cat; echo box >/srv/one", Stdin: true})
	expect.NoError(t, os.WriteFile(one, []byte("host"), 0o644))
	expect.NoError(t, process.Stdin().Close())
	kept := regexp.MustCompile(`/workspace/one.conflict-\w+`).FindString(f.finish(process).stderr)
	f.prints("cat /srv/one "+kept, "hostbox")
}

func TestAWriteDuringAPushIsKept(t *testing.T) {
	f, one := newFixture(t), filepath.Join(t.TempDir(), "one")
	expect.NoError(t, os.WriteFile(one, []byte("old\n"), 0o644))
	f.bind(one, "/srv/one", false)
	f.prints("mkdir dir links; echo old | tee changed removed quiet gone dir/f >links/a; ln links/a links/b", "")
	const onHost = "cd $0; mkdir asdir; echo host | tee $1 changed quiet new asfile asdir/f; rm -r removed gone dir links"
	expect.NoError(t, exec.Command("sh", "-ec", onHost, f.workspace, one).Run())

	// The push has listed the sandbox by the time of its upload.
	f.Inject(e2btest.Fault{Request: uploads, Times: 1, Before: func() {
		f.asRoot("cd /workspace; mkdir asfile; echo box | tee /srv/one changed removed new dir/late asdir >asfile/f")
	}})
	got := f.run(describe + "; cat /srv/one")
	expect.Equal(t, "the files", got.stdout, "1.conflict:box asdir.conflict:box asdir/f:host asfile.conflict/f:box "+
		"asfile:host changed.conflict:box changed:host dir/late:box new.conflict:box new:host quiet:host removed:box\nhost")
	expect.Mentions(t, got.stderr, `"/workspace/changed" changed on both sides`, `"/srv/one" changed on both sides`)
	expect.Equal(t, "a file on the host", f.read("dir/late"), "box")

	long := strings.Repeat("n", 255)
	expect.NoError(t, exec.Command("sh", "-ec", "cd $0; mkdir long; echo host >long/$1", f.workspace, long).Run())
	f.Inject(e2btest.Fault{Request: uploads, Times: 1, Before: func() {
		f.asRoot("cd /workspace; mkdir long; echo box >long/" + long)
	}})
	f.prints("cat long/*.conflict-* long/n* | xargs", "box host")
}
