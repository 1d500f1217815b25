package rpc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/rpc/wire"
	"langbox/runtime"
	"langbox/runtime/relay"
)

const (
	pingInterval = 30 * time.Second
	pongTimeout  = time.Minute
	closeTimeout = 500 * time.Millisecond
)

// checkRelayPort must pass before a process is reported as running. After that report,
// LangBot sends its token and its MCP messages to whichever program listens on the port.
func (s *Server) checkRelayPort() error {
	if s.HoldRelayPort == nil {
		return nil
	}
	err := s.HoldRelayPort()
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w; stop the program that has the port, which `sudo ss -ltnp` shows", err)
	}
	if err != nil {
		return box.ErrUnavailable.Errorf("cannot open the relay port, which MCP servers need: %w", err)
	}
	return nil
}

func (s *Server) serveRelay(w http.ResponseWriter, r *http.Request) {
	generation, err := strconv.Atoi(strings.TrimSpace(r.Header.Get(headerGeneration)))
	if err != nil || !s.Admits(r) {
		Refuse(s.runtime, w)
		return
	}
	scope := runtime.Scope{Instance: s.trustedInstance(), Workspace: strings.TrimSpace(r.Header.Get(headerWorkspace)), Generation: generation}
	process, err := s.principal.FindProcess(scope, r.PathValue("session"), cmp.Or(r.PathValue("process"), defaultProcess))
	if errors.Is(err, box.ErrForbidden) {
		Refuse(s.runtime, w)
		return
	}
	if err != nil {
		var body struct {
			Error struct {
				Code    string `json:"code"`
				Message string `json:"message"`
			} `json:"error"`
		}
		body.Error.Code, body.Error.Message = exception(err), err.Error()
		writeJSON(w, http.StatusBadRequest, body)
		return
	}
	conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"mcp"}})
	if err != nil {
		return // Accept has answered
	}
	var kept *storedSocket
	if socket, ok := r.Context().Value(http.LocalAddrContextKey).(tcpAddr); ok && neverReconnects(r) {
		kept = storeSocket(s.runtime, process, socket.conn)
	}
	carry(conn, process.Attach, kept, s.log.With("path", r.URL.Path))()
}

// carry attaches a WebSocket to a process. The returned function copies messages until either side ends. kept may be nil.
func carry(conn *websocket.Conn, attach func(context.Context, func([]byte) error) (*relay.Attachment, error), kept *storedSocket, log *slog.Logger) (run func()) {
	// Cancelling a read or a write closes the connection, so this context ends
	// only after the close frame has had time to go out.
	connCtx, cancelConn := context.WithCancel(context.Background())
	conn.SetReadLimit(-1) // The library's own limit would close the connection.
	attachment, err := attach(context.Background(), func(line []byte) error { return conn.Write(connCtx, websocket.MessageText, line) })
	return func() {
		status := websocket.StatusTryAgainLater
		if err == nil {
			status, err = websocket.StatusNormalClosure, copyMessages(connCtx, conn, attachment, log)
		}
		timer := time.AfterFunc(closeTimeout, cancelConn)
		if errors.Is(err, relay.ErrSuspended) {
			if status = websocket.StatusServiceRestart; kept != nil {
				_ = kept.SetReadDeadline(time.Now()) // The next daemon reads the client's further messages.
				return                               // No close frame is sent, and a write in progress has time to finish.
			}
		}
		_ = conn.Close(status, reasonFor(err))
		timer.Reset(0)
		if kept != nil {
			kept.release()
		}
	}
}

func reasonFor(err error) string {
	if errors.Is(err, relay.ErrExited) || errors.Is(err, relay.ErrSuspended) || box.ClassOf(err) != "" {
		return err.Error()
	}
	return ""
}

// copyMessages passes the client's messages to the process, and returns why the attachment ended.
func copyMessages(ctx context.Context, conn *websocket.Conn, attachment *relay.Attachment, log *slog.Logger) error {
	go func() {
		defer attachment.Close()
		for {
			_, message, err := conn.Reader(ctx)
			if err != nil || send(attachment, message, log) != nil {
				return
			}
		}
	}()
	keepAlive(attachment.Context(), conn)
	attachment.Close()
	return context.Cause(attachment.Context())
}

func send(attachment *relay.Attachment, message io.Reader, log *slog.Logger) error {
	head, err := io.ReadAll(io.LimitReader(message, wire.MaxMessage+1))
	switch {
	case err != nil:
		return err
	case len(head) <= wire.MaxMessage:
		return attachment.Send(head)
	}
	log.Warn("relay message skipped", "error", &wire.OversizedError{})
	return attachment.Refuse(io.MultiReader(bytes.NewReader(head), message), wire.MaxMessage)
}

// keepAlive returns when ctx ends or the client stops answering pings, so that a dead client does not block the next client.
func keepAlive(ctx context.Context, conn *websocket.Conn) {
	ticker := time.NewTicker(pingInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		callCtx, cancel := context.WithTimeout(ctx, pongTimeout)
		err := conn.Ping(callCtx)
		cancel()
		if err != nil {
			return
		}
	}
}
