package service

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"

	"langbox/box"
	"langbox/internal/jsonscan"
	"langbox/internal/loose"
	"langbox/runtime"
	"langbox/runtime/config"
)

// A bridge's request is answered with 101, and LangBot's stdio protocol follows.
const (
	upgraded      = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: langbot-stdio\r\n"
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

// Bridge copies in to the daemon and the daemon's replies to out, until in or ctx ends.
// It returns an error if the daemon closes the connection first.
func (s Socket) Bridge(ctx context.Context, hello *Hello, in io.Reader, out io.Writer, log *slog.Logger) error {
	body, err := json.Marshal(hello)
	if err != nil {
		return err
	}
	response, err := s.send(ctx, http.MethodPost, address(pathBridge, nil), body) //nolint:bodyclose // see defer
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if why := response.Header.Get(headerPortErr); why != "" {
		log.Warn(NoRelayPort, "error", why)
	}
	log.Info("bridged to the service", "socket", s, "port", response.Header.Get(headerPort))

	ctx, inputEnded := context.WithCancel(ctx)
	defer inputEnded()
	go func() { // Nothing waits for this copy, because a read from a pipe cannot be cancelled.
		conn := response.Body.(stream).WriteCloser.(*net.UnixConn)
		if _, err := io.Copy(conn, in); err == nil {
			inputEnded()
		}
		_ = conn.CloseWrite()
	}()
	if _, err := io.Copy(out, response.Body); ctx.Err() == nil {
		return errors.Join(errClosed, err)
	}
	return nil
}

func (r *Registry) serveBridge(w http.ResponseWriter, request *http.Request, user box.User) error {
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
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		r.detach(attached.entry)
		return err
	}
	defer conn.Close()
	defer r.detach(attached.entry) // This runs before Close, so that the port is free when the bridge exits.
	defer context.AfterFunc(attached.entry.ctx, func() { _ = conn.Close() })()

	log := r.runtime.Log.With("uid", user.UID, "instance", hello.Instance)
	relay := fmt.Sprintf("%s: %d", headerPort, attached.port)
	if attached.portErr != nil {
		relay = headerPortErr + ": " + strings.ReplaceAll(attached.portErr.Error(), "\n", " ")
		log.Warn(NoRelayPort, "error", attached.portErr)
	}
	log.Info("bridge opened", "workdir", hello.Workdir, "port", attached.port)
	if _, err = io.WriteString(conn, upgraded+relay+"\r\n\r\n"); err == nil {
		early := io.LimitReader(buffered, int64(buffered.Reader.Buffered()))
		err = attached.server.ServeStdio(attached.entry.ctx, io.MultiReader(early, conn), conn)
	}
	log.Info("bridge closed", "error", err)
	return nil
}
