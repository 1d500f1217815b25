//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"

	"github.com/coder/websocket"
)

// channelProtocol starts each message with the number of its stream. Version 5 adds only a way to close one stream.
const channelProtocol = "v4.channel.k8s.io"

// The streams. The API server's own errors come on one more.
const (
	stdinChannel  = 0
	stdoutChannel = 1
)

// An execConn is the standard input and output of a process in a pod.
type execConn struct {
	socket    *websocket.Conn
	message   io.Reader              // the rest of a message of standard output, or nil
	complaint atomic.Pointer[string] // the start of the first text on any other stream
}

// exec starts a process in the sandbox's container.
func (a *api) exec(ctx context.Context, pod string, argv ...string) (*execConn, error) {
	query := url.Values{"container": {sandboxContainer}, "command": argv}
	address := a.server + a.path("pods/"+pod+"/exec?stdin=true&stdout=true&stderr=true&"+query.Encode())
	c := &execConn{}
	return c, retry(ctx, func(ctx context.Context) error {
		server, err := a.endpoint()
		if err != nil {
			return err
		}
		options := &websocket.DialOptions{HTTPClient: a.client, HTTPHeader: server.Header}
		options.Subprotocols = []string{channelProtocol}
		var reply *http.Response
		c.socket, reply, err = websocket.Dial(ctx, address, options) //nolint:bodyclose // the library does
		if err == nil {
			c.socket.SetReadLimit(-1) // no message is held in memory
		} else if reply != nil && reply.StatusCode != http.StatusSwitchingProtocols {
			return server.ReadRefusal(reply)
		}
		return err
	})
}

func (c *execConn) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil && len(p) > 0 {
		if c.message == nil {
			err = c.next()
		} else if n, err = c.message.Read(p); errors.Is(err, io.EOF) {
			c.message, err = nil, nil
		}
	}
	return n, err
}

func (c *execConn) next() error {
	_, message, err := c.socket.Reader(context.Background())
	var channel [1]byte
	if err == nil {
		_, err = io.ReadFull(message, channel[:])
	}
	if err != nil {
		return err
	}
	if channel[0] == stdoutChannel {
		c.message = message
		return nil
	}
	if text, _ := io.ReadAll(io.LimitReader(message, 1000)); len(text) > 0 {
		c.complaint.CompareAndSwap(nil, new(string(text)))
	}
	_, err = io.Copy(io.Discard, message)
	return err
}

func (c *execConn) Write(p []byte) (int, error) {
	message := append([]byte{stdinChannel}, p...)
	if err := c.socket.Write(context.Background(), websocket.MessageBinary, message); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (c *execConn) Close() error { return c.socket.CloseNow() }
