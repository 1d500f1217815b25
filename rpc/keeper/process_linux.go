package keeper

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"sync"

	"github.com/coder/websocket"
	"golang.org/x/sys/unix"
)

const maxTicket = 128 << 10

// handOver sends a socket to the keepers' process. It starts that process on first use, and after its death.
func (h *Hub) handOver(socket *net.TCPConn, ticket *Ticket) error {
	text, err := json.Marshal(ticket)
	if err != nil {
		return err
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	send := func() (err error) {
		controlErr := raw.Control(func(fd uintptr) {
			_, _, err = h.process.WriteMsgUnix(text, unix.UnixRights(int(fd)), nil)
		})
		return cmp.Or(controlErr, err)
	}

	h.starting.Lock()
	defer h.starting.Unlock()
	if h.process != nil {
		if send() == nil {
			return nil
		}
		_ = h.process.Close() // Nothing is left to read it.
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	theirs := os.NewFile(uintptr(ends[0]), "keepers")
	defer theirs.Close()
	if h.process, err = connOf[*net.UnixConn](ends[1]); err != nil {
		return err
	}
	if err := h.StartProcess(theirs); err != nil {
		return err
	}
	return send()
}

// connOf takes over a socket's descriptor.
func connOf[Conn net.Conn](fd int) (conn Conn, err error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer file.Close()
	socket, err := net.FileConn(file)
	conn, ok := socket.(Conn)
	if !ok {
		return conn, cmp.Or(err, errors.New("the socket has the wrong type"))
	}
	return conn, nil
}

// ServeProcess runs a keeper for each socket that a [Hub] sends to standard input. It returns when the hub and all
// clients have gone.
func ServeProcess(ctx context.Context) error {
	hub, err := connOf[*net.UnixConn](unix.Stdin)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = hub.Close() })()
	var keepers sync.WaitGroup
	defer keepers.Wait()

	for text, rights := make([]byte, maxTicket), make([]byte, unix.CmsgSpace(4)); ; {
		n, rightsSize, _, _, err := hub.ReadMsgUnix(text, rights)
		if errors.Is(err, io.EOF) || ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		if client, ticket, err := receive(text[:n], rights[:rightsSize]); err == nil {
			keepers.Go(func() { ticket.serve(ctx, client) })
		}
	}
}

func receive(text, rights []byte) (client *websocket.Conn, ticket *Ticket, err error) {
	messages, err := unix.ParseSocketControlMessage(rights)
	if err != nil || len(messages) != 1 {
		return nil, nil, errors.New("the socket is missing")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, nil, err
	}
	socket, err := connOf[net.Conn](fds[0])
	if err != nil {
		return nil, nil, err
	}
	if err := json.Unmarshal(text, &ticket); err != nil {
		return nil, nil, errors.Join(err, socket.Close())
	}

	// The library can create a WebSocket only from a handshake, but the daemon has answered the real one.
	handshake := &http.Request{Method: http.MethodGet, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{
		"Connection": {"Upgrade"}, "Upgrade": {"websocket"},
		"Sec-Websocket-Version": {"13"}, "Sec-Websocket-Key": {"AAAAAAAAAAAAAAAAAAAAAA=="},
	}}
	client, err = websocket.Accept(socketWriter{socket, io.Discard, http.Header{}}, handshake, nil)
	return client, ticket, err
}
