//go:build linux

package e2e

import (
	"context"
	"log/slog"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
	"langbox/remote/e2btest"
	"langbox/rpc/wire"
	. "langbox/tests/harness"
)

const syncScripts = "Start as root"

// leaveUnsynced makes a file that only the sandbox has, and makes the next sync slow.
func leaveUnsynced(d *Daemon, service *e2btest.Service) {
	d.Create()
	service.Inject(e2btest.Fault{Request: syncScripts, Times: 1, Status: http.StatusBadRequest})
	expect.Mentions(d, d.Exec("echo last >result").Stderr, "Could not copy files back")
	service.Inject(e2btest.Fault{Request: syncScripts, Times: 1, Delay: 2 * time.Second})
}

func TestASlowLastSyncFinishes(t *testing.T) {
	for name, end := range map[string]func(*Daemon){
		"delete":   func(d *Daemon) { d.Must("box_delete_session", Fields{"session_id": "s"}, nil) },
		"shutdown": func(d *Daemon) { d.Must("box_shutdown", Fields{}, nil) },
		"SIGTERM":  func(d *Daemon) { d.End(syscall.SIGTERM) },
	} {
		t.Run(name, func(t *testing.T) {
			s, service := OnE2B(t)
			d := StartDaemon(t, s)
			leaveUnsynced(d, service)
			end(d)
			expect.Equal(t, "the file, and the sandboxes left",
				[]any{Exists(d.Workspace + "/result"), len(service.Sandboxes())}, []any{true, 0})
		})
	}
}

func TestTheLastSyncOutlivesARuntimeThatLangBotKills(t *testing.T) {
	s, service := OnE2B(t)
	s.Env = append(s.Env, `LANGBOT_BOX_CONFIG={"backend": "e2b"}`)
	d, transport := LaunchOnStdio(t, s)
	d.Peer = &wire.Peer{Transport: transport, Log: slog.New(slog.DiscardHandler)}
	go func() { _ = d.Peer.Serve(context.Background()) }()
	d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir + "/box"}}, nil)
	leaveUnsynced(d, service)
	d.Kill()
	expect.Eventually(t, "the sandbox and its run are gone", func() bool {
		runs, _ := os.ReadDir(d.Dir + "/state/runs")
		return len(service.Sandboxes()) == 0 && len(runs) == 0
	})
	expect.Equal(t, "the file is on the host", Exists(d.Workspace+"/result"), true)
}

func TestASyncLeavesTheDiskReserveFree(t *testing.T) {
	s, _ := OnE2B(t)
	s.Operator = "ceiling: {free_disk_mb: 8}"
	s.Prepare(t)
	expect.NoError(t, unix.Mount("tmpfs", s.Dir+"/box", "tmpfs", 0, "size=16m,mode=755"))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(s.Dir+"/box", unix.MNT_DETACH)) })
	d := StartDaemon(t, s)
	onHost := func() string { return Shell(t, `cd "$1"; stat -c %n:%s * | xargs`, d.Workspace) }
	d.Prints("head -c 5M /dev/zero >first; echo >second", "")

	got := d.Exec("head -c 5M /dev/zero >second; echo >small")
	expect.Mentions(t, got.Stderr, `"/workspace/second" was not copied from the sandbox`, "ceiling.free_disk_mb")
	expect.Equal(t, "the host's files", onHost(), "first:5242880 second:1 small:1")

	WriteFile(t, d.Workspace+"/second", "host")
	got = d.Exec("wc -c <second; mv first moved")
	expect.Equal(t, "the sandbox's version", got.Stdout, "5242880")
	expect.Mentions(t, got.Stderr, `"/workspace/second" was not copied to the sandbox`, "its removal waits")
	expect.Mentions(t, onHost(), "first:5242880")

	d.Exec("rm moved")
	expect.Equal(t, "the versions once there is room", d.Exec("cat second; cat second.* | wc -c").Stdout, "host5242880")
}
