//go:build linux

package harness

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/statedir"
)

func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Scratch is like TempDir, but any user can pass through it, and its name is short enough for a socket.
func Scratch(tb testing.TB) string {
	dir, err := os.MkdirTemp("", "lb")
	expect.NoError(tb, err)
	tb.Cleanup(func() { expect.NoError(tb, statedir.Remove(dir)) })
	expect.NoError(tb, os.Chmod(dir, 0o755))
	return dir
}

func WriteFile(tb testing.TB, path, content string) {
	tb.Helper()
	expect.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o755))
	expect.NoError(tb, os.WriteFile(path, []byte(content), 0o644))
}

// Shell runs a script on the host, and returns its output.
func Shell(tb testing.TB, script string, args ...string) string {
	tb.Helper()
	output, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		tb.Fatalf("%s: %v\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func NeedNsjail(tb testing.TB) {
	if !Exists(Kit("nsjail")) {
		tb.Skip("nsjail is not on PATH")
	}
}

// ProcessesWith lists the live processes whose command line holds marker.
func ProcessesWith(marker string) (pids []string) {
	lines, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range lines {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), marker) {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

// LongSleep returns a command that nothing else on the machine runs, and a function that says whether it runs.
func LongSleep() (command string, running func() bool) {
	seconds := fmt.Sprint(1e8 + rand.IntN(9e8))
	return "sleep " + seconds, func() bool { return len(ProcessesWith("sleep\x00"+seconds)) > 0 }
}

// CgroupsOf lists the cgroups of a sandbox, in every hierarchy.
func CgroupsOf(tb testing.TB, sandbox string) []string {
	return strings.Fields(Shell(tb, `find /sys/fs/cgroup -type d -name "langbox-$1*" -prune -print 2>/dev/null || true`, sandbox))
}

func KernelBefore(t *testing.T, version string) bool {
	return Shell(t, `printf '%s\n' "$1" "$(uname -r)" | sort -V | head -n 1`, version) != version
}
