package service

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"syscall"

	"langbox/box"
)

const maxConnectionsPerUser = 64

// Listen makes the socket where no service manager has. Its owner and its group may connect.
func Listen(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if conn, err := net.Dial("unix", path); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // a killed daemon's; if this fails, so does the next call
		}
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o660); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// A gate lets in the connections whose user it can act as, and only so many of each.
type gate struct {
	net.Listener
	refused func(error)

	mu   sync.Mutex
	open map[int]int // guarded by mu; by uid
}

// A visitor is a connection whose local address also holds its user: net/http gives handlers that address.
type visitor struct {
	net.Conn
	user  box.User
	leave func()
}

func (v *visitor) LocalAddr() net.Addr { return caller{v.Conn.LocalAddr(), v.user} }

func (v *visitor) Close() error {
	v.leave()
	return v.Conn.Close()
}

type caller struct {
	net.Addr
	user box.User
}

func (g *gate) Accept() (net.Conn, error) {
	for {
		conn, err := g.Listener.Accept()
		if err != nil {
			return nil, err
		}
		v, err := g.admit(conn)
		if err == nil {
			return v, nil
		}
		g.refused(err)
		fmt.Fprintf(conn, "HTTP/1.0 403 Forbidden\r\n\r\n%v", err) // it fits an empty socket's buffer
		_ = conn.Close()
	}
}

func (g *gate) admit(conn net.Conn) (*visitor, error) {
	user, err := userOf(conn)
	if err != nil {
		return nil, err
	}
	if self := os.Geteuid(); self != 0 && user.UID != self && user.UID != 0 {
		return nil, box.ErrForbidden.Errorf("this daemon is user %d's, and cannot act as another", self)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open[user.UID] >= maxConnectionsPerUser {
		return nil, box.ErrCapacity.Errorf("user %d has %d connections to the service already", user.UID, maxConnectionsPerUser)
	}
	g.open[user.UID]++
	return &visitor{conn, user, sync.OnceFunc(func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.open[user.UID]--; g.open[user.UID] == 0 {
			delete(g.open, user.UID)
		}
	})}, nil
}

func userOf(conn net.Conn) (user box.User, err error) {
	socket, ok := conn.(*net.UnixConn)
	if !ok {
		return user, errors.New("not a unix socket")
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return user, err
	}
	var peerErr error
	err = raw.Control(func(fd uintptr) { user, peerErr = peerOf(int(fd)) })
	return user, cmp.Or(err, peerErr)
}
