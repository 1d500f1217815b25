//go:build linux

package harness

import (
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"langbox/internal/expect"
)

// Timings are only reported. No test fails because of a time.
type Timings []time.Duration

func (t *Timings) Add(f func()) {
	began := time.Now()
	f()
	*t = append(*t, time.Since(began))
}

func (t *Timings) Percentile(p int) time.Duration {
	slices.Sort(*t)
	return (*t)[(len(*t)-1)*p/100].Round(time.Microsecond)
}

// HoldConnections accepts on the tests' own loopback, and keeps each connection until the other side ends it.
func HoldConnections(t *testing.T) (port string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return port
}
