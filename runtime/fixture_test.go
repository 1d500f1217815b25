package runtime

import (
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"langbox/box"
	"langbox/hostexec"
	"langbox/internal/expect"
	"langbox/internal/hostfs"
	"langbox/internal/loose"
	"langbox/internal/statedir"
	"langbox/runtime/config"
	"langbox/runtime/session"
)

// A testBackend runs real commands on the host, under any family's name.
type testBackend struct {
	box.Backend
	family      box.Family
	broken      atomic.Pointer[error]
	gate        chan struct{} // if not nil, Create waits for it
	creates     atomic.Int32
	lastSession atomic.Pointer[box.Session]
}

func newBackend(family box.Family) *testBackend {
	return &testBackend{Backend: hostexec.NewUnlimited(), family: family}
}

func (b *testBackend) Traits() box.Traits {
	traits := b.family.Traits()
	traits.Engine = b.Backend.Traits().Engine
	return traits
}

func (b *testBackend) Probe(ctx context.Context) (box.Abilities, error) {
	if err := b.broken.Load(); err != nil {
		return box.Abilities{}, *err
	}
	return b.Backend.Probe(ctx)
}

func (b *testBackend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	b.creates.Add(1)
	if b.gate != nil {
		if err := session.Await(ctx, b.gate); err != nil {
			return nil, err
		}
	}
	if err := b.broken.Load(); err != nil {
		return nil, *err
	}
	sandbox, err := b.Backend.Prepare(ctx, shape)
	return testSandbox{sandbox, b}, err
}

type testSandbox struct {
	box.Sandbox
	backend *testBackend
}

func (s testSandbox) Attach(ctx context.Context, session *box.Session) error {
	s.backend.lastSession.Store(session)
	return s.Sandbox.Attach(ctx, session)
}

func request(id string, spec *box.Spec) *box.Request {
	return &box.Request{Session: id, Spec: *spec, Command: box.Command{Dir: box.WorkspacePath}}
}

type fixture struct {
	*testing.T
	*Workspace
	backend *testBackend
	dir     string
}

var firstScope = Scope{Instance: "i", Workspace: "w", Generation: 1}

func newFixture(t *testing.T, adjust ...func(*Runtime)) *fixture {
	state, err := statedir.Open(t.TempDir() + "/state")
	expect.NoError(t, err)
	f := &fixture{T: t, backend: newBackend(box.Nsjail), dir: hostfs.ResolveSetting(t.TempDir())}
	r := &Runtime{
		Backends: []box.Backend{f.backend}, State: state, Operator: config.DefaultOperator(),
		IdleTTL: 300 * time.Second, Log: slog.New(slog.DiscardHandler),
	}
	r.Operator.RequireLimits = new(loose.Bool(false)) // the backend has no cgroups
	for _, change := range adjust {
		change(r)
	}
	p := r.NewPrincipal(Identity{User: box.CurrentUser(), Workdir: f.dir}, nil)
	t.Cleanup(func() {
		p.Close()
		left, _ := os.ReadDir(state.Dir)
		expect.Equal(t, "the sandboxes' directories left", len(left), 0)
		expect.Equal(t, "the counts in the end", p.Counts(), Counts{})
		expect.NoError(t, r.Close(context.Background()))
	})
	f.Workspace, err = p.Enter(t.Context(), firstScope)
	expect.NoError(t, err)
	return f
}

func (f *fixture) configure(text string) error {
	var sections config.Sections
	expect.NoError(f, json.Unmarshal([]byte(text), &sections))
	return f.principal.Configure(sections)
}

func (f *fixture) spec(mounts ...box.Mount) *box.Spec {
	spec := box.DefaultSpec()
	spec.Workspace.HostPath, spec.ExtraMounts = f.dir+"/workspace", mounts
	return &spec
}

func (f *fixture) create(id string, spec *box.Spec) string {
	f.Helper()
	info, err := f.Create(f.Context(), request(id, spec))
	expect.NoError(f, err)
	return info.SandboxID
}

func (f *fixture) exec(id string, spec *box.Spec, script string, timeoutSec int) (*box.Result, error) {
	r := request(id, spec)
	r.Script, r.Timeout = script, time.Duration(timeoutSec)*time.Second
	return f.Exec(f.Context(), r)
}

// occupy runs a command until the function that it returns is called, which gives the command's error.
func (f *fixture) occupy(id string, spec *box.Spec) (finish func() error) {
	began, done := f.dir+"/workspace/began-"+id, make(chan error, 1)
	go func() {
		_, err := f.exec(id, spec, "touch "+began+"; while [ -e "+began+" ]; do sleep 0.01; done", 300)
		done <- err
	}()
	expect.Eventually(f, "the command runs", func() bool {
		_, err := os.Stat(began)
		return err == nil
	})
	return func() error {
		expect.NoError(f, os.Remove(began))
		return <-done
	}
}

func (f *fixture) startProcess(sessionID, id, script string) error {
	spec := &session.ProcessSpec{ID: id, Command: "sh", Args: []string{"-c", script}, Dir: box.WorkspacePath}
	_, err := f.StartProcess(f.Context(), sessionID, spec)
	return err
}

func (f *fixture) ids() (ids []string) {
	for _, info := range f.Sessions() {
		ids = append(ids, info.ID)
	}
	return ids
}

func (f *fixture) expectClass(what string, err error, want box.Class) {
	f.Helper()
	if box.ClassOf(err) != want {
		f.Errorf("%s gave %v, want the class %q", what, err, want)
	}
}

// sh runs a script in the fixture's directory, and returns the words that it prints.
func (f *fixture) sh(script string) string {
	f.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = f.dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		f.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.Join(strings.Fields(string(output)), " ")
}
