//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	goruntime "runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/box/boxtest"
	"langbox/cgroups"
	"langbox/hostexec"
	"langbox/internal/expect"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/statedir"
	"langbox/internal/thread"
	"langbox/jail"
	"langbox/oci/containerd"
	"langbox/oci/local"
	"langbox/runtime"
	"langbox/runtime/config"
	"langbox/runtime/session"
	"langbox/systemd"
	. "langbox/tests/harness"
)

func newMachine(tb testing.TB) *local.Machine {
	state, err := statedir.Open(Scratch(tb))
	expect.NoError(tb, err)
	machine := &local.Machine{
		Agent: Kit("langbox-agent"), Owner: box.CurrentUser(), State: state, Cgroups: &cgroups.Manager{},
		Egress: &netpolicy.Policy{MaxConnections: 8}, Log: slog.New(slog.DiscardHandler),
	}
	if systemd.Running() {
		scopes := &systemd.Manager{}
		machine.Cgroups.Scopes = scopes
		tb.Cleanup(scopes.Close)
	}
	tb.Cleanup(machine.Cgroups.Close)
	tb.Cleanup(func() { expect.NoError(tb, state.Close(cgroups.Reclaim)) })
	return machine
}

// newBackend returns a backend in this process, where the race detector sees it.
func newBackend(tb testing.TB, engine string) (box.Backend, *statedir.Run) {
	machine := newMachine(tb)
	var backend box.Backend
	switch engine {
	case "host":
		backend = hostexec.NewBackend(machine)
	case "containerd":
		backend = containerd.NewBackend(machine, SharedContainerd(tb).Store(), "")
	case jail.Nsjail:
		NeedNsjail(tb)
		fallthrough
	default:
		backend = jail.NewBackend(machine, engine, nil)
	}
	tb.Cleanup(func() { expect.NoError(tb, backend.Close(context.Background())) })
	return backend, machine.State
}

// startSandbox gives shape its id and directory, prepares it, and attaches it to session.
func startSandbox(
	t *testing.T, backend box.Backend, state *statedir.Run, shape *box.Shape, session *box.Session,
) box.Sandbox {
	var err error
	shape.ID, shape.Dir, err = state.NewSandbox()
	expect.NoError(t, err)
	sandbox, err := backend.Prepare(t.Context(), shape)
	expect.NoError(t, err)
	expect.NoError(t, sandbox.Attach(t.Context(), session))
	return sandbox
}

// newSandbox starts a sandbox with no mounts, which ends with the test.
func newSandbox(t *testing.T, engine string, shape *box.Shape) box.Sandbox {
	backend, state := newBackend(t, engine)
	sandbox := startSandbox(t, backend, state, shape, &box.Session{})
	t.Cleanup(func() { expect.NoError(t, sandbox.Destroy(context.Background())) })
	return sandbox
}

func conform(t *testing.T, engine string, owner box.User) {
	backend, _ := newBackend(t, engine)
	abilities, err := backend.Probe(t.Context())
	expect.NoError(t, err)
	// Or the suite would pass by leaving cases out.
	expect.Equal(t, "Isolated", backend.Traits().Isolated, engine != "host")
	if !abilities.Enforced.All() {
		t.Fatalf("not all limits are enforced: %s", abilities.Cgroups)
	}
	noPeak := Exists("/sys/fs/cgroup/cgroup.controllers") && KernelBefore(t, "5.19")
	subject := boxtest.Subject{Backend: backend, Owner: owner, Image: box.DefaultImage, Dir: Scratch(t), NoPeakMemory: noPeak}
	boxtest.Run(t, subject)
	// A claim does not depend on the owner, so one engine is enough for another owner.
	if subject.Spares = true; owner.UID == os.Geteuid() || engine == "builtin" {
		t.Run("spare", func(t *testing.T) { boxtest.Run(t, subject) })
	}
}

func TestConformance(t *testing.T) {
	for _, s := range Engines {
		t.Run(s.Engine, func(t *testing.T) { conform(t, s.Engine, box.CurrentUser()) })
	}
}

func TestConformanceForAnotherOwner(t *testing.T) {
	for _, s := range Engines {
		t.Run(s.Engine, func(t *testing.T) { conform(t, s.Engine, Stranger) })
	}
}

// delegated returns a wrapper that runs a command as the stranger, in cgroups below ours that are the stranger's.
func delegated(t *testing.T) []string {
	name := "delegated-" + filepath.Base(Scratch(t))
	dirs := strings.Fields(Shell(t, `
		if [ -e /sys/fs/cgroup/cgroup.controllers ]; then exit; fi
		for c in memory pids cpu cpuacct; do
			own=$(sed -nE "s/^[0-9]+:(.*,)?$c(,[^:]*)?://p" /proc/self/cgroup)
			mkdir -p "/sys/fs/cgroup/$c$own/$1" && chown -R "$2" "/sys/fs/cgroup/$c$own/$1" && echo "/sys/fs/cgroup/$c$own/$1"
		done`, name, fmt.Sprint(Stranger.UID)))
	if len(dirs) == 0 {
		t.Skip("this delegates cgroup v1; the VM suite covers v2")
	}
	t.Cleanup(func() { Shell(t, `for dir; do [ ! -e "$dir" ] || rmdir "$dir"; done`, dirs...) })
	return []string{"sh", "-ec", fmt.Sprintf(`for dir in %s; do echo $$ > $dir/cgroup.procs; done; exec setpriv --reuid %d --regid %d --clear-groups "$@"`,
		strings.Join(dirs, " "), Stranger.UID, Stranger.GID), "sh"}
}

func TestConformanceAsOrdinaryUser(t *testing.T) {
	for _, engine := range []string{"builtin", "nsjail", "host"} {
		t.Run(engine, func(t *testing.T) {
			if engine == "nsjail" {
				NeedNsjail(t)
			}
			argv := append(delegated(t), SuiteProgram(), "-test.v", "-test.run", "^TestConformance$/^"+engine+"$")
			cmd := exec.Command(argv[0], argv[1:]...)
			cmd.Dir = "/"
			output, err := cmd.CombinedOutput()
			if err != nil || !strings.Contains(string(output), "--- PASS: TestConformance/"+engine+"/streams") {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
}

// The kernel gives up on writing a v1 memory limit if any signal is pending, and Go sends itself many.
func TestLimitsAreSetWhileSignalsArrive(t *testing.T) {
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits}
	sandbox := newSandbox(t, "host", shape)
	expect.NoError(t, thread.Disposable(func() error {
		var over atomic.Bool
		defer over.Store(true)
		go func(tid int) {
			for !over.Load() {
				_ = unix.Tgkill(os.Getpid(), tid, unix.SIGURG)
				goruntime.Gosched()
			}
		}(unix.Gettid())
		for range 50 {
			process, err := sandbox.Start(t.Context(), &box.Command{Script: ":", Dir: "/", Budget: &shape.Limits})
			if err != nil {
				return err
			}
			<-process.Done()
			process.Release()
		}
		return nil
	}))
}

// footprint is all that a session could leave behind.
type footprint struct{ processes, mounts, cgroups, descriptors, goroutines, dirs int }

func measure(t *testing.T, state *statedir.Run) (f footprint) {
	count := func(pattern string) int {
		matches, _ := filepath.Glob(pattern)
		return len(matches)
	}
	lists, _ := filepath.Glob("/proc/self/task/*/children") // zombies too
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		f.processes += len(strings.Fields(string(children)))
	}
	table, err := os.ReadFile("/proc/self/mountinfo")
	expect.NoError(t, err)
	f.mounts, f.descriptors, f.dirs = strings.Count(string(table), "\n"), count("/proc/self/fd/*"), count(state.Dir+"/*")
	f.goroutines = goruntime.NumGoroutine()
	return f
}

func TestThousandSessionsLeaveNothing(t *testing.T) {
	backend, state := newBackend(t, "builtin")
	r := &runtime.Runtime{Backends: []box.Backend{backend}, State: state, Operator: config.DefaultOperator(), IdleTTL: expect.Timeout, Log: slog.New(slog.DiscardHandler)}
	principal := r.NewPrincipal(runtime.Identity{User: box.CurrentUser(), Workdir: Scratch(t)}, nil)
	defer principal.Close()
	workspace, err := principal.Enter(t.Context(), Scope)
	expect.NoError(t, err)

	const marker = "31415926"
	var sandboxes sync.Map
	cycle := func(i int) error {
		id, spec := fmt.Sprint("s", i), box.DefaultSpec()
		if i%20 == 0 {
			spec.Network = box.NetworkOn
		}
		request := &box.Request{Session: id, Spec: spec, Stdout: io.Discard, Stderr: io.Discard}
		info, err := workspace.Create(t.Context(), request)
		if err != nil {
			return err
		}
		sandboxes.Store(info.SandboxID, nil)
		request.Script, request.Dir = "sleep "+marker+" &", "/tmp"
		if _, err := workspace.Run(t.Context(), request); err != nil {
			return err
		}
		if i%10 == 0 {
			process := &session.ProcessSpec{ID: "p", Command: "cat", Dir: "/tmp"}
			if _, err := workspace.StartProcess(t.Context(), id, process); err != nil {
				return err
			}
		}
		return workspace.Delete(t.Context(), id)
	}
	expect.NoError(t, cycle(0)) // the poller and the probe are made once
	goruntime.GC()
	before := measure(t, state)
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // or a finalizer would close a leaked descriptor

	const sessions, workers = 1000, 4
	var work sync.WaitGroup
	for worker := range workers {
		work.Go(func() {
			for i := worker; i < sessions && !t.Failed(); i += workers {
				if err := cycle(i); err != nil {
					t.Error(err)
				}
			}
		})
	}
	work.Wait()
	expect.NoError(t, principal.DeleteAll(t.Context())) // only spares are left

	expect.Eventually(t, "the goroutines have ended", func() bool { return goruntime.NumGoroutine() <= before.goroutines })
	after := measure(t, state)
	after.goroutines = before.goroutines
	for _, dir := range CgroupsOf(t, "") {
		if _, ours := sandboxes.Load(strings.TrimSuffix(strings.TrimPrefix(filepath.Base(dir), "langbox-"), ".scope")); ours {
			after.cgroups++
		}
	}
	after.processes += len(ProcessesWith("sleep\x00" + marker))
	expect.Equal(t, "the footprint", after, before)
}
