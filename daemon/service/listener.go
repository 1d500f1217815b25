package service

import (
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

// Listen creates the unix socket for a daemon without socket activation. The socket's owner and group may connect.
func Listen(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if conn, err := net.Dial("unix", path); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // A killed daemon left the socket. If this fails, Listen reports the error.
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

// A userListener accepts connections only from users that the daemon can act as, up to a limit for each user.
type userListener struct {
	net.Listener
	refused func(error)

	mu   sync.Mutex
	open map[int]int // guarded by mu; by uid
}

// A userConn carries its user in its local address, because net/http passes that address to handlers.
type userConn struct {
	net.Conn
	user    box.User
	release func()
}

func (c *userConn) LocalAddr() net.Addr { return userAddr{c.Conn.LocalAddr(), c.user} }

func (c *userConn) Close() error {
	c.release()
	return c.Conn.Close()
}

type userAddr struct {
	net.Addr
	user box.User
}

func (l *userListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		c, err := l.admit(conn)
		if err == nil {
			return c, nil
		}
		l.refused(err)
		fmt.Fprintf(conn, "HTTP/1.0 403 Forbidden\r\n\r\n%v", err) // This fits in the buffer, so it cannot block.
		_ = conn.Close()
	}
}

func (l *userListener) admit(conn net.Conn) (*userConn, error) {
	user, err := userOf(conn)
	if err != nil {
		return nil, err
	}
	if self := os.Geteuid(); self != 0 && user.UID != self && user.UID != 0 {
		return nil, box.ErrForbidden.Errorf("this daemon runs as user %d, and cannot act as another user", self)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open[user.UID] >= maxConnectionsPerUser {
		return nil, box.ErrCapacity.Errorf("user %d already has %d connections to the service, which is the limit",
			user.UID, maxConnectionsPerUser)
	}
	l.open[user.UID]++
	return &userConn{conn, user, sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.open[user.UID]--; l.open[user.UID] == 0 {
			delete(l.open, user.UID)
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
	return user, errors.Join(err, peerErr)
}
