//go:build linux

package tests

import (
	"bytes"
	"fmt"
	"io"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/expect"
	"langbox/oci/containerd"
)

// expectScratchToLeaveTheReserve needs a state directory with a little more than 10 MB above the reserve.
func expectScratchToLeaveTheReserve(t *testing.T, d *daemon, reserve disk.Reserve, method string) {
	idle, writer := fields{"session_id": "idle"}, fields{"session_id": "writer"}
	expect.Equal(t, "the scratch space", d.storage(writer).Scratch, method)
	d.prints("true", "", writer)
	d.prints(writes("/tmp/kept", 10), "", idle)

	_, err := d.try(`while dd if=/dev/zero of="$(mktemp)" bs=1M count=4 conv=fsync 2>/dev/null; do sleep 0.02; done`, writer)
	expect.Mentions(t, err, "BoxCapacityExceededError", "ended to free its /tmp", "ceiling.free_disk_mb")
	expect.Mentions(t, d.exec("true", writer).Stderr, "The sandbox was replaced", box.MachineDisk.Shortage())
	expect.Equal(t, "the evictions", d.metric(`langbox_evictions_total{limit="machine_disk"}`), 1)
	expect.Eventually(t, "the space is free again", func() bool { return reserve.Check(d.dir+"/state", 0) == nil })
	d.prints("wc -c </tmp/kept", fmt.Sprint(10<<20), idle)
}

func TestScratchSpaceLeavesTheReserve(t *testing.T) {
	s := setting{engine: "builtin", operator: "ceiling: {free_disk_mb: 300}\nstorage: {scratch_mb: 1024}"}
	s.mountState(t, `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 480M; mount -o loop "$1/disk" "$1/state"`)
	d := startDaemon(t, s)
	expectScratchToLeaveTheReserve(t, d, 300, "image")

	shell(t, `fallocate -l 200M "$1/state/filler"`, d.dir)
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
