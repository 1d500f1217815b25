//go:build linux

package cgroups

import (
	"testing"

	"langbox/internal/expect"
)

func TestTheLargestHoldersPay(t *testing.T) {
	holders := []holder{{amount: 20}, {amount: 0}, {amount: 200}, {amount: 110}}
	for need, want := range map[int64][]int64{0: nil, 1: {200}, 200: {200}, 201: {200, 110}, 1000: {200, 110, 20}} {
		var amounts []int64
		for _, h := range chooseVictims(holders, need) {
			amounts = append(amounts, h.amount)
		}
		expect.Equal(t, "the victims", amounts, want)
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
