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
)

func TestBothVersionsAreKept(t *testing.T) {
	const describe = `grep -r . | sed 's/conflict-[0-9a-f]*/conflict/' | LC_ALL=C sort | xargs`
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
