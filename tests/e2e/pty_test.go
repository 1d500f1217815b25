//go:build linux

package e2e

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
)

// A terminal is a pty of 24 rows and 100 columns, with a program running in it.
type terminal struct {
	testing.TB
	cmd           *exec.Cmd
	master, slave *os.File
	unread        string
}

func inTerminal(tb testing.TB, cmd *exec.Cmd) *terminal {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	expect.NoError(tb, err)
	number, err := unix.IoctlGetInt(master, unix.TIOCGPTN)
	expect.NoError(tb, cmp.Or(err, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0)))
	t := &terminal{TB: tb, cmd: cmd, master: os.NewFile(uintptr(master), "pty")}
	t.slave, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	expect.NoError(tb, cmp.Or(err, t.master.SetReadDeadline(time.Now().Add(expect.Timeout))))
	t.resize(24, 100)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = t.slave, t.slave, t.slave
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, &syscall.SysProcAttr{})
	cmd.SysProcAttr.Setsid, cmd.SysProcAttr.Setctty = true, true
	expect.NoError(tb, cmd.Start())
	tb.Cleanup(func() {
		_, _ = t.master.Close(), t.slave.Close() // The hangup ends a program that is still running.
		_ = cmd.Wait()
	})
	return t
}

func (t *terminal) resize(rows, columns uint16) {
	expect.NoError(t, unix.IoctlSetWinsize(int(t.slave.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: columns}))
}

func (t *terminal) isRaw() bool {
	mode, err := unix.IoctlGetTermios(int(t.slave.Fd()), unix.TCGETS)
	expect.NoError(t, err)
	return mode.Lflag&unix.ICANON == 0
}

func (t *terminal) awaitRaw() {
	expect.Eventually(t, "the terminal is in raw mode", t.isRaw)
}

func (t *terminal) press(keys string) {
	_, err := io.WriteString(t.master, keys)
	expect.NoError(t, err)
}

// await reads until text appears, and returns what came before it.
func (t *terminal) await(text string) (before string) {
	t.Helper()
	for buffer := make([]byte, 4096); !strings.Contains(t.unread, text); {
		n, err := t.master.Read(buffer)
		if t.unread += string(buffer[:n]); err != nil {
			t.Fatalf("%q did not appear: %v; the terminal shows %q", text, err, t.unread)
		}
	}
	before, t.unread, _ = strings.Cut(t.unread, text)
	return before
}

// expectExit checks the exit status and that the terminal's mode was restored. It returns the rest of the output.
func (t *terminal) expectExit(status int) string {
	t.Helper()
	const end = "<the program has exited>"
	go func() {
		_ = t.cmd.Wait()
		_, _ = io.WriteString(t.slave, end)
	}()
	rest := t.await(end)
	if got := t.cmd.ProcessState.ExitCode(); got != status || t.isRaw() {
		t.Errorf("%v exited with %d, want %d; raw mode: %t; output: %q", t.cmd.Args[1:], got, status, t.isRaw(), rest)
	}
	return strings.ReplaceAll(rest, "\r\n", "\n")
}
