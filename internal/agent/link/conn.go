//go:build linux

package link

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
)

// Bounds on a message. The daemon trusts nothing that an agent says.
const (
	MaxFromDaemon = 4 << 20
	MaxFromAgent  = 16 << 10

	maxFiles    = 16
	headerSize  = 4
	sendTimeout = 30 * time.Second
)

// A Conn carries messages. Send is safe for concurrent use, and Receive is not.
type Conn struct {
	socket  *net.UnixConn
	limit   uint32
	control []byte
	sendMu  sync.Mutex
}

// NewConn returns a Conn that refuses incoming messages of more than limit bytes.
func NewConn(socket *net.UnixConn, limit uint32) *Conn {
	return &Conn{socket: socket, limit: limit, control: make([]byte, unix.CmsgSpace(4*maxFiles))}
}

// Close closes the socket.
func (c *Conn) Close() error { return c.socket.Close() }

// Send sends m. The caller still owns its files.
func (c *Conn) Send(m *Message) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	frame := append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
	var rights []byte
	if len(m.Files) > 0 {
		rights = unix.UnixRights(m.Files...)
	}

	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	if err := c.socket.SetWriteDeadline(time.Now().Add(sendTimeout)); err != nil {
		return err
	}
	n, _, err := c.socket.WriteMsgUnix(frame, rights, nil)
	if err == nil && n < len(frame) {
		_, err = c.socket.Write(frame[n:])
	}
	return err
}

// Receive returns the next message. The caller owns its files.
func (c *Conn) Receive() (*Message, error) {
	m := new(Message)
	if err := c.receive(m); err != nil {
		m.Files.Close()
		return nil, err
	}
	return m, nil
}

func (c *Conn) receive(m *Message) error {
	var header [headerSize]byte
	n, controlSize, flags, _, err := c.socket.ReadMsgUnix(header[:], c.control)
	if err != nil {
		return err
	}
	if m.Files, err = filesIn(c.control[:controlSize]); err != nil {
		return err
	}
	if flags&unix.MSG_CTRUNC != 0 {
		return errors.New("link: descriptors were lost")
	}
	if _, err := io.ReadFull(c.socket, header[n:]); err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(header[:])
	if size > c.limit {
		return fmt.Errorf("link: a message of %d bytes exceeds the limit of %d", size, c.limit)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(c.socket, body); err != nil {
		return err
	}
	return json.Unmarshal(body, m)
}

func filesIn(control []byte) (fds.List, error) {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 {
		return nil, err
	}
	return unix.ParseUnixRights(&messages[0])
}

// Listen makes a socket at path, which may be longer than a socket address.
// Closing the listener leaves the path in place.
func Listen(path string) (*net.UnixListener, error) {
	listener, err := viaDir(path, func(addr *net.UnixAddr) (*net.UnixListener, error) {
		return net.ListenUnix("unix", addr)
	})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

func dial(path string) (*net.UnixConn, error) {
	if path == InsideAddress {
		return net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	}
	return viaDir(path, func(addr *net.UnixAddr) (*net.UnixConn, error) { return net.DialUnix("unix", nil, addr) })
}

func viaDir[T any](path string, use func(*net.UnixAddr) (*T, error)) (*T, error) {
	dir, err := os.OpenFile(filepath.Dir(path), unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return use(&net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))})
}
