package service

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// The socket of the system service, and the group that may connect to it.
const (
	SystemSocket = "/run/langbox.sock"
	Group        = "langbox"
)

// responseTimeout allows for the daemon to start, and is less than the 30 s that LangBot waits.
const responseTimeout = 25 * time.Second

// ErrAbsent reports that nothing listens on the socket.
var ErrAbsent = errors.New("no langbox service is listening")

var errClosed = errors.New("the service closed the connection")

// A Socket is the path at which to reach a daemon.
type Socket string

// FindSocket returns the socket of this user's own service if it exists, and otherwise [SystemSocket].
func FindSocket() Socket {
	own := fmt.Sprintf("/run/user/%d/langbox.sock", os.Geteuid())
	if _, err := os.Stat(own); err == nil {
		return Socket(own)
	}
	return SystemSocket
}

func (s Socket) dial() (*net.UnixConn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: string(s)})
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%w on %s", ErrAbsent, s)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w: add this user to the group with `sudo usermod -aG %s USER`, and log in again", err, Group)
	}
	return conn, err
}

func (s Socket) errNoAnswer(err error) error {
	return fmt.Errorf("the service on %s did not answer: %w; see `journalctl -u langbox`", s, err)
}

func refusal(response *http.Response) error {
	switch response.StatusCode {
	case http.StatusNotFound:
		return errors.New("the service is older than this program: run `sudo systemctl restart langbox`")
	case http.StatusRequestHeaderFieldsTooLarge:
		return errors.New("the arguments exceed 64 KiB: pass the text on standard input")
	}
	reason, _ := io.ReadAll(response.Body)
	return daemonError(string(reason))
}

// daemonError keeps a session id in the daemon's text from forging a line.
func daemonError(text string) error {
	return errors.New(strings.ReplaceAll(strings.TrimSpace(text), "\n", `\n`))
}

// roundTrip sends one request on a new connection. It returns a refusal as an error.
func (s Socket) roundTrip(ctx context.Context, method, target string, body []byte) (*Bridge, *http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://langbox"+target, bytes.NewReader(body))
	if err != nil {
		return nil, nil, err
	}
	conn, err := s.dial()
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, responseTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	b := &Bridge{conn: conn, in: bufio.NewReader(conn)}
	_ = request.Write(conn) // The daemon may refuse before it reads, and its response explains more than a write error.
	response, err := http.ReadResponse(b.in, request)
	if err != nil {
		err = s.errNoAnswer(errors.Join(ctx.Err(), err))
	} else if response.StatusCode >= http.StatusMultipleChoices {
		err = refusal(response)
	}
	if err != nil {
		_ = conn.Close()
		return nil, nil, err
	}
	return b, response, nil
}

func (s Socket) call(ctx context.Context, method, target string, result any) error {
	b, response, err := s.roundTrip(ctx, method, target, nil)
	if err != nil {
		return err
	}
	defer b.conn.Close()
	defer response.Body.Close()
	if result == nil {
		return nil
	}
	return json.NewDecoder(response.Body).Decode(result)
}

// Sessions lists the sessions that this user may see.
func (s Socket) Sessions(ctx context.Context) (sessions []Session, err error) {
	err = s.call(ctx, http.MethodGet, pathSessions, &sessions)
	return sessions, err
}

// AllSessions is [Socket.Sessions], with the sessions and managed processes that have ended recently.
func (s Socket) AllSessions(ctx context.Context) (sessions []Session, err error) {
	err = s.call(ctx, http.MethodGet, pathSessions+"?all=1", &sessions)
	return sessions, err
}

// Kill ends a session, named by its sandbox or its id, or only one of its managed processes. A unique prefix stands for an id.
func (s Socket) Kill(ctx context.Context, name, process string) error {
	return s.call(ctx, http.MethodDelete, pathSessions+"?"+url.Values{"name": {name}, "process": {process}}.Encode(), nil)
}

// Health returns the daemon's health. With socket activation, the call starts the daemon.
func (s Socket) Health(ctx context.Context) (health Health, err error) {
	err = s.call(ctx, http.MethodGet, pathHealth, &health)
	return health, err
}

// A Bridge is an open control connection.
type Bridge struct {
	Port    int   // of the relays
	PortErr error // why there is no relay port

	conn *net.UnixConn
	in   *bufio.Reader
}

// Bridge opens a control connection.
func (s Socket) Bridge(ctx context.Context, hello *Hello) (*Bridge, error) {
	body, err := json.Marshal(hello)
	if err != nil {
		return nil, err
	}
	b, response, err := s.roundTrip(ctx, http.MethodPost, pathBridge, body) //nolint:bodyclose // 101 has none
	if err != nil {
		return nil, err
	}
	if b.Port, err = strconv.Atoi(response.Header.Get(headerPort)); err != nil {
		b.PortErr = errors.New(response.Header.Get(headerPortErr))
	}
	return b, nil
}

// Copy copies in to the daemon and the daemon's replies to out, until in or ctx ends. It
// returns an error if the daemon closes the connection first.
func (b *Bridge) Copy(ctx context.Context, in io.Reader, out io.Writer) error {
	defer b.conn.Close()
	defer context.AfterFunc(ctx, func() { _ = b.conn.Close() })()
	inputEnded := make(chan struct{})
	go func() { // Copy does not wait for this goroutine, because a read from a pipe cannot be cancelled.
		if _, err := io.Copy(b.conn, in); err == nil {
			close(inputEnded)
		}
		_ = b.conn.CloseWrite()
	}()
	_, err := io.Copy(out, b.in)
	select {
	case <-inputEnded:
		return nil
	case <-ctx.Done():
		return nil
	default:
		return errors.Join(errClosed, err)
	}
}
