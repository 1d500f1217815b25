//go:build linux

package e2b

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/remote/e2btest"
	"langbox/remote/internal/mirror"
)

func TestRequestsDoNotGrowWithFiles(t *testing.T) {
	f := newFixture(t)
	f.box()
	requestsOf := func(script, want string) int {
		f.TakeRequests()
		f.prints(script, want)
		return len(f.TakeRequests())
	}
	for i := range 1000 {
		f.write(fmt.Sprintf("d%d/f%d", i%20, i), "x")
	}
	expect.Equal(t, "requests to send 1000 files", requestsOf("cat */* | wc -c", "1000"), 5)
	expect.Equal(t, "requests with none changed", requestsOf("cat */* | wc -c", "1000"), 2)
	expect.Equal(t, "requests to fetch 1000 files", requestsOf("for f in */*; do echo y > $f; done", ""), 4)
	expect.Equal(t, "requests with none changed since", requestsOf(":", ""), 2)
	expect.Equal(t, "the last file", f.read("d19/f999"), "y")
}

func TestOnlyChangesAreCopied(t *testing.T) {
	f := newFixture(t)
	f.write("still", "x")
	inside := f.run("stat -c %z still").stdout
	before := f.hostStamp("still")
	f.write("new", "x")
	f.prints("touch made; stat -c %z still", inside)
	expect.Equal(t, "the host's file", f.hostStamp("still"), before)
}

func (f *fixture) hostStamp(name string) []any {
	var stat syscall.Stat_t
	expect.NoError(f, syscall.Lstat(f.path(name), &stat))
	return []any{stat.Ino, stat.Mode, stat.Size, stat.Mtim, stat.Ctim}
}

// Whatever either side does, both end up with what the same steps make of a plain directory.
func TestBothSidesMatchAPlainDirectory(t *testing.T) {
	f, model, random := newFixture(t), t.TempDir(), rand.New(rand.NewPCG(1, 2))
	const describe = `export LC_ALL=C; find . -mindepth 1 -printf '%p %y %m %l\n' | sort
		find . -type f -exec cksum {} + | sort`
	inDir := func(dir, script string) string {
		shell := exec.Command("sh", "-c", script)
		shell.Dir = dir
		output, _ := shell.Output()
		return strings.TrimSpace(string(output))
	}
	names := []string{"a", "b", "d", "d/a", "d/d", "d/d/a", "./-x", "'s p\nace\\t'", "\"$(printf '\\377')\""}
	steps := []string{
		"rm -rf $1; echo $n > $1", "rm -rf $1; echo $n > $1", "[ -f $1 ] && echo $n > $1", "rm -rf $1; mkdir -p $1",
		"mkdir -p d/d", "rm -rf $1",
		"[ -f $1 ] && chmod 755 $1", "[ -f $1 ] && chmod 644 $1", "mv -T $1 $2", "rm -rf $1; ln -s nowhere$n $1",
		"cp -pPT $1 $2",
	}
	for round := range 30 {
		script := "umask 022; exec 2>/dev/null\n"
		for range 5 {
			script += strings.NewReplacer("$1", names[random.IntN(len(names))], "$2", names[random.IntN(len(names))],
				"$n", fmt.Sprint(10+random.IntN(90))).Replace(steps[random.IntN(len(steps))]) + "\n"
		}
		want := inDir(model, script+describe)
		if random.IntN(2) == 0 {
			inDir(f.workspace, script)
			script = ""
		}
		f.prints(script+describe, want)
		if expect.Equal(t, "the host's side", inDir(f.workspace, describe), want); t.Failed() {
			t.Fatalf("in round %d", round)
		}
	}
}

func TestSwapOfLookalikesIsSeen(t *testing.T) {
	f := newFixture(t)
	f.prints("echo 1 > a; echo 2 > b; touch -r a b", "")
	f.prints("mv a b; ln b hard", "")
	expect.Equal(t, "files", []string{f.read("a"), f.read("b"), f.read("hard")}, []string{"missing", "1", "1"})
}

func TestMountsAreSyncedSeparately(t *testing.T) {
	f, skill, fixed := newFixture(t), t.TempDir(), t.TempDir()
	one := filepath.Join(t.TempDir(), "one")
	expect.NoError(t, errors.Join(os.WriteFile(one, []byte("1"), 0o644),
		os.WriteFile(fixed+"/file", []byte("fixed"), 0o644), os.MkdirAll(f.path(".skills/s"), 0o755)))
	f.bind(skill, "/workspace/.skills/s", false)
	f.bind(fixed, "/fixed", true)
	f.bind(one, "/srv/one", false)
	f.prints("echo new > .skills/s/new; echo 2 >> /srv/one", "")
	expect.Mentions(t, f.run("rm /fixed/file").stderr, "Read-only")
	// As a command could through sudo.
	f.asRoot("mount -o remount,bind,rw /fixed; echo spoilt > /fixed/file")
	f.prints("cat /fixed/file", "spoilt")
	expect.Equal(t, "in the workspace", f.read(".skills/s/new"), "missing")
	for path, want := range map[string]string{skill + "/new": "new\n", fixed + "/file": "fixed", one: "12\n"} {
		got, _ := os.ReadFile(path)
		expect.Equal(t, path, string(got), want)
	}
	expect.NoError(t, os.WriteFile(one, []byte("3"), 0o644))
	f.prints("cat /srv/one", "3")
}

func TestLinksAreNeverFollowed(t *testing.T) {
	f, outside := newFixture(t), t.TempDir()
	f.write("swapped/file", "old")
	expect.NoError(t, errors.Join(os.WriteFile(outside+"/file", []byte("secret"), 0o644),
		os.Symlink(outside+"/file", f.path("link")), os.Symlink(outside, f.path("directory"))))
	f.prints("cat link directory/file 2>/dev/null; readlink directory", outside)
	f.prints("rm link directory; mkdir directory; echo new | tee link > directory/file; chmod 6777 link", "")
	process := f.start(&box.Command{Script: "cat; echo new | tee swapped/file > swapped/more", Stdin: true})
	expect.NoError(t, errors.Join(os.Rename(f.path("swapped"), f.path("moved")), os.Symlink(outside, f.path("swapped")),
		process.Stdin().Close()))
	expect.Mentions(t, f.finish(process).stderr, `"/workspace/swapped/more" changed on both sides`)
	left, _ := filepath.Glob(outside + "/*")
	secret, _ := os.ReadFile(outside + "/file")
	expect.Equal(t, "outside", []any{len(left), string(secret)}, []any{1, "secret"})
	info, err := os.Lstat(f.path("link"))
	expect.NoError(t, err)
	expect.Equal(t, "the mode", info.Mode(), 0o755)
}

func TestSkippedFilesAreNamedOnceAndKept(t *testing.T) {
	f := newFixture(t)
	f.shape.Owner = box.User{UID: 54321, GID: 54321}
	for _, name := range []string{"huge", "grows", "roots"} {
		f.write(name, "old")
	}
	expect.NoError(t, errors.Join(os.Chmod(f.workspace, 0o777), os.Truncate(f.path("huge"), mirror.MaxFileSize+1),
		syscall.Mkfifo(f.path("fifo"), 0o644), os.Chmod(f.path("roots"), 0o600)))
	got := f.run("ls; truncate -s 1G grows; mkfifo pipe; mkdir -p $(printf 'd/%.0s' $(seq 70)); printf partial >&2")
	expect.Equal(t, "what arrived", got.stdout, "grows")
	expect.Mentions(t, got.stderr, "partial\n[langbox] ",
		`"/workspace/huge" was not copied to the sandbox: it is larger than 256 MiB`,
		`"/workspace/fifo"`, `"/workspace/roots" was not copied to the sandbox: permission denied`,
		`"/workspace/grows" was not copied from`, `"/workspace/pipe"`, "more than 64 levels")
	f.prints("touch other", "")
	expect.Equal(t, "the host's files", []string{f.read("grows"), f.read("roots")}, []string{"old", "old"})
}

func TestLargeFilesAndArtifactsArrive(t *testing.T) {
	f := newFixture(t)
	f.box()
	f.write("upload", "")
	tree := filepath.Join(f.shape.Dir, "artifacts/abc")
	expect.NoError(t, errors.Join(os.Truncate(f.path("upload"), 100<<20), os.Mkdir(tree, 0o555),
		os.WriteFile(tree+"/run", []byte("wc -c < upload"), 0o555)))
	f.prints(box.ArtifactsPath+"/abc/run; head -c 5000000 upload > part", fmt.Sprint(100<<20))
	expect.Equal(t, "the size that came back", len(f.read("part")), 5000000)
}

func TestSyncSurvivesFaults(t *testing.T) {
	f := newFixture(t)
	f.box()
	for i, fault := range []e2btest.Fault{
		{Request: uploads, Status: http.StatusServiceUnavailable}, {Request: uploads, Heard: true}, {Request: scripts},
		{Request: scripts, Heard: true},
	} {
		fault.Times = 1
		f.write("in", fmt.Sprint(i))
		f.Inject(fault)
		process := f.start(&box.Command{Script: "cat; cp in out", Stdin: true})
		f.Inject(fault)
		expect.NoError(t, process.Stdin().Close())
		expect.Equal(t, "result, file and faults left", []any{f.finish(process), f.read("out"), f.Heal()},
			[]any{result{}, fmt.Sprint(i), 0})
	}
	f.Inject(e2btest.Fault{Request: scripts, Times: 1, Status: http.StatusBadRequest})
	expect.Mentions(t, f.run("echo late > out").stderr, "Could not copy files back")
	f.prints("cat out", "late")
	expect.Equal(t, "the file after the next command", f.read("out"), "late")
}

func TestWorkBetweenCommandsIsSynced(t *testing.T) {
	f := newFixture(t)
	f.backend.syncEvery = 50 * time.Millisecond
	server := f.start(&box.Command{Script: "until [ -s ask ]; do sleep 0.02; done; cp ask answer; sleep 300",
		Budget: &box.Limits{}})
	f.write("ask", "question")
	expect.Eventually(t, "the answer is on the host", func() bool { return f.read("answer") == "question" })
	expect.NoError(t, server.Stop(0))
	f.finish(server)

	f.asRoot("echo last > /workspace/answer")
	expect.NoError(t, f.sandbox.Destroy(t.Context()))
	expect.Equal(t, "after Close", f.read("answer"), "last")
}
