//go:build linux

package cgroups

import (
	"os"
	"strconv"
	"testing"
	"time"

	"langbox/internal/expect"
)

func TestChooseVictims(t *testing.T) {
	const ceiling = 400 << 20
	newHolder := func(name string, mb int64, procs string, change func(*holder)) *holder {
		h := &holder{group: group{{Path: t.TempDir()}}, sandbox: name, holding: holding{total: mb << 20}}
		expect.NoError(t, os.WriteFile(h.group[0].Path+"/cgroup.procs", []byte(procs), 0o600))
		change(h)
		return h
	}
	running, growing := func(h *holder) { h.leaves = []*Leaf{{}} }, func(h *holder) { h.grew = time.Now() }
	code := strconv.Itoa(os.Getpid())
	holders := []*holder{
		newHolder("a tiny command", 1, code, running),
		newHolder("a command", 20, code, running),
		newHolder("a growing background process", 30, code, growing),
		newHolder("a growing server", 40, code, func(h *holder) { h.managed = true; growing(h) }),
		newHolder("an idle session that has just written files", 50, "", growing),
		newHolder("an idle background process", 90, code, func(*holder) {}),
		newHolder("an idle session with very large files", 110, "", func(*holder) {}),
		newHolder("an idle server", 200, code, func(h *holder) { h.managed = true; running(h) }),
	}
	order := []string{"an idle session with very large files", "a growing server", "a growing background process", "a command"}
	for needMB, count := range map[int64]int{0: 0, 1: 1, 110: 1, 111: 2, 1000: 4} {
		names := []string{}
		for _, h := range chooseVictims(holders, needMB<<20, ceiling) {
			names = append(names, h.sandbox)
		}
		expect.Equal(t, "the victims", names, order[:count])
	}
}

func TestTheDefaultCeiling(t *testing.T) {
	for machineMB, want := range map[int64]int64{256: 64, 1024: 512, 2048: 1280, 4096: 2816} {
		expect.Equal(t, "the ceiling of a machine", defaultMemory(machineMB<<20)>>20, want)
	}
	for limitMB, want := range map[int64]int64{64: 16, 128: 64, 1024: 768} {
		expect.Equal(t, "the ceiling in a cgroup", defaultMemoryWithin(limitMB<<20)>>20, want)
	}
}
