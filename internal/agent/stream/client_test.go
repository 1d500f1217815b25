//go:build linux

package stream

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"langbox/box"
	"langbox/internal/expect"
)

// connectTo returns a client whose server greets it, and then answers every request with respond.
func connectTo(t *testing.T, respond func(*yamux.Stream, *request)) (*Client, *yamux.Session) {
	near, far := net.Pipe()
	server, err := yamux.Server(far, settings(maxCalls), nil)
	expect.NoError(t, err)
	go func() {
		for {
			call, err := server.AcceptStream()
			if err != nil {
				return
			}
			go func() {
				defer call.Close()
				if r := new(request); receive(call, maxRequest, r) == nil && r.Hello == nil {
					respond(call, r)
				} else {
					_ = send(call, reply{Greeting: greeting()})
				}
			}()
		}
	}()
	client, err := Connect(t.Context(), near, time.Minute, nil)
	expect.NoError(t, err)
	t.Cleanup(client.Close)
	return client, server
}

func TestAServerCannotOpenAStreamOrSendAHugeReply(t *testing.T) {
	client, server := connectTo(t, func(call *yamux.Stream, _ *request) {
		_, _ = call.Write([]byte{0xff, 0xff, 0xff, 0xff})
	})
	_, err := client.LimitsPIDs(t.Context())
	expect.Mentions(t, err, "exceeds the limit")
	unasked, err := server.OpenStream(t.Context())
	expect.NoError(t, err)
	if _, err := unasked.Read(make([]byte, 1)); !errors.Is(err, yamux.ErrStreamReset) {
		t.Errorf("a stream from the server gave %v", err)
	}
}

func TestUnreadOutputIsBoundedAndBlocksNoOtherCall(t *testing.T) {
	accepted := make(chan int)
	client, _ := connectTo(t, func(call *yamux.Stream, r *request) {
		switch {
		case r.Pipe != nil && *r.Pipe == 1:
			_ = call.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
			n, _ := call.Write(make([]byte, 8*maxWindow))
			accepted <- n
		case r.Pipe == nil:
			_ = send(call, reply{Yes: true})
			_, _ = io.Copy(io.Discard, call)
		}
	})
	_, err := client.Start(t.Context(), &box.Command{}, nil, 1)
	expect.NoError(t, err)
	if n := <-accepted; n > maxWindow {
		t.Errorf("the client took %d bytes that nobody reads", n)
	}
	yes, err := client.LimitsPIDs(t.Context())
	expect.Equal(t, "another call", []any{yes, err}, []any{true, nil})
}

// FuzzReplies has a server answer a start with any bytes. The process must then end.
func FuzzReplies(f *testing.F) {
	f.Add("\x00\x00\x00\x02{}\x00\x00\x00\x15" + `{"exited":{"code":3}}`)
	f.Add("\x00\x00\x00\x02{}\x00\x00\x00\x04null")
	f.Add("\x00\x00\x00\x0d" + `{"full":true}`)
	f.Fuzz(func(t *testing.T, replies string) {
		client, _ := connectTo(t, func(call *yamux.Stream, _ *request) { _, _ = io.WriteString(call, replies) })
		if process, err := client.Start(t.Context(), &box.Command{}, nil, 1); err == nil {
			defer process.Release()
			if _, err := process.Wait(); err != nil && !errors.Is(err, ErrLost) {
				t.Errorf("Wait gave %v", err)
			}
		}
	})
}
