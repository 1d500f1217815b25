package runtime

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/statedir"
)

func TestCreationOutlivesItsCallerAndIsShared(t *testing.T) {
	f := newFixture(t)
	f.backend.gate = make(chan struct{})
	ctx, giveUp := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	callers.Go(func() {
		_, err := f.Create(ctx, request("s", f.spec()))
		expect.Equal(t, "the first caller's error", err, context.Canceled)
	})
	expect.Eventually(t, "it is being made", func() bool { return f.principal.Counts().Creating == 1 })
	giveUp()
	callers.Wait()
	for range 8 {
		callers.Go(func() { f.create("s", f.spec()) })
	}
	close(f.backend.gate)
	callers.Wait()
	expect.Equal(t, "the sandboxes made", f.backend.creates.Load(), 1)
}

func TestAFailedCreationFreesItsPlace(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.configure(`{"limits": {"max_sessions": 1}}`))
	bad := f.spec(box.Mount{HostPath: "/etc", MountPath: "/e", Mode: box.ReadOnly})
	_, err := f.Create(t.Context(), request("s", bad))
	f.expectClass("a forbidden mount", err, box.ErrInvalid)
	f.create("s", f.spec())
	_, err = f.Create(t.Context(), request("t", f.spec()))
	f.expectClass("a second session", err, box.ErrCapacity)
}

func TestABadRequestCostsALiveSessionNothing(t *testing.T) {
	f := newFixture(t)
	before, other := f.create("s", f.spec()), f.spec()
	other.Limits.MemoryMB = 64
	_, err := f.Create(t.Context(), request("s", other))
	f.expectClass("another size", err, box.ErrSessionConflict)
	expect.Mentions(t, err, "Box session s already exists with memory_mb=512")
	_, err = f.Create(t.Context(), request("s", f.spec(box.Mount{HostPath: "/etc", MountPath: "/e", Mode: box.ReadOnly})))
	f.expectClass("a forbidden mount", err, box.ErrInvalid)
	expect.Equal(t, "the sandbox", f.create("s", f.spec()), before)
}

func TestOnlyIdleSessionsAreReaped(t *testing.T) {
	f := newFixture(t, func(r *Runtime) { r.IdleTTL = 50 * time.Millisecond })
	persistent := f.spec()
	persistent.Persistent = true
	f.create("persistent", persistent)
	finish := f.occupy("busy", f.spec())
	hold := f.occupy("serving", f.spec())
	expect.NoError(t, f.startProcess("serving", "p", "cat"))
	expect.NoError(t, hold())
	f.create("idle", f.spec())
	expect.Eventually(t, "the idle one has gone", func() bool { return len(f.ids()) == 3 })
	expect.Equal(t, "the sessions", f.ids(), []string{"persistent", "busy", "serving"})
	expect.NoError(t, errors.Join(finish(), f.StopProcess(t.Context(), "serving", "p")))
	expect.Eventually(t, "the others have gone too", func() bool { return len(f.ids()) == 1 })
}

func TestMountsAreComparedAsASetOfFolders(t *testing.T) {
	f := newFixture(t)
	skill := func(name string) box.Mount {
		expect.NoError(t, os.MkdirAll(f.dir+"/"+name, 0o755))
		return box.Mount{HostPath: f.dir + "/" + name, MountPath: "/workspace/.skills/" + name, Mode: box.ReadWrite}
	}
	a, b := skill("a"), skill("b")
	sandbox := f.create("s", f.spec(a, b))
	isNew := func(what string, want bool, mounts ...box.Mount) {
		t.Helper()
		before := sandbox
		sandbox = f.create("s", f.spec(mounts...))
		expect.Equal(t, "a new sandbox after "+what, sandbox != before, want)
	}
	isNew("another order", false, b, a, box.Mount{HostPath: "/x", MountPath: "/x", Mode: box.Unmounted})
	expect.NoError(t, os.Rename(a.HostPath, a.HostPath+".old"))
	isNew("a source has gone", true, a, b)
	expect.Equal(t, "the binds without it", len(f.backend.lastSession.Load().Binds), 2)
	isNew("nothing", false, a, b)
	isNew("it is back", true, skill("a"), b)
	expect.NoError(t, statedir.Remove(f.dir+"/workspace/.skills"))
	isNew("the mount points have gone", true, a, b)

	finish := f.occupy("s", f.spec(a, b))
	var replacing sync.WaitGroup
	replacing.Go(func() { isNew("one less", true, a) })
	expect.NoError(t, finish()) // it was not cut short
	replacing.Wait()
}

func TestAMountThatCannotBeAddedLeavesTheSessionUsable(t *testing.T) {
	f := newFixture(t)
	skill := box.Mount{HostPath: f.dir + "/skill", MountPath: "/workspace/.skills/skill", Mode: box.ReadOnly}
	expect.NoError(t, os.Mkdir(skill.HostPath, 0o755))
	sandbox := f.create("s", f.spec())

	expect.Equal(t, "added", f.lookup("s").AddMounts(t.Context(), f.spec(skill)), false)
	expect.Equal(t, "the sandbox for the old mounts", f.create("s", f.spec()), sandbox)
}

func TestATimeoutDeletesOnlyASessionThatNothingElseUses(t *testing.T) {
	f := newFixture(t)
	finish := f.occupy("shared", f.spec())
	var timeouts sync.WaitGroup
	for _, id := range []string{"shared", "alone"} {
		timeouts.Go(func() {
			result, err := f.exec(id, f.spec(), "sleep 300", 1)
			expect.NoError(t, err)
			expect.Equal(t, "the result", []any{result.TimedOut, result.Stderr}, []any{true, "Command timed out after 1 seconds."})
		})
	}
	timeouts.Wait()
	expect.Equal(t, "the sessions", f.ids(), []string{"shared"})
	expect.NoError(t, finish())
}

func TestOutputIsDecodedTrimmedAndClipped(t *testing.T) {
	f := newFixture(t)
	result, err := f.exec("s", f.spec(), `printf ' a\377\376b\344\270 \n'; { echo start; head -c 1048577 /dev/zero | tr '\0' x; printf end; } >&2`, 300)
	expect.NoError(t, err)
	expect.Equal(t, "stdout", result.Stdout, "a\uFFFD\uFFFDb\uFFFD")
	stderr, note, _ := strings.Cut(result.Stderr, "\n[langbox] ")
	expect.Equal(t, "stderr", stderr, "start\n"+strings.Repeat("x", 1<<19-6)+"\n...\n"+strings.Repeat("x", 1<<19-3)+
		"end\n... [raw output clipped at 1048576 bytes, 10 bytes discarded]")
	expect.Mentions(t, note, "stdout are not UTF-8")
}

func TestTheGenerationFence(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.configure(`{"limits": {"max_admission_records": 1}}`))
	finish := f.occupy("s", f.spec())
	_, err := f.principal.Enter(t.Context(), Scope{"i", "w", 3})
	expect.NoError(t, err)
	expect.Equal(t, "what the older generation still holds", f.principal.Counts(), Counts{})
	expect.Mentions(t, finish(), "Stale Box placement generation")
	_, err = f.Create(t.Context(), request("s", f.spec()))
	f.expectClass("the older workspace", err, box.ErrForbidden)
	_, err = f.principal.Enter(t.Context(), Scope{"i", "w", 2})
	f.expectClass("a lower generation", err, box.ErrForbidden)
	_, err = f.principal.Enter(t.Context(), Scope{"i", "another", 1})
	f.expectClass("one workspace too many", err, box.ErrCapacity)
}

func TestNamesAreThoseThatLangBotComputes(t *testing.T) {
	// printf 'i\0w' | sha256sum
	expect.Equal(t, "the prefix", firstScope.physicalPrefix(), "ws-b956c8cef7c66e28585d87a3-g1-")
	expect.Equal(t, "the safe id", safeID("-a b/张三.c_-"), "a-b-.c_")
}

func TestPrincipalsAreApart(t *testing.T) {
	f := newFixture(t)
	f.create("s", f.spec())
	other := f.principal.runtime.NewPrincipal(f.principal.identity, nil)
	defer other.Close()
	workspace, err := other.Enter(t.Context(), firstScope)
	expect.NoError(t, err)
	expect.Equal(t, "the other's sessions", len(workspace.Sessions()), 0)
	expect.NoError(t, other.DeleteAll(t.Context()))
	expect.Equal(t, "ours", f.ids(), []string{"s"})
}

// The fixture checks in the end that nothing is left or miscounted.
func TestRandomUseLeavesNothing(t *testing.T) {
	f := newFixture(t, func(r *Runtime) { r.IdleTTL = 5 * time.Millisecond })
	expect.NoError(t, f.configure(`{"limits": {"max_sessions": 2, "max_managed_processes": 2, "max_completed_processes": 1}}`))
	var users sync.WaitGroup
	for seed := range uint64(6) {
		users.Go(func() {
			r := rand.New(rand.NewPCG(seed, 0))
			for range 60 {
				id, process := fmt.Sprint(r.IntN(3)), fmt.Sprint(r.IntN(2))
				var err error
				switch r.IntN(7) {
				case 0:
					err = f.Delete(t.Context(), id)
				case 1:
					err = f.startProcess(id, process, []string{"cat", "true"}[r.IntN(2)])
				case 2:
					err = f.StopProcess(t.Context(), id, process)
				case 3:
					mount := box.Mount{HostPath: f.dir, MountPath: "/m" + process, Mode: box.ReadOnly}
					_, err = f.Create(t.Context(), request(id, f.spec(mount)))
				case 4:
					_, err = f.Session(id)
				default:
					_, err = f.exec(id, f.spec(), "true", 300)
				}
				if class := box.ClassOf(err); err != nil && class != box.ErrNoSession && class != box.ErrNoProcess && class != box.ErrCapacity {
					t.Error(err)
				}
			}
		})
	}
	users.Wait()
}
