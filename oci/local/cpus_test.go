//go:build linux

package local

import (
	"testing"

	"langbox/internal/expect"
)

func TestCommandsAreSpreadOverTheCPUs(t *testing.T) {
	p := &cpuPicker{order: []int{0, 1, 2, 3}, busy: make([]int, 4)}
	long, _ := p.pick(1.5)
	expect.Equal(t, "the CPUs of a long command", long, []int{0, 1})
	for _, want := range []int{2, 3, 2, 3} {
		short, done := p.pick(0.5)
		expect.Equal(t, "the CPUs of a short command", short, []int{want})
		done()
	}
	for _, quota := range []float64{0, 3.5, 64} {
		all, _ := p.pick(quota)
		expect.Equal(t, "the CPUs that are named", len(all), 0)
	}
}
