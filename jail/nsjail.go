//go:build linux

package jail

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/internal/agent/link"
	"langbox/internal/agent/setup"
)

// nsjailConfig tells nsjail to enter the tree that the setup stage built, and to start the agent.
func nsjailConfig(spec *specs.Spec, kafel string) string {
	var config strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&config, format+"\n", args...) }
	process := spec.Process

	line("mode: ONCE")
	line("log_level: ERROR")
	line("hostname: %s", quote(spec.Hostname))
	line("cwd: %s", quote(process.Cwd))
	line("pass_fd: %d", link.ListenerFD)
	line("clone_newnet: false") // the setup stage has created the network namespace
	line("clone_newcgroup: false")
	line(`uidmap { inside_id: "%[1]d" outside_id: "%[1]d" }`, process.User.UID)
	line(`gidmap { inside_id: "%[1]d" outside_id: "%[1]d" }`, process.User.GID)

	// With its defaults, nsjail would limit the address space so that Node cannot start, limit files to 1 MiB, end the
	// session after ten minutes, and run the session at the lowest priority.
	line("time_limit: 0")
	line("nice_level: 0")
	for _, resource := range []string{"as", "cpu", "fsize"} {
		line("rlimit_%s_type: HARD", resource)
	}
	for _, limit := range process.Rlimits {
		line("%s: %d", strings.ToLower(limit.Type), limit.Hard)
	}

	line(`mount { src: %s dst: "/" is_bind: true rw: %t nosuid: true nodev: true }`, quote(setup.StagedRoot),
		!spec.Root.Readonly)
	for _, m := range spec.Mounts {
		if m.Type == "proc" {
			line(`mount { dst: %s fstype: "proc" rw: %t nosuid: true nodev: true noexec: true }`, quote(m.Destination),
				!slices.Contains(m.Options, "ro"))
		}
	}
	for _, path := range spec.Linux.MaskedPaths {
		switch info, err := os.Stat(path); {
		case err != nil || !strings.HasPrefix(path, "/proc/"): // absent, or masked by the stage
		case info.IsDir():
			line(`mount { dst: %s fstype: "tmpfs" }`, quote(path))
		default:
			// nsjail can mount only over a file that it can open. If nsjail cannot open the file, commands cannot either.
			line(`mount { src: %s dst: %s is_bind: true mandatory: false }`, quote(setup.StagedRoot+"/dev/null"), quote(path))
		}
	}

	line("seccomp_string: %s", quote(kafel))
	for _, variable := range link.AgentEnv() {
		line("envar: %s", quote(variable))
	}
	line("exec_bin { path: %s", quote(process.Args[0]))
	for _, arg := range process.Args[1:] {
		line("  arg: %s", quote(arg))
	}
	line("}")
	return config.String()
}

// quote returns a string literal in protobuf's text format.
func quote(text string) string {
	quoted := []byte{'"'}
	for _, c := range []byte(text) {
		if c < ' ' || c > '~' || c == '"' || c == '\\' {
			quoted = fmt.Appendf(quoted, `\%03o`, c)
		} else {
			quoted = append(quoted, c)
		}
	}
	return string(append(quoted, '"'))
}
