//go:build linux

// Package harness has what the suites beside it share. They drive langbox as its users do, against real
// namespaces, cgroups, containerd and registries. It needs root.
package harness

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/gateway/netns"
	"langbox/internal/statedir"
	"langbox/systemd"
)

// The suite passes these variables to copies of itself.
const (
	// KitVariable names a directory that every user can read, with langbox, its agent, rootfs.tar and perhaps nsjail.
	KitVariable    = "LANGBOX_TEST_KIT"
	sealedVariable = "LANGBOX_TEST_SEALED"
)

// noPackageCache is in the environment of every langbox that a test starts.
// The cache would otherwise take its upstreams from this machine's pip and npm.
const noPackageCache = "LANGBOX_PACKAGE_CACHE_MB=0"

// Stranger is an ordinary user with no account on the machine.
var Stranger = box.User{UID: 54321, GID: 54321}

func Kit(name string) string { return filepath.Join(os.Getenv(KitVariable), name) }

// SuiteProgram is the running test binary, at a path where every user can start it.
func SuiteProgram() string { return Kit(filepath.Base(os.Args[0])) }

// Main builds the kit, and then runs the tests in network and mount namespaces
// of their own: no packet can leave, and nothing is left in the machine's /run.
//
// Unless -run selects tests, they are dealt out to that many copies of the suite, which run side by side.
// Each copy has its own ports, mounts and containerd, but sees the processes and cgroups of the others.
func Main(m *testing.M, copies int) {
	flag.Parse()
	var err error
	switch {
	case TestFlag("list") != "":
		m.Run()
	case os.Getenv(KitVariable) == "":
		err = runSealed(copies)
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

// TestFlag returns the value of one of the flags of `go test`.
func TestFlag(name string) string { return flag.Lookup("test." + name).Value.String() }

func runSealed(copies int) error {
	if os.Geteuid() != 0 {
		return errors.New("these tests need root: run `make test`")
	}
	turn, err := takeTurn()
	if err != nil {
		return err
	}
	defer turn.Close()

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
	patterns, err := dealTests(copies)
	if err != nil {
		return err
	}

	var running errgroup.Group
	for _, pattern := range patterns {
		args := append(slices.Clone(os.Args[1:]), "-test.run="+pattern)
		sealed := exec.Command(filepath.Join(dir, filepath.Base(os.Args[0])), args...)
		sealed.Stdout, sealed.Stderr = os.Stdout, os.Stderr
		sealed.Env = append(os.Environ(), KitVariable+"="+dir, sealedVariable+"=1", "LANGBOX_TEST_GO="+goTool,
			noPackageCache, "PATH="+dir+":/usr/sbin:/usr/bin:/sbin:/bin")
		sealed.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
		running.Go(sealed.Run)
	}
	return running.Wait()
}

// dealTests returns the pattern for -run of each copy.
func dealTests(copies int) ([]string, error) {
	if pattern := TestFlag("run"); pattern != "" || copies == 1 {
		return []string{pattern}, nil
	}
	list, err := exec.Command(os.Args[0], "-test.list=^Test").Output()
	if err != nil {
		return nil, fmt.Errorf("list the tests: %w", err)
	}

	hands := make([][]string, copies)
	for i, name := range strings.Fields(string(list)) {
		hands[i%copies] = append(hands[i%copies], name)
	}
	var patterns []string
	for _, names := range hands {
		patterns = append(patterns, "^("+strings.Join(names, "|")+")$")
	}
	return patterns, nil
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

func WithRaceDetector() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// buildKit copies langbox from bin/, where the next suite finds it already linked.
func buildKit(dir string) error {
	build := `program=bin/tests/plain/langbox; make -s build OUT=$program`
	if WithRaceDetector() {
		build = `program=bin/tests/race/langbox; make -s agent
			go build -race -tags netgo,osusergo -ldflags '-s -w' -o $program ./cmd/langbox`
	}
	script := `cp "$2" "$1"; cd ../..; ` + build + `
		chmod 755 "$1"
		cp $program cmd/langbox/internal/agentbin/built/*/langbox-agent "$1"
		rootfs=$(tests/fixtures.sh rootfs) && ln -s "$rootfs" "$1/rootfs.tar"
		debs=$(tests/fixtures.sh debs) && ln -s "$debs" "$1/debs"
		if command -v micromamba; then cluster=$(tests/fixtures.sh kubernetes); ln -s "$cluster" "$1/kubernetes"; fi
		if [ "$LANGBOX_TEST_LANGBOT" ]; then memory=$(tests/fixtures.sh memory); ln -s "$memory" "$1/memory"; fi
		if nsjail=$(command -v nsjail); then cp "$nsjail" "$1"; fi
		test -x "$1/langbox" -a -e "$1/rootfs.tar"`
	if output, err := exec.Command("sh", "-ec", script, "sh", dir, os.Args[0]).CombinedOutput(); err != nil {
		return fmt.Errorf("build the kit: %v\n%s", err, output) //nolint:errorlint // not the tests' exit status
	}
	return nil
}

// takeTurn waits until no other suite of this checkout runs. Go starts packages side by side, but a test that
// looks for leaks sees every process and cgroup of the machine.
func takeTurn() (io.Closer, error) {
	tests, err := os.Open("..")
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(tests.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, tests.Close())
	}
	return tests, nil
}
