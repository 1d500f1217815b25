package proc

import (
	"errors"
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// pipeCapacity is the most that an unprivileged process can make a pipe hold.
const pipeCapacity = 1 << 20

// An Output is the reading end of a command's pipe. It ends when the command exits, and discards later output.
// Waiting for end of file would hang on a background child, and closing the pipe would kill that child.
type Output struct {
	pipe      *os.File
	sinceCut  int
	exhausted bool
	suspended atomic.Bool
}

// NewOutput takes over a non-blocking pipe.
func NewOutput(pipe *os.File) *Output { return &Output{pipe: pipe} }

// Cut makes Read end once the pipe is empty. It is safe to call during a Read.
func (o *Output) Cut() { _ = o.pipe.SetReadDeadline(time.Unix(1, 0)) }

// Suspend makes Read end at once, and leaves the rest in the pipe. It is safe to call during a Read.
func (o *Output) Suspend() {
	o.suspended.Store(true)
	o.Cut()
}

func (o *Output) Read(p []byte) (int, error) {
	n, err := o.pipe.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		if o.suspended.Load() {
			return 0, io.EOF
		}
		return o.readBuffered(p)
	}
	o.exhausted = errors.Is(err, io.EOF)
	return n, err
}

func (o *Output) readBuffered(p []byte) (n int, err error) {
	raw, err := o.pipe.SyscallConn()
	if err != nil || o.sinceCut >= pipeCapacity {
		return 0, io.EOF
	}
	if raw.Control(func(fd uintptr) { n, err = syscall.Read(int(fd), p) }) != nil || n <= 0 {
		o.exhausted = err == nil
		o.sinceCut = pipeCapacity
		return 0, io.EOF
	}
	o.sinceCut += n
	return n, nil
}

// Close closes the pipe, and reports whether it may still have a writer.
func (o *Output) Close() (written bool) {
	_ = o.pipe.Close() // it was only read
	return !o.exhausted
}

// Release closes the pipe after its last writer has closed it.
func (o *Output) Release() {
	if o.exhausted {
		_ = o.pipe.Close()
		return
	}
	go func() {
		defer o.pipe.Close()
		_ = o.pipe.SetReadDeadline(time.Time{})
		_, _ = Drain(io.Discard, o.pipe)
	}()
}

// Drain is [io.Copy] for output that is mostly discarded.
// It pauses between reads, because the daemon's CPU time does not count against the sandbox's limit.
func Drain(to io.Writer, from io.Reader) (total int64, err error) {
	for buffer := make([]byte, 64<<10); ; time.Sleep(time.Millisecond) {
		n, err := from.Read(buffer)
		total += int64(n)
		if _, writeErr := to.Write(buffer[:n]); writeErr != nil || errors.Is(err, io.EOF) {
			return total, writeErr
		}
		if err != nil {
			return total, err
		}
	}
}
