//go:build linux

package tests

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
)

const syncScripts = "Start as root"

// leaveUnsynced makes a file that only the sandbox has, and makes the next sync slow.
func leaveUnsynced(d *daemon, service *e2btest.Service) {
	d.create()
	service.Inject(e2btest.Fault{Request: syncScripts, Times: 1, Status: http.StatusBadRequest})
	expect.Mentions(d, d.exec("echo last >result").Stderr, "Could not copy files back")
	service.Inject(e2btest.Fault{Request: syncScripts, Times: 1, Delay: 2 * time.Second})
}

func TestASlowLastSyncFinishes(t *testing.T) {
	for name, end := range map[string]func(*daemon){
		"delete":   func(d *daemon) { d.must("box_delete_session", fields{"session_id": "s"}, nil) },
		"shutdown": func(d *daemon) { d.must("box_shutdown", fields{}, nil) },
		"SIGTERM":  func(d *daemon) { d.end(syscall.SIGTERM) },
	} {
		t.Run(name, func(t *testing.T) {
			s, service := onE2B(t)
			d := startDaemon(t, s)
			leaveUnsynced(d, service)
			end(d)
			expect.Equal(t, "the file, and the sandboxes left",
				[]any{exists(d.workspace + "/result"), len(service.Sandboxes())}, []any{true, 0})
		})
	}
}

func TestTheLastSyncOutlivesARuntimeThatLangBotKills(t *testing.T) {
	s, service := onE2B(t)
	s.env = append(s.env, `LANGBOT_BOX_CONFIG={"backend": "e2b"}`)
	d, transport := launchOnStdio(t, s)
	d.peer = &wire.Peer{Transport: transport, Log: slog.New(slog.DiscardHandler)}
	go func() { _ = d.peer.Serve(context.Background()) }()
	d.must("box_init", fields{"local": fields{"host_root": d.dir + "/box"}}, nil)
	leaveUnsynced(d, service)
	d.kill()
	expect.Eventually(t, "the sandbox and its run are gone", func() bool {
		runs, _ := os.ReadDir(d.dir + "/state/runs")
		return len(service.Sandboxes()) == 0 && len(runs) == 0
	})
	expect.Equal(t, "the file is on the host", exists(d.workspace+"/result"), true)
}

func TestASyncLeavesTheDiskReserveFree(t *testing.T) {
	s, _ := onE2B(t)
	s.operator = "ceiling: {free_disk_mb: 8}"
	s.prepare(t)
	expect.NoError(t, unix.Mount("tmpfs", s.dir+"/box", "tmpfs", 0, "size=16m,mode=755"))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(s.dir+"/box", unix.MNT_DETACH)) })
	d := startDaemon(t, s)
	onHost := func() string { return shell(t, `cd "$1"; stat -c %n:%s * | xargs`, d.workspace) }
	d.prints("head -c 5M /dev/zero >first; echo >second", "")

	got := d.exec("head -c 5M /dev/zero >second; echo >small")
	expect.Mentions(t, got.Stderr, `"/workspace/second" was not copied from the sandbox`, "ceiling.free_disk_mb")
	expect.Equal(t, "the host's files", onHost(), "first:5242880 second:1 small:1")

	writeFile(t, d.workspace+"/second", "host")
	got = d.exec("wc -c <second; mv first moved")
	expect.Equal(t, "the sandbox's version", got.Stdout, "5242880")
	expect.Mentions(t, got.Stderr, `"/workspace/second" was not copied to the sandbox`, "its removal waits")
	expect.Mentions(t, onHost(), "first:5242880")

	d.exec("rm moved")
	expect.Equal(t, "the versions once there is room", d.exec("cat second; cat second.* | wc -c").Stdout, "host5242880")
}
