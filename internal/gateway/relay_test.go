//go:build linux

package gateway

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"langbox/internal/expect"
)

func pair(t *testing.T) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	expect.NoError(t, err)
	defer listener.Close()
	near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	expect.NoError(t, err)
	far, err = listener.AcceptTCP()
	expect.NoError(t, err)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

func TestAReplyFollowsAHalfClose(t *testing.T) {
	program, inside := pair(t)
	outside, server := pair(t)
	go relay(inside, outside, expect.Timeout)
	go func() {
		request, _ := io.ReadAll(server)
		_, _ = server.Write(request)
		_ = server.Close()
	}()
	sent := make([]byte, 3<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	_, err := program.Write(sent)
	expect.NoError(t, err)
	expect.NoError(t, program.CloseWrite())
	got, err := io.ReadAll(program)
	expect.NoError(t, err)
	expect.Equal(t, "it came back whole", bytes.Equal(got, sent), true)
}

func TestASilentServerDoesNotKeepAClosedConnection(t *testing.T) {
	program, inside := pair(t)
	outside, server := pair(t)
	expect.NoError(t, program.Close())
	relay(inside, outside, time.Millisecond)
	expect.Eventually(t, "the server is cut off", func() bool {
		_, err := server.Write([]byte("late"))
		return err != nil
	})
}
