//go:build linux

package link

import (
	"errors"
	"net"
	"strings"
	"testing"

	"langbox/internal/expect"
)

// connect connects a client to an agent that the test plays, at a path too long for a socket address.
func connect(t *testing.T, version int, play func(agent *Conn, raw *net.UnixConn)) (*Client, error) {
	path := t.TempDir() + "/" + strings.Repeat("./", 100) + "agent.sock"
	listener, err := Listen(path)
	expect.NoError(t, err)
	go func() {
		defer listener.Close()
		if socket, err := listener.AcceptUnix(); err == nil {
			defer socket.Close()
			agent := NewConn(socket, MaxFromDaemon)
			_ = agent.Send(&Message{Hello: &Hello{Version: version}})
			play(agent, socket)
			_, _ = agent.Receive()
		}
	}()
	return Dial(t.Context(), path, Greeting{})
}

func TestAnotherVersionIsRefused(t *testing.T) {
	_, err := connect(t, Version+1, func(*Conn, *net.UnixConn) {})
	expect.Mentions(t, err, "version")
}

func TestALyingAgentLosesItsLink(t *testing.T) {
	for name, lie := range map[string]func(*Conn, *net.UnixConn){
		"a huge message":   func(_ *Conn, raw *net.UnixConn) { _, _ = raw.Write([]byte{0xff, 0xff, 0xff, 0xff}) },
		"not JSON":         func(_ *Conn, raw *net.UnixConn) { _, _ = raw.Write([]byte{0, 0, 0, 1, '{'}) },
		"an unknown child": func(agent *Conn, _ *net.UnixConn) { _ = agent.Send(&Message{ID: 9, Exited: &Exited{}}) },
		"an order":         func(agent *Conn, _ *net.UnixConn) { _ = agent.Send(&Message{Spawn: &Spawn{}}) },
	} {
		client, err := connect(t, Version, lie)
		expect.NoError(t, err)
		expect.Eventually(t, "the link is lost after "+name, client.Lost)
		_, err = client.Spawn(t.Context(), &Spawn{}, nil)
		expect.Equal(t, "a command is known not to have run", errors.Is(err, ErrNotSent), true)
	}
}

func TestACommandThatMayHaveRunIsNotReportedAsUnsent(t *testing.T) {
	client, err := connect(t, Version, func(*Conn, *net.UnixConn) {})
	expect.NoError(t, err)
	child, err := client.Spawn(t.Context(), &Spawn{}, nil)
	expect.NoError(t, err)
	expect.Equal(t, "the error", child.Started(t.Context()), ErrLost)
}
