//go:build linux

package seccomp

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/oci"
)

func ourFilter() *specs.LinuxSeccomp {
	return oci.Jail(&box.Shape{}, oci.Machine{}, oci.Userland{}).Linux.Seccomp
}

// verdicts reads the spec as it is written, and returns those of all rules that match.
func verdicts(t *testing.T, spec *specs.LinuxSeccomp, name string, args [6]uint32) (found []verdict) {
	for _, rule := range spec.Syscalls {
		fails := func(a specs.LinuxSeccompArg) bool { return uint64(args[a.Index])&a.Value != a.ValueTwo }
		if slices.Contains(rule.Names, name) && !slices.ContainsFunc(rule.Args, fails) {
			v, err := parseVerdict(rule.Action, rule.ErrnoRet)
			expect.NoError(t, err)
			found = append(found, v)
		}
	}
	return slices.Compact(found)
}

func TestTheProgramMeansWhatTheSpecSays(t *testing.T) {
	spec := ourFilter()
	policy, err := Parse(spec)
	expect.NoError(t, err)
	raw, err := policy.BPF()
	expect.NoError(t, err)
	program, _ := bpf.Disassemble(raw)
	vm, err := bpf.NewVM(program)
	expect.NoError(t, err)
	run := func(architecture, number uint32, args [6]uint32) verdict {
		words := [16]uint32{number, architecture}
		for i, arg := range args {
			words[4+2*i] = arg
		}
		data, _ := binary.Append(nil, binary.BigEndian, words) // as this VM loads them
		result, err := vm.Run(data)
		expect.NoError(t, err)
		return verdict(result)
	}
	native, err := arch.GetInfo("")
	expect.NoError(t, err)
	r := rand.New(rand.NewPCG(3, 4))
	for number := range 600 {
		for range 60 {
			var args [6]uint32
			for i := range args {
				args[i] = []uint32{0, r.Uint32N(48), 1 << r.IntN(32), r.Uint32()}[r.IntN(4)]
			}
			name := native.SyscallNumbers[number]
			want := verdicts(t, spec, name, args)
			if len(want) == 0 {
				want = []verdict{policy.fallback}
			}
			if got := run(policy.arch, uint32(number), args); len(want) > 1 || got != want[0] {
				t.Fatalf("%s%x gives %#x, and the spec %#x", name, args, got, want)
			}
		}
	}
	expect.Equal(t, "an x32 call", run(policy.arch, 0x4000_0000, [6]uint32{}), policy.fallback)
	expect.Equal(t, "another architecture's call", run(unix.AUDIT_ARCH_I386, 0, [6]uint32{}), unix.SECCOMP_RET_KILL_PROCESS)
}

func TestEveryNameIsASystemCall(t *testing.T) {
	for _, rule := range ourFilter().Syscalls {
		for _, name := range rule.Names {
			if _, known := arch.X86_64.SyscallNames[name]; !known {
				t.Errorf("%s is misspelt", name)
			}
		}
	}
}

func TestWaysAroundTheFilterAreShut(t *testing.T) {
	allow := []verdict{unix.SECCOMP_RET_ALLOW}
	for _, name := range []string{"clone3", "openat2", "io_uring_setup", "ptrace", "pidfd_getfd", "process_vm_writev", "open_tree", "open_by_handle_at", "setns"} {
		expect.Equal(t, name+" is allowed", slices.Equal(verdicts(t, ourFilter(), name, [6]uint32{}), allow), false)
	}
	expect.Equal(t, "a pair of AF_TIPC", verdicts(t, ourFilter(), "socketpair", [6]uint32{unix.AF_TIPC}), nil)
	expect.Equal(t, "AF_VSOCK", verdicts(t, ourFilter(), "socket", [6]uint32{unix.AF_VSOCK}), nil)
}

func TestArm64LacksOnlyTheLegacyCalls(t *testing.T) {
	var lacking []string
	for _, name := range ourFilter().Syscalls[0].Names {
		if _, ok := numberOf(arch.AARCH64, name); !ok {
			lacking = append(lacking, name)
		}
	}
	expect.Equal(t, "the calls", strings.Join(lacking, " "), "dup2 pipe stat lstat access getdents mkdir rmdir rename link unlink symlink readlink "+
		"chown lchown chmod utime utimes futimesat inotify_init poll select epoll_create epoll_wait eventfd signalfd fork vfork getpgrp arch_prctl pause time alarm")
}
