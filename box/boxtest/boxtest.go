// Package boxtest is the suite that every backend passes. Cases branch on what
// a backend declares in its [box.Abilities] and [box.Traits], never on
// its name. The sandbox needs sh, coreutils and python3.
package boxtest

import (
	"context"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/box"
)

// waitTimeout bounds every wait. It does not test speed.
const waitTimeout = time.Minute

// A Subject is a backend under test.
type Subject struct {
	Backend box.Backend
	Owner   box.User
	Image   string
	Dir     string // where the suite may make directories; Owner can pass through it

	NoPeakMemory bool // the kernel does not report it, so it must be 0
	Spares       bool // each sandbox is a spare first
	Unprivileged bool // its sandboxes are remote, but have no more privilege than local ones
	Reuse        bool // sandboxes start slowly, so the cases that change nothing before the start share one
}

type testCase struct {
	name  string
	needs func(declared) bool
	run   func(*fixture)
}

type declared struct {
	box.Abilities
	box.Traits
	unprivileged bool
}

func always(declared) bool       { return true }
func isolated(d declared) bool   { return d.Isolated }
func limited(d declared) bool    { return d.Enforced.All() && !d.Remote }
func limitsPIDs(d declared) bool { return d.Enforced.PIDs }

// A confined sandbox shares the host's kernel and files, and so must be denied what a remote one may have.
func confined(d declared) bool { return d.Isolated && !d.Remote }

func unprivileged(d declared) bool { return confined(d) || d.unprivileged }

// A tracked sandbox can find a process that has left its parent and its session.
func tracked(d declared) bool { return limited(d) || d.Remote }

// Run runs every case that the backend's abilities call for.
func Run(t *testing.T, subject Subject) {
	abilities, err := subject.Backend.Probe(t.Context())
	if err != nil {
		t.Fatalf("Probe: %v", err)
	}
	has := declared{abilities, subject.Backend.Traits(), subject.Unprivileged}
	shared := newFixture(t, subject, abilities)
	for _, group := range [][]testCase{
		commandCases, terminalCases, limitCases, sharedLimitCases, visibleLimitCases,
		confinementCases, setIDCases, agentCases,
	} {
		for _, c := range group {
			if c.needs(has) {
				t.Run(c.name, func(t *testing.T) {
					f := newFixture(t, subject, abilities)
					f.shared = shared
					c.run(f)
				})
			}
		}
	}
}

// A fixture is one sandbox, which starts on first use, and its workspace.
type fixture struct {
	*testing.T
	Subject
	abilities box.Abilities
	shape     box.Shape
	binds     []box.Bind
	workspace string
	sandbox   box.Sandbox
	shared    *fixture // see [Subject.Reuse]
}

func newFixture(t *testing.T, subject Subject, abilities box.Abilities) *fixture {
	spec := box.DefaultSpec()
	f := &fixture{T: t, Subject: subject, abilities: abilities}
	f.shape = box.Shape{
		ID: strings.ToLower(rand.Text()[:16]), Spare: subject.Spares, Owner: subject.Owner,
		Image: subject.Image, Network: spec.Network, Limits: spec.Limits, ReadOnlyRoot: true,
	}
	f.shape.Dir = filepath.Join(subject.Dir, f.shape.ID)
	f.check(os.Mkdir(f.shape.Dir, 0o700))
	f.workspace = f.mkdir("workspace")
	f.bind(f.workspace, box.WorkspacePath, false)
	t.Cleanup(func() {
		if f.shared == nil || f.sandbox != f.shared.sandbox {
			f.close()
		}
	})
	return f
}

func (f *fixture) check(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// mkdir creates a host directory that only the owner can enter, as LangBot does.
func (f *fixture) mkdir(name string) string {
	dir := filepath.Join(f.Dir, f.shape.ID+"-"+name)
	f.check(os.MkdirAll(dir, 0o700))
	f.check(os.Chown(dir, f.Owner.UID, f.Owner.GID))
	return dir
}

func (f *fixture) write(path, content string) {
	f.check(os.WriteFile(path, []byte(content), 0o600))
	f.check(os.Chown(path, f.Owner.UID, f.Owner.GID))
}

func (f *fixture) bind(source, target string, readOnly bool) {
	file, err := os.Open(source)
	f.check(err)
	f.Cleanup(func() { _ = file.Close() })
	f.binds = append(f.binds, box.Bind{Source: file, Target: target, ReadOnly: readOnly})
}

func (f *fixture) box() box.Sandbox {
	f.Helper()
	if f.sandbox == nil && !f.reuse() {
		f.check(f.create())
	}
	return f.sandbox
}

// reuse gives a case the shared sandbox with an empty workspace, if that is what the case would start.
func (f *fixture) reuse() bool {
	files, _ := os.ReadDir(f.workspace)
	sameShape := f.shape.ReadOnlyRoot && f.shape.Limits == f.shared.shape.Limits
	if !f.Reuse || !sameShape || len(files) > 0 || len(f.binds) > 1 || f.binds[0].ReadOnly {
		return false
	}
	if shared := f.shared; shared.sandbox == nil {
		shared.shape.ID = f.shape.ID
		f.check(shared.create())
	}
	f.sandbox, f.workspace, f.shape.Dir = f.shared.sandbox, f.shared.workspace, f.shared.shape.Dir
	f.expect("find /workspace -mindepth 1 -delete", "")
	return true
}

// create prepares the sandbox and attaches it.
func (f *fixture) create() (err error) {
	f.shape.MountPoints, err = f.Backend.Traits().MountPoints(f.binds)
	f.check(err)
	sandbox, err := f.Backend.Prepare(f.Context(), &f.shape)
	if err != nil {
		return err
	}
	f.sandbox = sandbox
	return sandbox.Attach(f.Context(), &box.Session{Label: f.Name(), Binds: f.binds})
}

func (f *fixture) close() {
	if f.shared != nil && f.sandbox == f.shared.sandbox {
		f.shared.sandbox = nil
	}
	if f.sandbox != nil {
		if err := f.sandbox.Destroy(context.Background()); err != nil {
			f.Errorf("Destroy: %v", err)
		}
		f.sandbox = nil
	}
}

func (f *fixture) start(cmd *box.Command) box.Process {
	f.Helper()
	if cmd.Dir == "" {
		cmd.Dir = box.WorkspacePath
	}
	process, err := f.box().Start(f.Context(), cmd)
	f.check(err)
	return process
}

type result struct {
	box.Result
	stdout, stderr string
}

func (f *fixture) finish(process box.Process) result {
	f.Helper()
	defer process.Release()
	watchdog := time.AfterFunc(waitTimeout, func() { _ = process.Stop(0) })
	var stdout, stderr strings.Builder
	var streams sync.WaitGroup
	streams.Go(func() { _, _ = io.Copy(&stdout, process.Stdout()) })
	streams.Go(func() { _, _ = io.Copy(&stderr, process.Stderr()) })
	streams.Wait()
	exit, err := process.Wait()
	f.check(err)
	if !watchdog.Stop() {
		f.Fatalf("the command hung; it wrote %q and %q", &stdout, &stderr)
	}
	return result{exit, strings.TrimSpace(stdout.String()), strings.TrimSpace(stderr.String())}
}

func (f *fixture) run(script string) result {
	f.Helper()
	return f.finish(f.start(&box.Command{Script: script}))
}

func (f *fixture) expectFrom(cmd *box.Command, want string) {
	f.Helper()
	if got := f.finish(f.start(cmd)); got.Code != 0 || got.stdout != want {
		f.Errorf("%.200q gave status %d, %.200q and %.400q; want %q", cmd.Script, got.Code, got.stdout, got.stderr, want)
	}
}

func (f *fixture) expect(script, want string) {
	f.Helper()
	f.expectFrom(&box.Command{Script: script}, want)
}

// refuse expects a script to fail with a refusal from the kernel, and not because of a mistake in the script.
func (f *fixture) refuse(script string) {
	f.Helper()
	got := f.run(script)
	refusals := []string{
		"Permission denied", "not permitted", "Read-only", "No such file", "not implemented", "unreachable",
	}
	for _, no := range refusals {
		if got.Code != 0 && strings.Contains(got.stderr, no) {
			return
		}
	}
	f.Errorf("%q gave status %d, %q and %q; want a refusal", script, got.Code, got.stdout, got.stderr)
}

func (f *fixture) await(what string, done func() bool) {
	f.Helper()
	for deadline := time.Now().Add(waitTimeout); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (f *fixture) awaitFile(name string) {
	f.Helper()
	f.await(name+" exists", func() bool {
		f.check(f.sandbox.Sync(f.Context()))
		_, err := os.Stat(filepath.Join(f.workspace, name))
		return err == nil
	})
}

func python(program string) string { return "python3 - <<'PY'\n" + program + "\nPY" }
