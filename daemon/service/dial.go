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
	"strings"
	"syscall"
	"time"

	"langbox/rpc/keeper"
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

// FindSocket returns path if it is set, or else the socket of this user's own service, or else [SystemSocket].
func FindSocket(path string) Socket {
	if path != "" {
		return Socket(path)
	}
	own := fmt.Sprintf("/run/user/%d/langbox.sock", os.Geteuid())
	if _, err := os.Stat(own); err == nil {
		return Socket(own)
	}
	return SystemSocket
}

// A stream is the body of a response. After an upgrade, it also carries what the client writes.
type stream struct {
	io.Reader
	io.WriteCloser
}

// RoundTrip sends one request on a new connection, which lasts until the body is closed or the request's context
// ends. It returns a refusal as an error. [http.Transport] would lose a refusal that comes before the request is sent.
func (s Socket) RoundTrip(request *http.Request) (*http.Response, error) {
	conn, err := net.Dial("unix", string(s))
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED):
		return nil, fmt.Errorf("%w on %s", ErrAbsent, s)
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("%w: add this user to the group with `sudo usermod -aG %s USER`, and log in again", err, Group)
	case err != nil:
		return nil, err
	}
	context.AfterFunc(request.Context(), func() { _ = conn.Close() })

	_ = conn.SetDeadline(time.Now().Add(responseTimeout))
	_ = request.Write(conn) // The daemon may refuse before it reads, and its response explains more than a write error.
	in := bufio.NewReader(conn)
	response, err := http.ReadResponse(in, request)
	if err != nil {
		err = fmt.Errorf("the service on %s did not answer: %w; see `journalctl -u langbox`", s, err)
	} else if response.StatusCode >= http.StatusMultipleChoices {
		err = refusal(response)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}

	_ = conn.SetDeadline(time.Time{})
	body := stream{response.Body, conn}
	if response.StatusCode == http.StatusSwitchingProtocols {
		body.Reader = in
	}
	response.Body = body
	return response, nil
}

func refusal(response *http.Response) error {
	switch response.StatusCode {
	case http.StatusServiceUnavailable:
		return keeper.ErrAway
	case http.StatusNotFound, http.StatusMethodNotAllowed:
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

func address(path string, query url.Values) string {
	return "http://langbox" + path + "?" + query.Encode()
}

func (s Socket) send(ctx context.Context, method, address string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	return s.RoundTrip(request)
}

func (s Socket) call(ctx context.Context, method, address string, result any) error {
	response, err := s.send(ctx, method, address, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if result == nil {
		return nil
	}
	return json.NewDecoder(response.Body).Decode(result)
}

// Sessions lists the sessions that this user may see. all adds the sessions and processes that have ended recently.
func (s Socket) Sessions(ctx context.Context, all bool) (sessions []Session, err error) {
	query := url.Values{}
	if all {
		query.Set("all", "1")
	}
	err = s.call(ctx, http.MethodGet, address(pathSessions, query), &sessions)
	return sessions, err
}

// Kill ends a session, named by its sandbox or its id, or only one of its managed processes.
// A unique prefix stands for an id.
func (s Socket) Kill(ctx context.Context, name, process string) error {
	return s.call(ctx, http.MethodDelete, address(pathSessions, url.Values{"name": {name}, "process": {process}}), nil)
}

// Upgrade installs the package of a running MCP server again.
func (s Socket) Upgrade(ctx context.Context, name string) error {
	return s.call(ctx, http.MethodPost, address(pathUpgrade, url.Values{"name": {name}}), nil)
}

// Stores returns a store for each LangBot that the user may see.
func (s Socket) Stores(ctx context.Context) (stores []Store, err error) {
	err = s.call(ctx, http.MethodGet, address(pathStores, nil), &stores)
	return stores, err
}

// Health returns the daemon's health. With socket activation, the call starts the daemon.
func (s Socket) Health(ctx context.Context) (health Health, err error) {
	err = s.call(ctx, http.MethodGet, address(pathHealth, nil), &health)
	return health, err
}
