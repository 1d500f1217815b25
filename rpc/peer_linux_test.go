package rpc

import (
	"net"
	"os"
	"testing"

	"langbox/internal/expect"
)

func TestOnlyAnOpenSocketHasAUser(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	expect.NoError(t, err)
	defer listener.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	expect.NoError(t, err)
	client, server := conn.LocalAddr().(*net.TCPAddr), conn.RemoteAddr().(*net.TCPAddr)
	uid, err := peerUID(client, server)
	expect.NoError(t, err)
	expect.Equal(t, "the user", uid, os.Geteuid())

	_, err = peerUID(&net.TCPAddr{IP: net.IPv4(127, 0, 0, 2), Port: client.Port}, server)
	expect.Mentions(t, err, "not open")

	expect.NoError(t, conn.Close())
	expect.Eventually(t, "the closed socket has no user", func() bool {
		_, err := peerUID(client, server)
		return err != nil
	})
}
