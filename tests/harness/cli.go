//go:build linux

package harness

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
)

type Invocation struct {
	Code           int
	Stdout, Stderr string
}

func (s *Setting) Invoke(tb testing.TB, stdin string, args ...string) Invocation {
	tb.Helper()
	s.Prepare(tb)
	return Invoke(tb, s.Command(args...), stdin)
}

func Invoke(tb testing.TB, cmd *exec.Cmd, stdin string) Invocation {
	tb.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		tb.Fatal(err)
	}
	return Invocation{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// A DoctorReport is the output of `doctor --json`.
type DoctorReport struct {
	OK       bool
	Findings []Finding
}

type Finding struct{ Code, Severity, Text string }

func (s *Setting) Examine(t *testing.T) (DoctorReport, map[string]Finding) {
	got := s.Invoke(t, "", "doctor", "--json", "--langbot", "")
	var report DoctorReport
	expect.NoError(t, json.Unmarshal([]byte(got.Stdout), &report))
	expect.Equal(t, "doctor's success", got.Code == 0, report.OK)
	byCode := map[string]Finding{}
	for _, f := range report.Findings {
		byCode[f.Code] = f
	}
	return report, byCode
}

func (s Setting) Systemctl(t *testing.T, args ...string) string {
	if s.Daemon == nil {
		return Shell(t, `systemctl "$@"`, args...)
	}
	return Shell(t, `setpriv --reuid 1000 --regid 1000 --clear-groups env XDG_RUNTIME_DIR=/run/user/1000 systemctl --user "$@"`, args...)
}

// MountState gives a setting a state directory on a file system of its own. The script mounts it at $1/state.
func (s *Setting) MountState(t *testing.T, script string) {
	s.Prepare(t)
	Shell(t, `mkdir "$1/state"; `+script+`; chmod 755 "$1/state"`, s.Dir)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(s.Dir+"/state", unix.MNT_DETACH)) })
}
