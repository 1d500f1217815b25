//go:build linux

package e2e

import (
	"bytes"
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
	. "langbox/tests/harness"
)

// onSmallDisk starts a daemon whose workspaces, skills and state share a disk of 1,000 MB with a reserve of 700.
func onSmallDisk(t *testing.T, s Setting, mkfsOptions string) *Daemon {
	outer := Scratch(t)
	s.Dir, s.Operator = outer+"/d", "ceiling: {free_disk_mb: 700}\n"+s.Operator
	Shell(t, `mkdir "$2" && mke2fs -q -t ext4 -b 4096 -m 0 $3 "$1" 1000M && mount -o loop "$1" "$2" && mkdir "$2/box"`,
		outer+"/disk", s.Dir, mkfsOptions)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(s.Dir, unix.MNT_DETACH)) })
	return StartDaemon(t, s)
}

func TestWorkspacesAndSkillsLeaveTheReserve(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d, bystander := onSmallDisk(t, s, ""), Fields{"session_id": "bystander"}
		skill := d.Dir + "/box/skills/one"
		WriteFile(t, skill+"/SKILL.md", "")
		mounts := Fields{"extra_mounts": []Fields{{"host_path": skill, "mount_path": "/workspace/.skills/one"}}}
		d.Prints("echo kept >~/f", "", bystander)
		d.Create(mounts)
		d.StartProcess("server", "cat")

		for _, file := range []string{"/workspace/big", "/workspace/.skills/one/big", "$HOME/big"} {
			ExpectStoppedByTheDisk(t, d.Exec("cat /dev/zero >"+file, mounts))
			ExpectHalfOfTheReserve(t, 700, d.Dir)
			d.Prints("echo more >>~/f && sync ~/f && head -n 1 ~/f", "kept", bystander)
			d.Prints("rm "+file, "", mounts)
		}

		d.Prints("(sleep 0.2; cat /dev/zero >big) >/dev/null 2>&1 &", "", mounts)
		expect.Eventually(t, "the background writer is stopped", func() bool {
			return strings.Count(d.Logged(), "limit=machine_disk") >= 4
		})
		expect.Mentions(t, d.Notes("rm big", mounts), "Background processes were killed", "ceiling.free_disk_mb")
		expect.Equal(t, "the server", d.ProcessState("server").Status, "running")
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
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		d := onSmallDisk(t, s, "")
		d.Prints(script, "Operation not supported\n1048576")
		expect.NoError(t, disk.Reserve(700).Check(d.Dir, 0))
	})
}

func TestEmptyFilesLeaveInodes(t *testing.T) {
	d := onSmallDisk(t, Setting{Engine: "builtin"}, "-N 100000")
	ExpectStoppedByTheDisk(t, d.Exec(`python3 -c 'for i in range(100000): open(str(i), "w").close()'`))
	expect.Equal(t, "a tenth of the inodes are free", Shell(t, `echo $(($(stat -f -c %d "$1") > 10000))`, d.Dir), "1")
}

func TestOnAFullDiskCommandsCanOnlyDelete(t *testing.T) {
	d := onSmallDisk(t, Setting{Engine: "builtin"}, "")
	d.Prints("echo kept >/tmp/f", "")
	d.StartProcess("server", "cat")
	Shell(t, `fallocate -l 700M "$1/filler"`, d.Workspace)

	for _, file := range []string{"/tmp/new", "new"} {
		result := d.Exec("echo lost >" + file)
		expect.Equal(t, "the write has failed", result.ExitCode != 0, true)
		expect.Mentions(t, result.Stderr, "Commands cannot write", "ceiling.free_disk_mb")
	}
	expect.Mentions(t, d.Call("box_create_skill", Fields{"skill": Fields{"name": "a"}}, nil), "700 MB must stay free")
	d.Prints("rm filler; cat /tmp/f", "kept")
	expect.Equal(t, "the notes with room again", d.Notes("echo written >new"), "")
	expect.Equal(t, "the server", d.ProcessState("server").Status, "running")
}

func TestAContainersRootLeavesTheReserve(t *testing.T) {
	_, c, _ := pullFixture(t, "app")
	c.Stop()
	Shell(t, `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 2000M; mount -o loop "$1/disk" "$1/root"`, c.Dir)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(c.Dir+"/root", unix.MNT_DETACH)) })
	c.Start(t)
	layer, err := os.ReadFile(Kit("rootfs.tar"))
	expect.NoError(t, err)
	c.Load(t, Image{Layer: layer}.DockerArchive(t, box.DefaultImage))
	d := StartDaemon(t, Setting{Engine: "containerd", Socket: c.Socket, Operator: "ceiling: {free_disk_mb: 700}\nstorage: {scratch_mb: 0}"})
	ExpectStoppedByTheDisk(t, d.Exec("cat /dev/zero >/big", Fields{"read_only_rootfs": false}))
	ExpectHalfOfTheReserve(t, 700, c.Dir+"/root")
}

func TestScratchSpaceLeavesTheReserve(t *testing.T) {
	s := Setting{Engine: "builtin", Operator: "ceiling: {free_disk_mb: 300}\nstorage: {scratch_mb: 1024}"}
	s.MountState(t, `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 560M; mount -o loop "$1/disk" "$1/state"`)
	d := StartDaemon(t, s)
	ExpectScratchToLeaveTheReserve(t, d, 300, "image")

	Shell(t, `fallocate -l 250M "$1/state/filler"`, d.Dir)
	expect.Equal(t, "a new session's scratch space", d.Storage().Scratch, "memory")
	_, findings := s.Examine(t)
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
	c.Stop()
	Shell(t, `mount -t tmpfs -o size=200m none "$1/root"`, c.Dir)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(c.Dir+"/root", unix.MNT_DETACH)) })
	c.Start(t)
	c.Load(t, Image{Layer: TarOf(t)}.DockerArchive(t, "small:1")) // containerd removes no unfinished blob until it has a finished one
	store := c.Store()
	defer store.Close()

	store.Reserve = 190
	_, err := store.Import(t.Context(), slowReader{bytes.NewReader(Image{Layer: make([]byte, 60<<20)}.DockerArchive(t, "big:1"))}, "")
	expect.Mentions(t, err, c.Dir, "190 MB must stay free")
	expect.Eventually(t, "the space is free again", func() bool { return store.Reserve.Check(c.Dir+"/root", 0) == nil })

	store.Reserve = 200
	_, err = store.Pull(t.Context(), r.host()+"/app", func(containerd.Progress) {})
	expect.Mentions(t, err, "200 MB must stay free")
	expect.Equal(t, "the downloads", r.layerPulls.Load(), 0)
}
