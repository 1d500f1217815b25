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
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/coder/websocket"
	"golang.org/x/net/netutil"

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

const (
	minTokenLength = 32
	maxConnections = 2048
)

var instanceForm = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$`)

// Credentials are what a principal's connections must present.
type Credentials struct {
	Token    string // "" asks for none
	Instance string // "" lets the first control connection pin it
}

// Validate reports whether the credentials have a usable form.
func (c Credentials) Validate() error {
	if c.Token != "" && (len(c.Token) < minTokenLength || strings.ContainsFunc(c.Token, unicode.IsSpace)) {
		return errors.New("LANGBOT_BOX_CONTROL_TOKEN must have at least 32 characters and no white space")
	}
	if c.Instance != "" && !instanceForm.MatchString(c.Instance) {
		return errors.New("LANGBOT_BOX_TRUSTED_INSTANCE_UUID must match " + instanceForm.String())
	}
	return nil
}

// A Server serves one principal, over any number of connections.
type Server struct {
	principal *runtime.Principal
	idleTTL   time.Duration
	log       *slog.Logger
	token     string

	mu       sync.Mutex
	instance string // guarded by mu
}

// NewServer returns the server of a principal of r.
func NewServer(r *runtime.Runtime, principal *runtime.Principal, credentials Credentials) *Server {
	return &Server{principal: principal, idleTTL: r.IdleTTL, log: r.Log, token: credentials.Token, instance: credentials.Instance}
}

// ServeStdio takes control from a pair of pipes, and returns when in ends.
func (s *Server) ServeStdio(ctx context.Context, in io.Reader, out io.Writer) error {
	err := s.control(ctx, wire.Stdio(in, out))
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// ServeTCP serves control, relays and probes until ctx ends.
func (s *Server) ServeTCP(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /rpc/ws", s.serveControl)
	mux.HandleFunc("GET /v1/sessions/{session}/managed-process/ws", s.serveRelay)
	mux.HandleFunc("GET /v1/sessions/{session}/managed-process/{process}/ws", s.serveRelay)
	mux.HandleFunc("GET /healthz", s.serveHealth)
	mux.HandleFunc("GET /readyz", s.serveReadiness)
	server := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
		BaseContext:       func(net.Listener) context.Context { return ctx },
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(netutil.LimitListener(listener, maxConnections)); ctx.Err() == nil {
		return err
	}
	return nil
}

func (s *Server) serveControl(w http.ResponseWriter, r *http.Request) {
	if !s.authenticate(r, strings.EqualFold(r.Header.Get("Upgrade"), "websocket")) {
		unauthorized(w)
		return
	}
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return // Accept has answered
	}
	defer conn.CloseNow()
	s.log.Info("control connection opened", "from", r.RemoteAddr)
	err = s.control(r.Context(), wire.WebSocket(conn))
	s.log.Info("control connection closed", "from", r.RemoteAddr, "reason", err)
}

// authenticate checks a handshake. With pin, an instance that passes becomes the trusted one if there is none yet.
func (s *Server) authenticate(r *http.Request, pin bool) bool {
	if origin := r.Header.Get("Origin"); origin != "" {
		if page, err := url.Parse(origin); err != nil || !strings.EqualFold(page.Host, r.Host) {
			return false
		}
	}
	// Hashing first hides the token's length too.
	want, got := sha256.Sum256([]byte(s.token)), sha256.Sum256([]byte(strings.TrimSpace(r.Header.Get(headerToken))))
	if s.token != "" && subtle.ConstantTimeCompare(want[:], got[:]) != 1 {
		return false
	}
	instance := strings.TrimSpace(r.Header.Get(headerInstance))
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.instance == "" && pin && instanceForm.MatchString(instance) {
		s.instance = instance
	}
	return instance != "" && instance == s.instance
}

func (s *Server) trustedInstance() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.instance
}

func unauthorized(w http.ResponseWriter) {
	w.WriteHeader(http.StatusUnauthorized)
	_, _ = io.WriteString(w, "Unauthorized")
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has gone
}
