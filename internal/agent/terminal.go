//go:build linux

package agent

import (
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/fds"
	"langbox/internal/proc"
)

const (
	// flushSize is more than a pipe and a terminal hold together, so a slow reader loses none of a command's last output.
	flushSize = 256 << 10

	// flushTimeout keeps a reader that has stopped from delaying the report of an exit.
	flushTimeout = 2 * time.Second
)

// A terminal is a pseudo-terminal inside the sandbox.
// The agent copies between the terminal and the command's usual pipes.
// So the daemon takes no descriptor from the sandbox, and the sandbox gets no descriptor of the operator's terminal.
type terminal struct {
	master        *os.File
	screen        *proc.Output  // reads master
	input, output *os.File      // the pipes
	copied        chan struct{} // closed once no more output will be copied
}

// openTerminal takes over the first two of a command's descriptors, and replaces the first three with a new terminal.
func openTerminal(size box.WindowSize, files fds.List) (*terminal, error) {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	slave, err := openSlave(master)
	if err != nil {
		_ = unix.Close(master)
		return nil, err
	}
	t := &terminal{
		master: proc.Pollable(master, "terminal"), input: proc.Pollable(files[0], "terminal"),
		output: proc.Pollable(files[1], "terminal"), copied: make(chan struct{}),
	}
	t.screen = proc.NewOutput(t.master)
	t.resize(size)
	_ = unix.Close(files[2])
	files[0], files[1], files[2] = slave[0], slave[1], slave[2]
	go func() { _, _ = io.Copy(t.master, t.input) }()
	go func() {
		defer close(t.copied)
		_, _ = io.Copy(t.output, t.screen) // The read fails with EIO once every process has closed the terminal.
	}()
	return t, nil
}

// openSlave returns three descriptors for the command's end.
// It uses no name in /dev/pts, which other commands can reach.
func openSlave(master int) (slave fds.List, err error) {
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return nil, err
	}
	for range 3 {
		fd, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER,
			unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
		if errno != 0 {
			slave.Close()
			return nil, errno
		}
		slave = append(slave, int(fd))
	}
	return slave, nil
}

// control does nothing once file is closed.
func control(file syscall.Conn, do func(fd int)) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { do(int(fd)) })
	}
}

func (t *terminal) resize(size box.WindowSize) {
	control(t.master, func(fd int) {
		_ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}

// close passes on the output that is left, and hangs up the terminal. A nil terminal is closed already.
func (t *terminal) close() {
	if t == nil {
		return
	}
	control(t.output, func(fd int) { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, flushSize) })
	_ = t.output.SetWriteDeadline(time.Now().Add(flushTimeout))
	t.screen.Cut()
	<-t.copied
	_ = errors.Join(t.master.Close(), t.input.Close(), t.output.Close()) // none of them buffers data
}
