//go:build linux

package tests

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/expect"
	"langbox/oci/containerd"
)

// expectScratchToLeaveTheReserve needs a state directory with 150 to 1,000 MB above the reserve.
func expectScratchToLeaveTheReserve(t *testing.T, d *daemon, reserve disk.Reserve, method string) {
	idle, hoarder := fields{"session_id": "idle"}, fields{"session_id": "hoarder"}
	expect.Equal(t, "the scratch space", d.storage(hoarder).Scratch, method)
	d.prints(writes("/tmp/kept", 10), "", idle)

	// The writer is stopped, and loses nothing.
	expectStoppedByTheDisk(t, d.exec("echo kept >/tmp/first; cat /dev/zero >/tmp/big", hoarder))
	expectHalfOfTheReserve(t, reserve, d.dir+"/state")
	d.prints("sync /tmp/big && cat /tmp/first", "kept", hoarder)

	// Its files are the largest use, so they go when another session needs the space.
	d.prints("for i in $(seq 60); do head -c 1M /dev/zero >>/tmp/kept; sleep 0.02; done", "", idle)
	expect.Mentions(t, d.exec("true", hoarder).Stderr, "The sandbox was replaced", box.MachineDisk.Shortage())
	expect.Equal(t, "the evictions", d.metric(`langbox_evictions_total{limit="machine_disk"}`), 1)
	expect.Eventually(t, "the space is free again", func() bool { return reserve.Check(d.dir+"/state", 0) == nil })
	d.prints("sync /tmp/kept && wc -c </tmp/kept", fmt.Sprint(70<<20), idle)
}

func expectStoppedByTheDisk(t *testing.T, result execResult) {
	t.Helper()
	expect.Equal(t, "the limit", result.LimitHit, string(box.MachineDisk))
	expect.Mentions(t, result.Stderr, "[langbox] Out of space", "ceiling.free_disk_mb")
}

func expectHalfOfTheReserve(t *testing.T, reserve disk.Reserve, dir string) {
	t.Helper()
	space, err := reserve.MeasureWithInodes(dir)
	expect.NoError(t, err)
	if t.Logf("%d of %d MB are free", space.Free>>20, space.Reserved>>20); space.IsCritical() {
		t.Error("too little is free")
	}
}

// onSmallDisk starts a daemon whose workspaces, skills and state share a disk of 1,000 MB with a reserve of 700.
func onSmallDisk(t *testing.T, s setting, mkfsOptions string) *daemon {
	outer := scratch(t)
	s.dir, s.operator = outer+"/d", "ceiling: {free_disk_mb: 700}\n"+s.operator
	shell(t, `mkdir "$2" && mke2fs -q -t ext4 -b 4096 -m 0 $3 "$1" 1000M && mount -o loop "$1" "$2" && mkdir "$2/box"`,
		outer+"/disk", s.dir, mkfsOptions)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(s.dir, unix.MNT_DETACH)) })
	return startDaemon(t, s)
}

func TestWorkspacesAndSkillsLeaveTheReserve(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		d, bystander := onSmallDisk(t, s, ""), fields{"session_id": "bystander"}
		skill := d.dir + "/box/skills/one"
		writeFile(t, skill+"/SKILL.md", "")
		mounts := fields{"extra_mounts": []fields{{"host_path": skill, "mount_path": "/workspace/.skills/one"}}}
		d.prints("echo kept >~/f", "", bystander)
		d.create(mounts)
		d.startProcess("server", "cat")

		for _, file := range []string{"/workspace/big", "/workspace/.skills/one/big"} {
			expectStoppedByTheDisk(t, d.exec("cat /dev/zero >"+file, mounts))
			expectHalfOfTheReserve(t, 700, d.dir)
			d.prints("echo more >>~/f && sync ~/f && head -n 1 ~/f", "kept", bystander)
			d.prints("rm "+file, "", mounts)
		}

		d.prints("(sleep 0.2; cat /dev/zero >big) >/dev/null 2>&1 &", "", mounts)
		expect.Eventually(t, "the background writer is stopped", func() bool {
			return strings.Count(d.log(), "limit=machine_disk") >= 3
		})
		expect.Mentions(t, d.notes("rm big", mounts), "Background processes were killed", "ceiling.free_disk_mb")
		expect.Equal(t, "the server", d.processState("server").Status, "running")
	})
}

func TestNoCallTakesADiskAtOnce(t *testing.T) {
	const script = `python3 - <<-'END'
		import fcntl, os, struct
		with open("big", "w") as file:
		    try: fcntl.ioctl(file, 0x4030582a, struct.pack("hhqq24x", 0, 0, 0, 900 << 20))
		    except OSError as error: print(error.strerror)
		    os.posix_fallocate(file.fileno(), 0, 1 << 20)
		END
		fallocate -l 900M big || fallocate -l 900M /tmp/big || fallocate -p -l 4096 big && stat -c %s big`
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		d := onSmallDisk(t, s, "")
		d.prints(script, "Operation not supported\n1048576")
		expect.NoError(t, disk.Reserve(700).Check(d.dir, 0))
	})
}

func TestEmptyFilesLeaveInodes(t *testing.T) {
	d := onSmallDisk(t, setting{engine: "builtin"}, "-N 100000")
	expectStoppedByTheDisk(t, d.exec(`python3 -c 'for i in range(100000): open(str(i), "w").close()'`))
	expect.Equal(t, "a tenth of the inodes are free", shell(t, `echo $(($(stat -f -c %d "$1") > 10000))`, d.dir), "1")
}

func TestOnAFullDiskCommandsCanOnlyDelete(t *testing.T) {
	d := onSmallDisk(t, setting{engine: "builtin"}, "")
	d.prints("echo kept >/tmp/f", "")
	d.startProcess("server", "cat")
	shell(t, `fallocate -l 700M "$1/filler"`, d.workspace)

	for _, file := range []string{"/tmp/new", "new"} {
		result := d.exec("echo lost >" + file)
		expect.Equal(t, "the write has failed", result.ExitCode != 0, true)
		expect.Mentions(t, result.Stderr, "Commands cannot write", "ceiling.free_disk_mb")
	}
	expect.Mentions(t, d.call("box_create_skill", fields{"skill": fields{"name": "a"}}, nil), "700 MB must stay free")
	d.prints("rm filler; cat /tmp/f", "kept")
	expect.Equal(t, "the notes with room again", d.notes("echo written >new"), "")
	expect.Equal(t, "the server", d.processState("server").Status, "running")
}

func TestAContainersRootLeavesTheReserve(t *testing.T) {
	_, c, _ := pullFixture(t, "app")
	c.stop()
	shell(t, `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 2000M; mount -o loop "$1/disk" "$1/root"`, c.dir)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(c.dir+"/root", unix.MNT_DETACH)) })
	c.start(t)
	layer, err := os.ReadFile(kit("rootfs.tar"))
	expect.NoError(t, err)
	c.load(t, image{layer: layer}.dockerArchive(t, box.DefaultImage))
	d := startDaemon(t, setting{engine: "containerd", socket: c.socket, operator: "ceiling: {free_disk_mb: 700}\nstorage: {scratch_mb: 0}"})
	expectStoppedByTheDisk(t, d.exec("cat /dev/zero >/big", fields{"read_only_rootfs": false}))
	expectHalfOfTheReserve(t, 700, c.dir+"/root")
}

func TestScratchSpaceLeavesTheReserve(t *testing.T) {
	s := setting{engine: "builtin", operator: "ceiling: {free_disk_mb: 300}\nstorage: {scratch_mb: 1024}"}
	s.mountState(t, `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 560M; mount -o loop "$1/disk" "$1/state"`)
	d := startDaemon(t, s)
	expectScratchToLeaveTheReserve(t, d, 300, "image")

	shell(t, `fallocate -l 250M "$1/state/filler"`, d.dir)
	expect.Equal(t, "a new session's scratch space", d.storage().Scratch, "memory")
	_, findings := s.examine(t)
	expect.Mentions(t, findings["disk"], "warning", "300 MB must stay free")
}

// A slowReader gives the guard time to measure.
type slowReader struct{ io.Reader }

func (r slowReader) Read(p []byte) (int, error) {
	time.Sleep(time.Duration(len(p)) * time.Second / (100 << 20))
	return r.Reader.Read(p)
}

func TestImagesLeaveTheReserve(t *testing.T) {
	r, c, _ := pullFixture(t, "app")
	c.stop()
	shell(t, `mount -t tmpfs -o size=200m none "$1/root"`, c.dir)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(c.dir+"/root", unix.MNT_DETACH)) })
	c.start(t)
	c.load(t, image{layer: tarOf(t)}.dockerArchive(t, "small:1")) // containerd removes no unfinished blob until it has a finished one
	store := c.store()
	defer store.Close()

	store.Reserve = 190
	_, err := store.Import(t.Context(), slowReader{bytes.NewReader(image{layer: make([]byte, 60<<20)}.dockerArchive(t, "big:1"))}, "")
	expect.Mentions(t, err, c.dir, "190 MB must stay free")
	expect.Eventually(t, "the space is free again", func() bool { return store.Reserve.Check(c.dir+"/root", 0) == nil })

	store.Reserve = 200
	_, err = store.Pull(t.Context(), r.host()+"/app", func(containerd.Progress) {})
	expect.Mentions(t, err, "200 MB must stay free")
	expect.Equal(t, "the downloads", r.layerPulls.Load(), 0)
}
