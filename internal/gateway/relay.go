//go:build linux

package gateway

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// halfCloseTimeout is how long a server may stay silent after the program
	// has finished sending. Usually the program has exited by then.
	halfCloseTimeout = time.Minute

	// A connection uses the daemon's memory, so an idle connection keeps only a small buffer.
	idleBuffer   = 2 << 10
	bulkBuffer   = 256 << 10
	socketBuffer = 256 << 10
)

// splicing bounds the pipes in use, because they count against the user's limit on pipe memory.
var splicing = make(chan struct{}, 8)

var bulkBuffers = sync.Pool{New: func() any { return new([bulkBuffer]byte) }}

// relay copies both ways until both have ended.
func relay(inside *net.TCPConn, outside net.Conn, timeout time.Duration) {
	_, _ = inside.SetReadBuffer(socketBuffer), inside.SetWriteBuffer(socketBuffer)
	var halfClosed atomic.Bool
	extendDeadline := func() {
		if halfClosed.Load() {
			_ = outside.SetReadDeadline(time.Now().Add(timeout))
		}
	}
	var upload sync.WaitGroup
	upload.Go(func() {
		forward(outside, inside, func() {})
		halfClosed.Store(true)
		extendDeadline()
	})
	forward(inside, outside, extendDeadline)
	upload.Wait()
}

// forward copies in one direction, and then passes on the EOF or the reset.
func forward(to, from net.Conn, progress func()) {
	pass := func(buffer []byte) (int, error) {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return 0, err
			}
			progress()
		}
		return n, err
	}
	var err error
	for small := make([]byte, idleBuffer); err == nil; {
		var n int
		if n, err = pass(small); n < idleBuffer || err != nil {
			continue
		}
		select {
		case splicing <- struct{}{}:
			err = splice(to, from, progress)
			<-splicing
		default:
			bulk := bulkBuffers.Get().(*[bulkBuffer]byte)
			for n >= idleBuffer && err == nil {
				n, err = pass(bulk[:])
			}
			bulkBuffers.Put(bulk)
		}
	}
	if half, ok := to.(interface{ CloseWrite() error }); !errors.Is(err, io.EOF) || !ok || half.CloseWrite() != nil {
		reset(to)
		reset(from)
	}
}

// splice moves what has arrived without a copy in the daemon. It never waits for more, so an idle connection holds no pipe.
func splice(to, from net.Conn, progress func()) error {
	tcp, ok := from.(*net.TCPConn)
	if !ok {
		return nil
	}
	raw, err := tcp.SyscallConn()
	for arrived := 0; err == nil; {
		// A socket that cannot be asked has nothing to read, and the next read reports why.
		if err = raw.Control(func(fd uintptr) { arrived, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) }); arrived < idleBuffer {
			break
		}
		_, err = io.CopyN(to, tcp, int64(arrived))
		progress()
	}
	return err
}

// reset closes with RST, so that the peer does not take an aborted connection for a finished one.
func reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
