//go:build linux

// Package tests drives langbox as its users do, against real namespaces,
// cgroups, containerd and registries. It needs root.
package tests

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/gateway/netns"
	"langbox/internal/statedir"
	"langbox/systemd"
)

// The suite passes these variables to copies of itself.
const (
	kitVariable    = "LANGBOX_TEST_KIT" // a directory that every user can read, with langbox, langbox-agent, rootfs.tar and perhaps nsjail
	sealedVariable = "LANGBOX_TEST_SEALED"
)

// noPackageCache is in the environment of every langbox that a test starts. The cache would otherwise take its upstreams from this machine's pip and npm.
const noPackageCache = "LANGBOX_PACKAGE_CACHE_MB=0"

// stranger is an ordinary user with no account on the machine.
var stranger = box.User{UID: 54321, GID: 54321}

func kit(name string) string { return filepath.Join(os.Getenv(kitVariable), name) }

// TestMain builds the kit, and then runs the tests in network and mount namespaces
// of their own: no packet can leave, and nothing is left in the machine's /run.
func TestMain(m *testing.M) {
	var err error
	switch {
	case os.Getenv(echoVariable) != "":
		serveEcho()
	case os.Getenv(clientVariable) != "":
		err = runGoClient(os.Getenv(clientVariable))
	case os.Getenv(kitVariable) == "":
		err = runSealed()
	case os.Getenv(sealedVariable) != "":
		err = setUpNamespaces()
		fallthrough
	default:
		if err == nil {
			if signal.Ignored(os.Interrupt) { // which the daemons would inherit
				signal.Notify(make(chan os.Signal, 1), os.Interrupt)
			}
			code := m.Run()
			stopSharedContainerd()
			os.Exit(code)
		}
	}
	if failed, ok := errors.AsType[*exec.ExitError](err); ok && failed.ExitCode() > 0 {
		os.Exit(failed.ExitCode())
	}
	if err != nil {
		fmt.Println("FAIL:", err)
		os.Exit(1)
	}
}

func runSealed() error {
	if os.Geteuid() != 0 {
		return errors.New("these tests need root: run `make test`")
	}
	dir, err := os.MkdirTemp("", "langbox-kit")
	if err != nil {
		return err
	}
	defer statedir.Remove(dir) //nolint:errcheck // the tests' own result matters more
	if err := buildKit(dir); err != nil {
		return err
	}
	goTool, err := exec.LookPath("go")
	if err != nil {
		return err
	}
	sealed := exec.Command(filepath.Join(dir, "tests"), os.Args[1:]...)
	sealed.Stdout, sealed.Stderr = os.Stdout, os.Stderr
	sealed.Env = append(os.Environ(), kitVariable+"="+dir, sealedVariable+"=1", "LANGBOX_TEST_GO="+goTool, noPackageCache, "PATH="+dir+":/usr/sbin:/usr/bin:/sbin:/bin")
	sealed.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
	return sealed.Run()
}

// setUpNamespaces brings up loopback, and mounts an empty /run. If systemd is running, its sockets stay in reach.
func setUpNamespaces() error {
	_ = os.Unsetenv(sealedVariable) // it cannot fail on Linux
	if err := netns.Configure(false); err != nil {
		return err
	}
	script := `mount -t tmpfs -o mode=755 tmpfs /run`
	if systemd.Running() {
		script = `exec 3</run; ` + script + `
			for name in systemd dbus user; do
				[ ! -d /proc/self/fd/3/$name ] || mount --mkdir --no-canonicalize --rbind /proc/self/fd/3/$name /run/$name
			done`
	}
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("cover /run: %s", output)
	}
	return nil
}

func withRaceDetector() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func buildKit(dir string) error {
	build := "make -s -C .. build OUT=$1/langbox"
	if withRaceDetector() {
		build = "make -s -C .. agent && go build -race -tags netgo,osusergo -o $1/langbox ../cmd/langbox"
	}
	script := build + `
		chmod 755 "$1"
		cp ../cmd/langbox/internal/agentbin/built/*/langbox-agent "$1"
		cp "$2" "$1/tests"
		rootfs=$(./fixtures.sh rootfs) && ln -s "$rootfs" "$1/rootfs.tar"
		debs=$(./fixtures.sh debs) && ln -s "$debs" "$1/debs"
		if command -v micromamba; then cluster=$(./fixtures.sh kubernetes); ln -s "$cluster" "$1/kubernetes"; fi
		if nsjail=$(command -v nsjail); then cp "$nsjail" "$1"; fi
		test -x "$1/langbox" -a -e "$1/rootfs.tar"`
	if output, err := exec.Command("sh", "-ec", script, "sh", dir, os.Args[0]).CombinedOutput(); err != nil {
		return fmt.Errorf("build the kit: %v\n%s", err, output) //nolint:errorlint // not the tests' exit status
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// scratch is like TempDir, but any user can pass through it, and its name is short enough for a socket.
func scratch(tb testing.TB) string {
	dir, err := os.MkdirTemp("", "lb")
	expect.NoError(tb, err)
	tb.Cleanup(func() { expect.NoError(tb, statedir.Remove(dir)) })
	expect.NoError(tb, os.Chmod(dir, 0o755))
	return dir
}

func writeFile(tb testing.TB, path, content string) {
	tb.Helper()
	expect.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o755))
	expect.NoError(tb, os.WriteFile(path, []byte(content), 0o644))
}

// shell runs a script on the host, and returns its output.
func shell(tb testing.TB, script string, args ...string) string {
	tb.Helper()
	output, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		tb.Fatalf("%s: %v\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func needNsjail(tb testing.TB) {
	if !exists(kit("nsjail")) {
		tb.Skip("nsjail is not on PATH")
	}
}

// processesWith lists the live processes whose command line holds marker.
func processesWith(marker string) (pids []string) {
	lines, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range lines {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), marker) {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

// cgroupsOf lists the cgroups of a sandbox, in every hierarchy.
func cgroupsOf(tb testing.TB, sandbox string) []string {
	return strings.Fields(shell(tb, `find /sys/fs/cgroup -type d -name "langbox-$1*" -prune -print 2>/dev/null || true`, sandbox))
}
