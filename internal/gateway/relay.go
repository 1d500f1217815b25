//go:build linux

package gateway

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// halfCloseTimeout is how long a server may stay silent after the program
	// has finished sending. Usually the program has exited by then.
	halfCloseTimeout = time.Minute

	// A connection uses the daemon's memory, so an idle connection keeps only a small buffer.
	idleBuffer = 2 << 10
	bulkBuffer = 256 << 10

	// Larger buffers make a download only a little faster, and each of a sandbox's connections can fill its own.
	socketBuffer = 256 << 10
)

var bulkBuffers = sync.Pool{New: func() any { return new([bulkBuffer]byte) }}

// relay copies both ways until both have ended.
func relay(inside, outside net.Conn, timeout time.Duration) {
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
	var err error
	pass := func(buffer []byte) (isFull bool) {
		var n int
		if n, err = from.Read(buffer); n > 0 {
			if _, failure := to.Write(buffer[:n]); failure != nil {
				err = failure
			}
			progress()
		}
		return n == len(buffer) && err == nil
	}
	for small := make([]byte, idleBuffer); err == nil; {
		if pass(small) {
			bulk := bulkBuffers.Get().(*[bulkBuffer]byte)
			for more := true; more; {
				more = pass(bulk[:])
			}
			bulkBuffers.Put(bulk)
		}
	}
	if half, ok := to.(interface{ CloseWrite() error }); !errors.Is(err, io.EOF) || !ok || half.CloseWrite() != nil {
		reset(to)
		reset(from)
	}
}

// reset closes with RST, so that the peer does not take an aborted connection for a finished one.
func reset(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
