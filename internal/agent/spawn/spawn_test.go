//go:build linux

package spawn

import (
	"io"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/fds"
)

// output runs a script with a pipe as its descriptors 0 to 2.
func output(script string, attr Attr) (string, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer reader.Close()
	fd := int(writer.Fd())
	attr.Path, attr.Args, attr.Files = "/bin/sh", []string{"sh", "-c", script}, fds.List{fd, fd, fd}
	pid, err := Start(&attr)
	_ = writer.Close()
	if err != nil {
		return "", err
	}
	text, _ := io.ReadAll(reader)
	_, err = syscall.Wait4(pid, nil, 0, nil)
	return string(text), err
}

func TestTheChildStartsClean(t *testing.T) {
	signal.Ignore(syscall.SIGUSR1)
	defer signal.Reset(syscall.SIGUSR1)
	leaky, err := syscall.Dup(0) // not close-on-exec
	expect.NoError(t, err)
	defer syscall.Close(leaky)
	got, err := output(`echo $V; pwd; ls /proc/$$/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status`, Attr{Dir: "/usr", Env: []string{"V=set"}})
	expect.NoError(t, err)
	expect.Equal(t, "the output", got, "set\n/usr\n0\n1\n2\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n")
}

func TestItFailsClosed(t *testing.T) {
	unwritable, err := os.Open(os.DevNull)
	expect.NoError(t, err)
	defer unwritable.Close()
	ran := t.TempDir() + "/ran"
	_, err = output(": > "+ran, Attr{Cgroups: fds.List{int(unwritable.Fd())}})
	expect.Mentions(t, err, "enter the cgroup: bad file descriptor")
	_, err = output(": > "+ran, Attr{Dir: "/no/such/place"})
	expect.Mentions(t, err, "enter /no/such/place: no such file")
	_, err = output(": > "+ran, Attr{Env: []string{"A=\x00"}})
	expect.Mentions(t, err, "NUL")
	_, err = os.Stat(ran)
	expect.Equal(t, "the script never ran", os.IsNotExist(err), true)
}

func TestSideBySideWithTheCollector(t *testing.T) {
	var work sync.WaitGroup
	for range 4 {
		work.Go(func() {
			for range 50 {
				work.Go(runtime.GC)
				if got, err := output("echo $V", Attr{Env: []string{"V=intact"}}); got != "intact\n" {
					t.Errorf("got %q, %v", got, err)
				}
			}
		})
	}
	work.Wait()
}
