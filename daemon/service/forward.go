package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/net/netutil"

	"langbox/box"
	"langbox/internal/agent/inside"
)

// maxForwarded is for each address family. Each connection is an exec, so it takes one of the user's
// connections to the service, and a few of the sandbox's PIDs.
const maxForwarded = 8

// Forward passes the connections to a port of the host's loopback on to that port in a sandbox, until ctx ends.
// The sandbox is named as for [Socket.Exec]. messages must be safe for concurrent use.
func (s Socket) Forward(ctx context.Context, name string, port uint16, messages io.Writer) error {
	probe := box.Program("test", "-x", inside.Agent)
	result, err := s.Exec(ctx, &box.Request{Session: name, Command: *probe, Stdout: io.Discard, Stderr: messages})
	if err != nil {
		return err
	} else if result.Code != 0 {
		return errors.New("only a jail, a container or a pod can take a forwarded port; on Host, no forwarding is needed")
	}

	var work sync.WaitGroup
	defer work.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	number := strconv.Itoa(int(port))
	// A browser may try either family for "localhost", so another program on one of them could get the login.
	for _, host := range []string{"127.0.0.1", "::1"} {
		listener, err := net.Listen("tcp", net.JoinHostPort(host, number))
		if host == "::1" && (errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EAFNOSUPPORT)) {
			continue
		} else if err != nil {
			return err
		}
		listener = netutil.LimitListener(listener, maxForwarded)
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		work.Go(func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					cancel(err)
					return
				}
				work.Go(func() { s.forwardOne(ctx, conn, name, number, messages) })
			}
		})
	}
	fmt.Fprintf(messages, "Forwarding localhost:%d into %s. Press Ctrl-C to stop.\n", port, name)
	<-ctx.Done()
	return context.Cause(ctx)
}

func (s Socket) forwardOne(ctx context.Context, conn net.Conn, name, port string, messages io.Writer) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })() // A client that does not read must not delay the end.
	cmd := box.Program(inside.Agent, inside.ConnectMode, port)
	_, err := s.Exec(ctx, &box.Request{Session: name, Command: *cmd, Input: conn, Stdout: conn, Stderr: messages})
	if err != nil && ctx.Err() == nil {
		fmt.Fprintln(messages, "a connection failed:", err)
	}
}
