//go:build linux

package spawn

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/fds"
)

func newPipe(t *testing.T) (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	expect.NoError(t, err)
	t.Cleanup(func() { _, _ = reader.Close(), writer.Close() })
	return reader, writer
}

// park gives the child a pipe in place of a cgroup, and returns once the child has written to it and closed it.
func park(t *testing.T) *Parked {
	reader, writer := newPipe(t)
	p, err := Park(fds.List{int(writer.Fd())})
	expect.NoError(t, err)
	expect.NoError(t, writer.Close())
	written, _ := io.ReadAll(reader)
	expect.Equal(t, "what it wrote to the cgroup", string(written), "0")
	return p
}

func resume(t *testing.T, p *Parked, script string, attr Attr) (output string, ok bool) {
	reader, writer := newPipe(t)
	fd := int(writer.Fd())
	attr.Path, attr.Args, attr.Files = "/bin/sh", []string{"sh", "-c", script}, fds.List{fd, fd, fd}
	pid, ok := p.Start(&attr)
	expect.NoError(t, writer.Close())
	text, _ := io.ReadAll(reader)
	if ok {
		_, err := syscall.Wait4(pid, nil, 0, nil)
		expect.NoError(t, err)
	}
	expect.Equal(t, "a signal to the child afterwards", syscall.Kill(p.pid, 0), error(syscall.ESRCH))
	return string(text), ok
}

func TestAParkedChildStartsClean(t *testing.T) {
	signal.Ignore(syscall.SIGUSR1)
	defer signal.Reset(syscall.SIGUSR1)
	p := park(t)
	_, err := syscall.Wait4(-1, nil, syscall.WNOHANG, nil)
	expect.Equal(t, "a wait for any child", err, error(syscall.ECHILD))
	runtime.GC()
	got, _ := resume(t, p, `echo $V; pwd; nproc; cut -d' ' -f6 /proc/$$/stat; ls /proc/$$/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status`,
		Attr{Dir: "/usr", Env: []string{"V=set"}, CPUs: []int{0}})
	expect.Equal(t, "the output", got, fmt.Sprintf("set\n/usr\n1\n%d\n0\n1\n2\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n", p.pid))
}

func TestAParkedChildFailsClosed(t *testing.T) {
	reader, _ := newPipe(t)
	outside, err := Park(fds.List{int(reader.Fd())})
	expect.NoError(t, err)
	killed := park(t)
	expect.NoError(t, syscall.Kill(killed.pid, syscall.SIGKILL))
	for name, c := range map[string]struct {
		*Parked
		attr Attr
	}{
		"outside its cgroup": {outside, Attr{}}, "killed": {killed, Attr{}},
		"with a bad directory": {park(t), Attr{Dir: "/no/such/place"}}, "with a NUL": {park(t), Attr{Env: []string{"A=\x00"}}},
	} {
		if got, ok := resume(t, c.Parked, "echo ran", c.attr); ok || got != "" {
			t.Errorf("a child %s gave %q, %t", name, got, ok)
		}
	}
}

func TestAParkedChildEndsWithItsSocket(t *testing.T) {
	p := park(t)
	expect.NoError(t, syscall.Shutdown(p.socket, syscall.SHUT_WR))
	expect.Equal(t, "it has exited", p.reap(), true)
}
