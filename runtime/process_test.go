package runtime

import (
	"os"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestProcessCapacityCountsOnlyRunningOnes(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.configure(`{"limits": {"max_managed_processes": 1}}`))
	f.create("s", f.spec())
	expect.NoError(t, f.startProcess("s", "a", "cat"))
	f.expectClass("a second", f.startProcess("s", "b", "cat"), box.ErrCapacity)
	expect.NoError(t, f.startProcess("s", "a", "exit 3")) // a replacement takes the same place
	expect.Eventually(t, "it has exited", func() bool { return f.principal.Counts().Completed == 1 })
	expect.NoError(t, f.startProcess("s", "b", "cat"))
	info, err := f.Process("s", "a")
	expect.NoError(t, err)
	expect.Equal(t, "its status", info.ExitCode, 3)
	expect.NoError(t, f.StopProcess(t.Context(), "s", "a"))
	f.expectClass("a second stop", f.StopProcess(t.Context(), "s", "a"), box.ErrNoProcess)
}

func TestRecordsAreKeptWithinBothLimits(t *testing.T) {
	f := newFixture(t)
	isKept := func(id string) bool {
		_, err := f.Process("s", id)
		return err == nil
	}
	expect.NoError(t, f.configure(`{"limits": {"max_completed_processes": 1}}`))
	f.create("s", f.spec())
	expect.NoError(t, f.startProcess("s", "old", "true"))
	expect.Eventually(t, "it has exited", func() bool { return f.principal.Counts().Completed == 1 })
	expect.NoError(t, f.startProcess("s", "new", "true"))
	expect.Eventually(t, "the older record has gone", func() bool { return !isKept("old") })
	expect.Equal(t, "the newer is kept", isKept("new"), true)

	expect.NoError(t, f.configure(`{"limits": {"completed_process_retention_sec": 0}}`))
	expect.NoError(t, f.startProcess("s", "brief", "true"))
	expect.Eventually(t, "the record has expired", func() bool { return !isKept("brief") })
}

func TestAServerBehindAWrapperGetsItsGrace(t *testing.T) {
	f := newFixture(t)
	exists := func(name string) bool {
		_, err := os.Stat(f.dir + "/workspace/" + name)
		return err == nil
	}
	f.create("s", f.spec())
	expect.NoError(t, f.startProcess("s", "p", `sh -c 'trap "sleep 0.2; touch tidied; exit" TERM; touch ready; while :; do sleep 0.02; done'; :`))
	expect.Eventually(t, "it is ready", func() bool { return exists("ready") })
	expect.NoError(t, f.StopProcess(t.Context(), "s", "p"))
	expect.Equal(t, "its trap has run", exists("tidied"), true)
}

func TestARelayURLThatFitsSeveralSessions(t *testing.T) {
	f := newFixture(t)
	find := func(scope Scope, process string) error {
		_, err := f.principal.FindProcess(scope, firstScope.physicalPrefix()+"group_", process)
		return err
	}
	f.expectClass("with no session", find(firstScope, "a"), box.ErrNoSession)
	for session, own := range map[string]string{"group_张三": "a", "group_李四": "b"} {
		f.create(session, f.spec())
		expect.NoError(t, f.startProcess(session, own, "cat"))
		expect.NoError(t, f.startProcess(session, "both", "cat"))
	}
	expect.NoError(t, find(firstScope, "a"))
	expect.NoError(t, find(firstScope, "b"))
	f.expectClass("an id that both have", find(firstScope, "both"), box.ErrProcessConflict)
	f.expectClass("an id that neither has", find(firstScope, "c"), box.ErrNoProcess)
	f.expectClass("another generation", find(Scope{"i", "w", 2}, "a"), box.ErrForbidden)
}
