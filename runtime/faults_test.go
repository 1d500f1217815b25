package runtime

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/runtime/session"
)

// A faultyBackend runs real commands, and lets a test replace how they start.
type faultyBackend struct {
	box.Backend
	start func(context.Context, box.Sandbox, *box.Command) (box.Process, error)
	died  chan struct{}
	close error

	unhashable []string
}

func (b faultyBackend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	sandbox, err := b.Backend.Prepare(ctx, shape)
	return faultySandbox{sandbox, b}, err
}

type faultySandbox struct {
	box.Sandbox
	faults faultyBackend
}

func (s faultySandbox) Died() <-chan struct{} { return s.faults.died }

func (s faultySandbox) Destroy(ctx context.Context) error {
	return errors.Join(s.Sandbox.Destroy(ctx), s.faults.close)
}

func (s faultySandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	if s.faults.start == nil {
		return s.Sandbox.Start(ctx, cmd)
	}
	return s.faults.start(ctx, s.Sandbox, cmd)
}

func withFaults(faults faultyBackend) func(*Runtime) {
	return func(r *Runtime) {
		faults.Backend = r.Backends[0]
		r.Backends[0] = faults
	}
}

func TestABackendNeedNotBeHashable(t *testing.T) {
	f := newFixture(t, withFaults(faultyBackend{unhashable: []string{"a"}}))
	f.create("s", f.spec())
	f.create("of the same shape", f.spec())
	_, err := f.principal.runtime.Probe(t.Context(), f.principal.runtime.Backends[0])
	expect.NoError(t, err)
}

func TestDeletingASessionInterruptsAStart(t *testing.T) {
	starting := make(chan struct{})
	f := newFixture(t, withFaults(faultyBackend{start: func(ctx context.Context, _ box.Sandbox, _ *box.Command) (box.Process, error) {
		starting <- struct{}{}
		<-ctx.Done()
		return nil, ctx.Err()
	}}))
	f.create("s", f.spec())
	var callers sync.WaitGroup
	callers.Go(func() {
		_, err := f.exec("s", f.spec(), "true", 300)
		expect.Mentions(t, err, "was deleted")
	})
	callers.Go(func() { expect.Mentions(t, f.startProcess("s", "p", "cat"), "was deleted") })
	<-starting
	<-starting
	expect.NoError(t, f.Delete(t.Context(), "s"))
	callers.Wait()
}

type lockedLog struct {
	sync.Mutex
	text strings.Builder
}

func (l *lockedLog) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(p)
}

func TestADeadSandboxIsLoggedAndFreesItsSlot(t *testing.T) {
	died, log := make(chan struct{}), &lockedLog{}
	f := newFixture(t, withFaults(faultyBackend{died: died}), func(r *Runtime) { r.Log = slog.New(slog.NewTextHandler(log, nil)) })
	f.create("s", f.spec())
	expect.NoError(t, f.startProcess("s", "p", "cat"))
	close(died)
	expect.Eventually(t, "the slot is free", func() bool { return f.Capacity().Used == 0 })
	log.Lock()
	expect.Mentions(t, log.text.String(), `level=WARN msg="session ending" session=s`, "the sandbox died")
	log.Unlock()
	info, err := f.Process("s", "p") // LangBot takes "not found" for a slow start
	expect.NoError(t, err)
	expect.Equal(t, "the process runs", info.Running, false)
}

type unkillable struct{ box.Process }

func (p unkillable) Stop(time.Duration) error {
	return errors.Join(p.Process.Stop(0), errors.New("a child is stuck"))
}

func TestAKillThatFailsIsReported(t *testing.T) {
	f := newFixture(t, withFaults(faultyBackend{start: func(ctx context.Context, sandbox box.Sandbox, cmd *box.Command) (box.Process, error) {
		process, err := sandbox.Start(ctx, cmd)
		return unkillable{process}, err
	}}))
	sandbox := f.create("s", f.spec())
	for _, id := range []string{"stopped", "killed", "bystander"} {
		expect.NoError(t, f.startProcess("s", id, "exec sleep 300"))
	}
	expect.Mentions(t, f.StopProcess(t.Context(), "s", "stopped"), "could not be killed", "a child is stuck")
	expect.Mentions(t, f.principal.Kill(t.Context(), sandbox, "killed"), "could not be killed")
	_, err := f.exec("s", f.spec(), "sleep 300", 1)
	expect.Mentions(t, err, "could not be killed")
	expect.Equal(t, "the sessions after the timeout", f.ids(), nil)
}

func TestASandboxThatStaysIsReported(t *testing.T) {
	f := newFixture(t, withFaults(faultyBackend{close: errors.New("its cgroup is busy")}))
	for _, remove := range []func(sandbox string) error{
		func(string) error { return f.Delete(t.Context(), "s") },
		func(string) error { return f.principal.DeleteAll(t.Context()) },
		func(sandbox string) error { return f.principal.Kill(t.Context(), sandbox, "") },
	} {
		sandbox := f.create("s", f.spec())
		expect.Mentions(t, remove(sandbox), "its cgroup is busy")
		f.sh("rm -r " + f.principal.runtime.State.Dir + "/" + sandbox) // it was kept for the sweep
	}
}

func TestAnInvalidRequestFailsNoOtherForTheSameSession(t *testing.T) {
	f := newFixture(t)
	badWorkspace := f.spec()
	badWorkspace.Workspace.HostPath = "/etc"
	invalid := []*box.Spec{f.spec(box.Mount{HostPath: "/etc", MountPath: "/e", Mode: box.ReadOnly}), badWorkspace}
	for i := 0; i < 200 && !t.Failed(); i++ {
		var racers sync.WaitGroup
		racers.Go(func() {
			if _, err := f.Create(t.Context(), request("s", invalid[i%2])); err == nil {
				t.Error("the invalid request succeeded")
			}
		})
		racers.Go(func() {
			if _, err := f.Create(t.Context(), request("s", f.spec())); err != nil {
				t.Errorf("the valid request got: %v", err)
			}
		})
		racers.Wait()
		expect.NoError(t, f.Delete(t.Context(), "s"))
	}
}

func TestADeepOrClosedTreeCountsForTheQuotaAndLosesNothing(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.configure(`{"file_transfer_mode": "network"}`))
	spec := new(box.DefaultSpec())
	spec.WorkspaceQuotaMB = 1
	deep := strings.Repeat("d/", 300)
	for _, script := range []string{"mkdir -p " + deep + "; echo kept > " + deep + "f; chmod 0 d/d d .", "grep kept " + deep + "f"} {
		result, err := f.exec("s", spec, script, 300)
		expect.NoError(t, err)
		expect.Equal(t, "the exit code", result.Code, 0)
	}
	_, err := f.exec("s", spec, "head -c 2000000 /dev/zero > "+deep+"big; chmod 0 d", 300)
	f.expectClass("a breach at the bottom", err, box.ErrInvalid)
	expect.Mentions(t, err, "exceeds its quota of 1 MB")
}

func TestALocalMCPServerGetsItsFiles(t *testing.T) {
	f := newFixture(t)
	const dir = "/workspace/.mcp/id-1/workspace"
	spec := f.spec()
	spec.Persistent, spec.Workspace.HostPath = true, f.dir+"/data/box/default/tenants/"+firstScope.Namespace()
	stage := func(script string) {
		f.sh("mkdir -p data/box/default/.mcp/id-1/workspace; cd data/box/default/.mcp/id-1/workspace; rm -rf *; " + script)
	}
	run := func(id, script string) string {
		r := request(id, spec)
		r.Script, r.Dir, r.Timeout = script, dir, time.Minute
		result, err := f.Exec(t.Context(), r)
		expect.NoError(t, err)
		return strings.Join(strings.Fields(result.Stdout), " ")
	}
	stage("mkdir lib; echo 'exec cat' > lib/server; chmod +x lib/server; ln -s lib/server main")
	expect.Equal(t, "what a chat finds", run("person_1", "ls -A"), "")
	expect.Equal(t, "what the bootstrap finds", run("mcp-shared", "test -x main && ls; mkdir .venv build"), "lib main")
	expect.Equal(t, "what the next command finds", run("mcp-shared", "LC_ALL=C ls -A"), ".venv build lib main")
	stage("touch new")
	expect.Equal(t, "after a new copy", run("mcp-shared", "LC_ALL=C ls -A"), ".venv build new")
	_, err := f.StartProcess(t.Context(), "mcp-shared", &session.ProcessSpec{ID: "id-1", Command: "cat", Dir: dir})
	expect.NoError(t, err)
	expect.Equal(t, "beside the server", run("mcp-shared", "LC_ALL=C ls -A"), ".venv build new")
	expect.NoError(t, f.StopProcess(t.Context(), "mcp-shared", "id-1"))
	expect.Equal(t, "the workspace's files", f.sh("find "+spec.Workspace.HostPath+" -type f"), "")

	f.sh("mkdir outside; to=$PWD/outside; cd " + spec.Workspace.HostPath + "; mkdir -p .mcp; ln -s $to .mcp/id-1")
	expect.Equal(t, "with a link in the way", run("mcp-shared", "ls"), "build new")
	err = f.StopProcess(t.Context(), "mcp-shared", "id-1")
	f.expectClass("stopping a server that never started", err, box.ErrNoProcess)
	outside, _ := os.ReadDir(f.dir + "/outside")
	expect.Equal(t, "the files behind the link", len(outside), 0)
}
