package service

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/internal/jsonscan"
	"langbox/internal/loose"
	"langbox/rpc/keeper"
	"langbox/rpc/wire"
	"langbox/runtime"
	"langbox/runtime/config"
)

// A bridge's request is answered with 101, and one of these headers.
const (
	headerPort    = "Langbox-Relay-Port"
	headerPortErr = "Langbox-Relay-Error"

	maxHello = 2 << 20
)

// NoRelayPort is the warning for a LangBot whose relay port cannot be opened.
const NoRelayPort = "cannot open the relay port, so stdio MCP servers will not work"

// A Hello is a bridge's description of its LangBot. It has no user, because the kernel reports the user.
type Hello struct {
	Workdir   string          `json:"workdir"`
	Env       []string        `json:"env"`
	Instance  string          `json:"instance"`
	Token     string          `json:"token"`
	RelayPort uint16          `json:"relay_port"`
	Config    config.Sections `json:"config"`
}

// Bridge is the keeper of LangBot's standard streams. It returns when in or ctx ends, and
// with an error if the service closes the connection for good.
func (s Socket) Bridge(ctx context.Context, hello *Hello, in io.Reader, out io.Writer, log *slog.Logger) error {
	body, err := json.Marshal(hello)
	if err != nil {
		return err
	}
	options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: withBody{s, body}}}
	joined := false
	join := func(ctx context.Context, again bool) (*websocket.Conn, error) {
		conn, response, err := websocket.Dial(ctx, address(pathBridge, nil), options) //nolint:bodyclose // the library does
		if failed, ok := errors.AsType[*url.Error](err); ok {
			err = failed.Err
		}
		if err != nil && again {
			return nil, fmt.Errorf("%w: %w", keeper.ErrAway, err)
		}
		if err != nil {
			return nil, err
		}
		if why := response.Header.Get(headerPortErr); why != "" {
			log.Warn(NoRelayPort, "error", why)
		}
		log.Info("bridged to the service", "socket", s, "port", response.Header.Get(headerPort))
		joined = true
		return conn, nil
	}

	k := &keeper.Keeper{Client: wire.Stdio(in, out), Protocol: keeper.Control, Join: join}
	if err = k.Serve(ctx); err != nil && joined {
		return fmt.Errorf("%w: %v", errClosed, err) //nolint:errorlint // ErrAbsent would start a daemon here
	}
	return err
}

// withBody sends a body with a WebSocket's handshake, because LangBot's config can be too long for a header.
type withBody struct {
	socket Socket
	body   []byte
}

func (w withBody) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Body, request.ContentLength = io.NopCloser(bytes.NewReader(w.body)), int64(len(w.body))
	return w.socket.RoundTrip(request)
}

func (r *Registry) serveBridge(w http.ResponseWriter, request *http.Request, user box.User) error {
	if r.Keepers.Leaving() {
		return errRestarting
	}
	if self := box.CurrentUser(); os.Geteuid() != 0 {
		if user.UID != self.UID {
			return box.ErrForbidden.Errorf("this daemon runs as user %d, and cannot act as root", self.UID)
		}
		user = self // A daemon that is not root cannot change its groups either.
	}
	var hello Hello
	body, err := io.ReadAll(http.MaxBytesReader(w, request.Body, maxHello))
	if err != nil || jsonscan.CheckEntries(body, loose.MaxEntries) != nil || json.Unmarshal(body, &hello) != nil {
		return box.ErrInvalid.Errorf("a bridge must begin with a JSON object of at most %d bytes and %d entries",
			maxHello, loose.MaxEntries)
	}

	attached, err := r.attach(client{
		Identity: runtime.Identity{User: user, Workdir: hello.Workdir, Env: hello.Env},
		Instance: hello.Instance, Token: hello.Token, RelayPort: hello.RelayPort,
	}, func(identity runtime.Identity) *runtime.Principal {
		return r.runtime.NewPrincipal(identity, hello.Config)
	})
	if err != nil {
		return err
	}

	log := r.runtime.Log.With("uid", user.UID, "instance", hello.Instance)
	if attached.portErr == nil {
		w.Header().Set(headerPort, fmt.Sprint(attached.port))
	} else {
		w.Header().Set(headerPortErr, strings.ReplaceAll(attached.portErr.Error(), "\n", " "))
		log.Warn(NoRelayPort, "error", attached.portErr)
	}
	log.Info("bridge opened", "workdir", hello.Workdir, "port", attached.port)
	conn, err := websocket.Accept(w, request, nil)
	if err == nil {
		link := r.Keepers.Link(conn, true)
		defer link.Release()
		err = attached.server.ServeLink(attached.entry.ctx, link)
	}
	r.detach(attached.entry) // This comes before the release, so that the port is free when the bridge exits.
	log.Info("bridge closed", "error", err)
	return nil
}
