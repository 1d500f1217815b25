//go:build linux

package egress

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// halfOpenPatience is how long a server may stay silent once the program
	// has finished sending. More often than not, the program has gone.
	halfOpenPatience = time.Minute

	// A connection's memory is the daemon's, not the sandbox's. So an idle one holds only a
	// small buffer, and none uses splice, whose pipes would also use up the user's quota of them.
	idleBuffer   = 2 << 10
	bulkBuffer   = 256 << 10
	socketBuffer = 256 << 10
)

var bulkBuffers = sync.Pool{New: func() any { return new([bulkBuffer]byte) }}

// join copies both ways until both have ended.
func join(inside *net.TCPConn, outside net.Conn, patience time.Duration) {
	_, _ = inside.SetReadBuffer(socketBuffer), inside.SetWriteBuffer(socketBuffer)
	var halfOpen atomic.Bool
	hurry := func() {
		if halfOpen.Load() {
			_ = outside.SetReadDeadline(time.Now().Add(patience))
		}
	}
	var upload sync.WaitGroup
	upload.Go(func() {
		pour(outside, inside, func() {})
		halfOpen.Store(true)
		hurry()
	})
	pour(inside, outside, hurry)
	upload.Wait()
}

// pour copies one way, and passes on how it ended.
func pour(to, from net.Conn, progress func()) {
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
		if n, err = pass(small); n == idleBuffer {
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

// reset closes with RST, so that a cut connection does not look like a finished one.
func reset(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
