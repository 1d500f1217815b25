//go:build linux

package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"langbox/box"
	"langbox/internal/agent/link"
)

// ErrLost reports that the connection has ended. The sandbox may still be running.
var ErrLost = errors.New("the connection to the sandbox broke")

// A Client is the daemon's end of a connection. Its methods are safe for concurrent use.
type Client struct {
	Greeting
	session *yamux.Session
}

// Connect takes over a byte stream to [Serve]. From then on, the sandbox ends if it has no connection for the
// time linger. The processes of earlier connections are stopped, apart from those with a mark in keep.
func Connect(ctx context.Context, transport io.ReadWriteCloser, linger time.Duration, keep []uint64) (*Client, error) {
	session, err := yamux.Client(conn{transport}, settings(0), nil)
	if err != nil {
		return nil, errors.Join(err, transport.Close())
	}
	c := &Client{session: session}
	got, err := c.call(ctx, &request{Hello: &hello{Linger: linger, Keep: keep}})
	if err == nil && (got.Greeting == nil || got.Greeting.Version != version) {
		err = fmt.Errorf("the agent does not speak version %d of the stream", version)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	c.Greeting = *got.Greeting
	return c, nil
}

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.session.CloseChan() }

// Close ends the connection, and leaves the sandbox waiting for the next one.
func (c *Client) Close() { _ = c.session.Close() } // it returns no error

// Detach ends the connection. The sandbox then waits up to timeout for the next one.
func (c *Client) Detach(ctx context.Context, timeout time.Duration) error {
	defer c.Close()
	_, err := c.call(ctx, &request{Detach: &link.Detach{Timeout: timeout}})
	return err
}

// Reaches reports whether the sandbox can open a TCP connection within timeout.
func (c *Client) Reaches(ctx context.Context, address netip.AddrPort, timeout time.Duration) (bool, error) {
	got, err := c.call(ctx, &request{Dial: &dial{address, timeout}})
	return got.Yes, err
}

// LimitsPIDs reports whether the sandbox's kernel refused a process beyond the limit that [Client.Start] uses.
func (c *Client) LimitsPIDs(ctx context.Context) (bool, error) {
	got, err := c.call(ctx, &request{Fork: true})
	return got.Yes, err
}

// List gives read the entries of directories in the server's own, in the format of [entry].
func (c *Client) List(ctx context.Context, listing Listing, read func(io.Reader) error) error {
	_, err := c.exchange(ctx, &request{List: &listing}, nil, read)
	return err
}

// Apply removes the names in gone, unpacks the tar archive that pack writes, and then is like List.
func (c *Client) Apply(
	ctx context.Context, gone []string, suffix string, pack func(io.Writer) error,
	then Listing, read func(io.Reader) error,
) error {
	_, err := c.exchange(ctx, &request{Apply: &apply{link.Convert[[]byte](gone), suffix, then}}, pack, read)
	return err
}

// Fetch gives read a tar archive of those of the named files and links that can be read.
func (c *Client) Fetch(ctx context.Context, names []string, read func(io.Reader) error) error {
	_, err := c.exchange(ctx, &request{Fetch: &fetch{link.Convert[[]byte](names)}}, nil, read)
	return err
}

func (c *Client) call(ctx context.Context, r *request) (reply, error) {
	return c.exchange(ctx, r, nil, nil)
}

// exchange makes one call. write and read, if not nil, handle the bytes after the request and after the reply.
func (c *Client) exchange(
	ctx context.Context, r *request, write func(io.Writer) error, read func(io.Reader) error,
) (got reply, err error) {
	s, err := c.open(ctx, r)
	if err != nil {
		return got, err
	}
	defer reset(s)
	defer context.AfterFunc(ctx, func() { reset(s) })()
	if write != nil {
		if err = write(s); err == nil {
			err = s.CloseWrite()
		}
	}
	if err == nil {
		got, err = readReply(s)
	}
	if err == nil && read != nil {
		err = read(s)
	}
	return got, c.explain(ctx, err)
}

func (c *Client) open(ctx context.Context, r *request) (*yamux.Stream, error) {
	s, err := c.session.OpenStream(ctx)
	if err != nil {
		return nil, c.explain(ctx, err)
	}
	defer context.AfterFunc(ctx, func() { reset(s) })()
	if err := send(s, r); err != nil {
		reset(s)
		return nil, c.explain(ctx, err)
	}
	return s, nil
}

// reset frees streams at both ends, in whatever state they are.
func reset(streams ...*yamux.Stream) {
	for _, s := range streams {
		_ = s.Reset() // it returns no error
	}
}

func (c *Client) explain(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case c.session.IsClosed():
		return ErrLost
	}
	return cmp.Or(context.Cause(ctx), err)
}

func readReply(r io.Reader) (got reply, err error) {
	switch err := receive(r, maxReply, &got); {
	case err != nil:
		return reply{}, err
	case got.BadDir:
		return got, box.ErrInvalid.Errorf("%w: %.1000q", link.ErrBadDir, got.Error)
	case got.Full:
		return got, box.ErrCapacity.Errorf("the session has reached its limit of processes and threads (pids_limit)")
	case got.Error != "":
		return got, fmt.Errorf("the agent says %.1000q", got.Error)
	}
	return got, nil
}
