// Package proc is what every local backend does alike to a command's processes.
package proc

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"langbox/box"
)

// ExitCode is a wait status as a shell reports it.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// Await polls until done reports true or timeout has passed, and returns its last report.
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

// PathVariable, if a sandbox has it, is set to the PATH that a command is meant to have. Most systems'
// /etc/profile overwrites PATH itself, so [RestorePath] is run after it.
const (
	PathVariable = "LANGBOX_PATH"
	RestorePath  = `[ -z "$` + PathVariable + `" ] || PATH=$` + PathVariable + "\nunset " + PathVariable + "\n"
)

// Environ lays a command's variables over the sandbox's own.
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
	if len(cmd.Script) <= box.MaxArgLen {
		return append([]string{"sh", "-lc", cmd.Script}, cmd.Args...), nil, nil
	}
	script, err = os.CreateTemp(scratch, "script")
	if err != nil {
		return nil, nil, err
	}
	// On the script's first line, so that error messages count lines as they would otherwise.
	_, err = script.WriteAt([]byte("exec 3<&-; "+cmd.Script), 0)
	// The shell may be another user, and opens the file anew.
	if err := cmp.Or(os.Remove(script.Name()), err, script.Chmod(0o444)); err != nil {
		return nil, nil, errors.Join(err, script.Close())
	}
	return append([]string{"sh", "-lc", ". /dev/fd/3"}, cmd.Args...), script, nil
}
