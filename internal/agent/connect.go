//go:build linux

package agent

import (
	"fmt"
	"io"
	"net"
	"os"
)

// Connect joins the standard streams to a port of the loopback, until the server there has finished sending.
// A server that listens on "localhost" may have chosen either family.
func Connect(port string) error {
	conn, err := net.Dial("tcp", "127.0.0.1:"+port)
	if err != nil {
		conn, err = net.Dial("tcp", "[::1]:"+port)
	}
	if err != nil {
		return fmt.Errorf("nothing listens on port %s in the sandbox", port)
	}
	defer conn.Close()

	go func() { // The other copy reports a connection that fails.
		_, _ = io.Copy(conn, os.Stdin)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(os.Stdout, conn)
	return err
}
