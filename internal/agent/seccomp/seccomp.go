//go:build linux

// Package seccomp compiles the seccomp section of an OCI spec for the jail
// engines. It knows what package oci generates, and refuses anything else.
package seccomp

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// A Policy is a filter for this machine's architecture.
type Policy struct {
	arch     uint32
	fallback verdict
	rules    map[uint32][]rule // by system call
}

// A verdict is a SECCOMP_RET_* value.
type verdict uint32

type rule struct {
	verdict
	tests []test
}

// A test is true if the low word of an argument, after masking, equals want.
type test struct{ index, mask, want uint32 }

// Parse resolves the names of a policy. Those that this architecture lacks are skipped.
func Parse(spec *specs.LinuxSeccomp) (*Policy, error) {
	info, err := arch.GetInfo("")
	if err != nil {
		return nil, err
	}
	p := &Policy{arch: uint32(info.ID), rules: map[uint32][]rule{}}
	if p.fallback, err = parseVerdict(spec.DefaultAction, spec.DefaultErrnoRet); err != nil {
		return nil, err
	}
	for _, entry := range spec.Syscalls {
		var r rule
		if r.verdict, err = parseVerdict(entry.Action, entry.ErrnoRet); err != nil {
			return nil, err
		}
		for _, arg := range entry.Args {
			if arg.Op != specs.OpMaskedEqual || arg.Value > math.MaxUint32 {
				return nil, fmt.Errorf("seccomp: unsupported condition on %v", entry.Names)
			}
			r.tests = append(r.tests, test{uint32(arg.Index), uint32(arg.Value), uint32(arg.ValueTwo)})
		}
		for _, name := range entry.Names {
			if number, ok := numberOf(info, name); ok {
				p.rules[uint32(number)] = append(p.rules[uint32(number)], r)
			}
		}
	}
	return p, nil
}

func numberOf(info *arch.Info, name string) (int, bool) {
	if name == "newfstatat" && info == arch.AARCH64 {
		name = "fstatat" // the library's name for this call on arm64
	}
	number, ok := info.SyscallNames[name]
	return number, ok
}

func parseVerdict(action specs.LinuxSeccompAction, errno *uint) (verdict, error) {
	switch {
	case action == specs.ActAllow:
		return unix.SECCOMP_RET_ALLOW, nil
	case action == specs.ActErrno && errno != nil:
		return unix.SECCOMP_RET_ERRNO | verdict(*errno), nil
	default:
		return 0, fmt.Errorf("seccomp: unsupported action %s", action)
	}
}

// Offsets in struct seccomp_data, on a little-endian machine.
const (
	numberOffset = 0
	archOffset   = 4
	argsOffset   = 16
)

// BPF returns the filter as a BPF program.
// Consecutive calls with the same verdict share one test, because a shorter filter loads faster.
func (p *Policy) BPF() ([]bpf.RawInstruction, error) {
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: archOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: p.arch, SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS},
		bpf.LoadAbsolute{Off: numberOffset, Size: 4},
	}
	for number, last := uint32(0), slices.Max(slices.Collect(maps.Keys(p.rules))); number <= last; number++ {
		decision := p.decide(number)
		if number < last && slices.Equal(decision, p.decide(number+1)) {
			continue
		}
		if len(decision) > math.MaxUint8 {
			return nil, fmt.Errorf("seccomp: too many rules for call %d", number)
		}
		program = append(program, bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: number, SkipTrue: uint8(len(decision))})
		program = append(program, decision...)
	}
	return bpf.Assemble(append(program, bpf.RetConstant{Val: uint32(p.fallback)}))
}

// decide returns code that ends with the verdict on one system call.
func (p *Policy) decide(number uint32) []bpf.Instruction {
	var code []bpf.Instruction
	for _, r := range p.rules[number] {
		for i, t := range r.tests {
			const testLength = 3
			code = append(code,
				bpf.LoadAbsolute{Off: argsOffset + 8*t.index, Size: 4},
				bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: t.mask},
				bpf.JumpIf{Cond: bpf.JumpEqual, Val: t.want, SkipFalse: uint8(testLength*(len(r.tests)-i-1) + 1)},
			)
		}
		code = append(code, bpf.RetConstant{Val: uint32(r.verdict)})
		if len(r.tests) == 0 {
			return code
		}
	}
	return append(code, bpf.RetConstant{Val: uint32(p.fallback)})
}
