// Package proc has the process handling that all local backends share.
package proc

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// ExitCode is a wait status as a shell reports it.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// Await polls until done returns true or timeout has passed, and returns the last result.
func Await(timeout time.Duration, done func() bool) bool {
	deadline := time.Now().Add(timeout)
	for pause := 200 * time.Microsecond; !done(); pause = min(2*pause, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

// KillTimeout bounds the wait for a killed process, which can be stuck in the kernel.
const KillTimeout = 10 * time.Second

// Wait reports whether done is closed within timeout.
func Wait(timeout time.Duration, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(timeout):
		return false
	}
}

// Sleep reports false if ctx has ended before d has passed.
func Sleep(ctx context.Context, d time.Duration) bool { return !Wait(d, ctx.Done()) }

// Pollable takes over a descriptor, as a file that can have deadlines.
func Pollable(fd int, name string) *os.File {
	_ = syscall.SetNonblock(fd, true) // fails only on a bad descriptor
	return os.NewFile(uintptr(fd), name)
}

// PathVariable carries a copy of a command's PATH, in sandboxes that define the variable. On most systems /etc/profile
// overwrites PATH, so [RestorePath] runs after the profile.
const (
	PathVariable = "LANGBOX_PATH"
	RestorePath  = `[ -z "$` + PathVariable + `" ] || PATH=$` + PathVariable + "\nunset " + PathVariable + "\n"
)

// FoldProfile removes the calls to id and mesg that the login scripts of Debian and Ubuntu make. Each call costs as
// much as starting the shell. The shell can tell by itself whether its user owns /etc/profile, which only root does.
func FoldProfile(script string) string {
	return strings.NewReplacer(
		`[ "$(id -u)" -eq 0 ]`, "[ -O /etc/profile ]",
		"[ \"`id -u`\" -eq 0 ]", "[ -O /etc/profile ]",
		"\nmesg n 2> /dev/null || true\n", "\nif [ -t 0 ] || [ -t 1 ]; then mesg n 2> /dev/null || true; fi\n",
	).Replace(script)
}

// Environ returns the sandbox's environment, overridden by a command's variables.
func Environ(base []string, over map[string]string) []string {
	values := make(map[string]string, len(base)+len(over)+1)
	for _, entry := range base {
		name, value, _ := strings.Cut(entry, "=")
		values[name] = value
	}
	maps.Copy(values, over)
	if _, wanted := values[PathVariable]; wanted {
		values[PathVariable] = values["PATH"]
	}
	env := make([]string, 0, len(values))
	for name, value := range values {
		env = append(env, name+"="+value)
	}
	slices.Sort(env)
	return env
}

// ShellArgs returns the arguments of the shell that runs cmd. A script that is
// too long for an argument is returned as a nameless file in scratch, which
// the shell must get as descriptor 3.
func ShellArgs(cmd *box.Command, scratch string) (args []string, script *os.File, err error) {
	flags := "-lc"
	if cmd.NoLogin {
		flags = "-c"
	}
	if len(cmd.Script) <= box.MaxArgLen {
		return append([]string{"sh", flags, cmd.Script}, cmd.Args...), nil, nil
	}
	script, err = os.CreateTemp(scratch, "script")
	if err != nil {
		return nil, nil, err
	}
	// The prefix shares the script's first line, so that line numbers in error messages stay correct.
	_, err = script.WriteAt([]byte("exec 3<&-; "+cmd.Script), 0)
	// The shell reopens the file, and may run as another user.
	if err := errors.Join(err, os.Remove(script.Name()), script.Chmod(0o444)); err != nil {
		return nil, nil, errors.Join(err, script.Close())
	}
	return append([]string{"sh", flags, ". /dev/fd/3"}, cmd.Args...), script, nil
}

// ChooseShell returns the path and the arguments for [ShellArgs]: those of the wanted shell
// if this system has it, and otherwise sh's.
func ChooseShell(wanted, sh string, args []string) (string, []string) {
	for _, dir := range []string{"/bin", "/usr/bin", "/usr/local/bin"} {
		path := wanted
		if !filepath.IsAbs(wanted) {
			path = filepath.Join(dir, wanted)
		}
		if wanted != "" && unix.Access(path, unix.X_OK) == nil {
			return path, append([]string{filepath.Base(path)}, args[1:]...)
		}
	}
	return sh, args
}
