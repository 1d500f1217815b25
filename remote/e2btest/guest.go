//go:build linux

package e2btest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"langbox/internal/gateway/netns"
)

// rootVariable makes a copy of the test binary serve as envd, in the root that it names.
const rootVariable = "LANGBOX_E2BTEST_ROOT"

// bootScript is a sandbox's first process. It builds a root in memory around the host's /usr, and then reaps orphans.
const bootScript = `
mount -t tmpfs -o mode=755 root "$` + rootVariable + `"
cd "$` + rootVariable + `"
mkdir -p usr etc dev/pts dev/shm proc tmp var/tmp run root home/user opt/bin
chmod 1777 tmp var/tmp dev/shm
chown 1000:1000 home/user
for dir in usr bin sbin lib lib64 etc/alternatives; do
	if [ -L /$dir ]; then cp -P /$dir $dir; elif [ -d /$dir ]; then mkdir -p $dir; mount --bind -o ro /$dir $dir; fi
done
ln -s /usr/bin/python3 opt/bin/python
cp /etc/profile /etc/ld.so.cache etc
printf 'root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n' >etc/passwd
printf 'root:x:0:\nuser:x:1000:\n' >etc/group
echo '127.0.0.1 localhost' >etc/hosts
for node in null zero urandom; do touch dev/$node; mount --bind /dev/$node dev/$node; done
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
mount -t proc proc proc
"$0"
exit`

func init() {
	if root := os.Getenv(rootVariable); root != "" {
		log.Fatal(serveGuest(root))
	}
}

func serveGuest(root string) error {
	// Whatever started the tests may have left descriptors open.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	socket := os.NewFile(3, "listener")
	listener, err := net.FileListener(socket)
	if err := errors.Join(err, socket.Close()); err != nil {
		return err
	}
	if err := netns.Configure(false); err != nil {
		return err
	}
	if err := syscall.Chroot(root); err != nil {
		return err
	}
	if err := os.Chdir("/"); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends with the test, however that ends
		os.Exit(0)
	}()
	fmt.Println("ready")
	return http.Serve(listener, newEnvd())
}

// A guest is a running sandbox, from outside.
type guest struct {
	first *exec.Cmd
	proxy *httputil.ReverseProxy
}

func startGuest(root string) (*guest, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	first := exec.Command("sh", "-ec", bootScript, self)
	first.Env = []string{rootVariable + "=" + root, "PATH=/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin"}
	first.ExtraFiles, first.Stderr = []*os.File{socket}, os.Stderr
	// Unsharing the mounts also makes them private.
	first.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Setsid: true}
	first.SysProcAttr.Cloneflags = syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC
	_, badIn := first.StdinPipe()
	ready, badOut := first.StdoutPipe()
	if err := errors.Join(badIn, badOut); err != nil {
		return nil, err
	}
	if err := first.Start(); err != nil {
		return nil, err
	}
	if _, err := fmt.Fscanln(ready, new(string)); err != nil {
		return nil, errors.Join(first.Wait(), err)
	}
	address := listener.Addr().String()
	return &guest{first, &httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", address },
		Transport:     &http.Transport{DisableKeepAlives: true},
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, _ error) {
			if context.Cause(r.Context()) != nil {
				panic(http.ErrAbortHandler)
			}
			refuse(w, http.StatusBadGateway, "The sandbox is running but port is not open")
		},
	}}, nil
}

func (g *guest) stop() {
	_ = g.first.Process.Kill()
	_ = g.first.Wait() // for the whole namespace
}
