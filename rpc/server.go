// Package rpc serves LangBot: it authenticates, decodes actions for package
// runtime, relays managed processes, and answers probes.
package rpc

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/coder/websocket"
	"golang.org/x/time/rate"

	"langbox/box"
	"langbox/rpc/keeper"
	"langbox/rpc/wire"
	"langbox/runtime"
)

// The handshake's headers.
const (
	headerInstance   = "X-LangBot-Instance-Id"
	headerToken      = "X-LangBot-Box-Control-Token"
	headerWorkspace  = "X-LangBot-Workspace-Id"
	headerGeneration = "X-LangBot-Placement-Generation"
)

const minTokenLength = 32

var instanceForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$`)

// Credentials are what a client must send to connect as a principal.
type Credentials struct {
	Token    string // if empty, the user of a local client is checked instead
	Instance string // if empty, the first control connection sets the instance
}

// Validate reports whether the credentials have a usable form.
func (c Credentials) Validate() error {
	if c.Token != "" && (len(c.Token) < minTokenLength || strings.ContainsFunc(c.Token, unicode.IsSpace)) {
		return errors.New("the token (LANGBOT_BOX_CONTROL_TOKEN) must have at least 32 characters and no white space")
	}
	if c.Instance != "" && !instanceForm.MatchString(c.Instance) {
		return errors.New("LANGBOT_BOX_TRUSTED_INSTANCE_UUID must match " + instanceForm.String())
	}
	return nil
}

// A Server serves one principal, over any number of connections.
type Server struct {
	// HoldRelayPort opens the port that the client dials for relays, unless langbox has that port already.
	// It is nil if relays use the port of the control connection.
	HoldRelayPort func() error

	Keepers *keeper.Hub
	Key     string // tells the next daemon which of its servers a keeper wants

	runtime   *runtime.Runtime
	principal *runtime.Principal
	log       *slog.Logger
	token     string
	instance  atomic.Value   // a string, which is empty until the instance is pinned
	refusals  rate.Sometimes // keeps another user from filling the log
}

// NewServer returns the server of a principal of r.
func NewServer(r *runtime.Runtime, principal *runtime.Principal, credentials Credentials) *Server {
	s := &Server{runtime: r, principal: principal, log: r.Log, token: credentials.Token, Keepers: &keeper.Hub{}}
	s.refusals.Interval = time.Minute
	s.instance.Store(credentials.Instance)
	return s
}

// ServeStdio serves a control connection on a pair of pipes, and returns when in ends.
func (s *Server) ServeStdio(ctx context.Context, in io.Reader, out io.Writer) error {
	err := s.control(ctx, wire.Stdio(in, out))
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// Handler serves control, relays and probes.
func (s *Server) Handler() http.Handler {
	mux := s.relayRoutes()
	mux.HandleFunc("GET /rpc/ws", s.serveControl)
	mux.HandleFunc("GET /healthz", s.serveHealth)
	mux.HandleFunc("GET /readyz", s.serveReadiness)
	mux.HandleFunc("GET /metrics", s.serveMetrics)
	return mux
}

// Relays returns a handler that serves relays, and passes other requests to rest.
func (s *Server) Relays(rest http.Handler) http.Handler {
	mux := s.relayRoutes()
	mux.Handle("/", rest)
	return mux
}

func (s *Server) relayRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/sessions/{session}/managed-process/ws", s.serveRelay)
	mux.HandleFunc("GET /v1/sessions/{session}/managed-process/{process}/ws", s.serveRelay)
	return mux
}

func (s *Server) serveControl(w http.ResponseWriter, r *http.Request) {
	instance, trusted := instanceOf(r), s.trustedInstance()
	if !s.authenticate(r) || !instanceForm.MatchString(instance) || trusted != "" && instance != trusted {
		Refuse(s.runtime, w)
		return
	}
	conn, err := accept(w, r, nil)
	if err != nil {
		return // Accept has answered
	}
	defer conn.CloseNow()
	// Only a complete handshake pins the instance. Another handshake may have completed in the meantime.
	if s.instance.CompareAndSwap("", instance); s.trustedInstance() != instance {
		_ = conn.Close(websocket.StatusPolicyViolation, "another instance is trusted")
		return
	}
	if !isKeeper(r) {
		s.log.Info("control connection opened", "from", r.RemoteAddr)
	}
	if !s.keep(conn, r, false) {
		link := s.Keepers.Link(conn, isKeeper(r))
		defer link.Release()
		s.log.Info("control connection closed", "reason", s.ServeLink(r.Context(), link))
	}
}

// ServeLink serves a control connection until the client leaves or ctx ends.
func (s *Server) ServeLink(ctx context.Context, link *keeper.Link) error {
	defer link.CloseOnShutdown(ctx)()
	// A cancelled read would cut the connection before the close frame is sent.
	return s.control(context.WithoutCancel(ctx), wire.WebSocket(link))
}

// Admits reports whether a request has this server's token and instance.
func (s *Server) Admits(r *http.Request) bool {
	return s.authenticate(r) && instanceOf(r) != "" && instanceOf(r) == s.trustedInstance()
}

func instanceOf(r *http.Request) string { return strings.TrimSpace(r.Header.Get(headerInstance)) }

// authenticate checks the token, or the client's user if there is no token. It refuses a web page from another origin.
func (s *Server) authenticate(r *http.Request) bool {
	if origin := r.Header.Get("Origin"); origin != "" {
		if page, err := url.Parse(origin); err != nil || !strings.EqualFold(page.Host, r.Host) {
			return false
		}
	}
	if s.token != "" || isKeeper(r) {
		return s.isToken(r.Header.Get(headerToken))
	}
	err := s.checkPeer(r)
	if err != nil {
		s.refusals.Do(func() {
			s.log.Warn("connection refused: set LANGBOT_BOX_CONTROL_TOKEN here and in LangBot", "reason", err)
		})
	}
	return err == nil
}

func (s *Server) isToken(given string) bool {
	// Comparing hashes also hides the token's length.
	want, got := sha256.Sum256([]byte(s.token)), sha256.Sum256([]byte(strings.TrimSpace(given)))
	return s.token == "" || subtle.ConstantTimeCompare(want[:], got[:]) == 1
}

func (s *Server) trustedInstance() string { return s.instance.Load().(string) }

// Refuse answers a request that lacks the right credentials, and counts it.
func Refuse(r *runtime.Runtime, w http.ResponseWriter) {
	r.CountRefusal(box.ErrForbidden)
	w.WriteHeader(http.StatusUnauthorized)
	_, _ = io.WriteString(w, "Unauthorized")
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // This fails only if the client has disconnected.
}
