package rpc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/runtime"
	"langbox/runtime/relay"
)

const (
	pingInterval = 30 * time.Second
	pongTimeout  = time.Minute
	closeTimeout = 500 * time.Millisecond
)

func (s *Server) serveRelay(w http.ResponseWriter, r *http.Request) {
	generation, err := strconv.Atoi(strings.TrimSpace(r.Header.Get(headerGeneration)))
	if err != nil || !s.Admits(r) {
		Refuse(s.runtime, w)
		return
	}
	workspaceID := strings.TrimSpace(r.Header.Get(headerWorkspace))
	scope := runtime.Scope{Instance: s.trustedInstance(), Workspace: workspaceID, Generation: generation}
	id := cmp.Or(r.PathValue("process"), defaultProcess)
	process, err := s.principal.FindProcess(scope, r.PathValue("session"), id)
	if errors.Is(err, box.ErrForbidden) {
		Refuse(s.runtime, w)
		return
	}
	if err != nil {
		body := field("error", map[string]string{"code": exception(err), "message": err.Error()})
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
	carry(conn, process, false, kept, s.log.With("path", r.URL.Path))
}

// carry attaches a WebSocket to a process, and copies messages until either side ends. kept may be nil.
func carry(conn *websocket.Conn, process *relay.Process, resumed bool, kept *storedSocket, log *slog.Logger) {
	// Cancelling a read or a write closes the connection, so this context ends
	// only after the close frame has had time to go out.
	ctx, cancel := context.WithCancel(context.Background())
	conn.SetReadLimit(-1) // The library's own limit would close the connection.
	status := websocket.StatusTryAgainLater
	attachment, err := process.Attach(resumed, func(line []byte) error {
		return conn.Write(ctx, websocket.MessageText, line)
	})
	if err == nil {
		go copyMessages(ctx, conn, attachment, log)
		keepAlive(attachment.Context(), conn)
		attachment.Close()
		status, err = websocket.StatusNormalClosure, context.Cause(attachment.Context())
	}

	timer := time.AfterFunc(closeTimeout, cancel)
	reason := ""
	switch suspended := errors.Is(err, relay.ErrSuspended); {
	case suspended && kept != nil:
		// The next daemon reads the client's further messages.
		// No close frame is sent, and a write in progress has time to finish.
		_ = kept.SetReadDeadline(time.Now())
		return
	case suspended:
		status, reason = websocket.StatusServiceRestart, err.Error()
	case errors.Is(err, relay.ErrExited) || box.ClassOf(err) != "":
		reason = err.Error()
	}
	_ = conn.Close(status, reason)
	timer.Reset(0)
	if kept != nil {
		kept.release()
	}
}

// copyMessages passes the client's messages to the process.
func copyMessages(ctx context.Context, conn *websocket.Conn, attachment *relay.Attachment, log *slog.Logger) {
	defer attachment.Close()
	for {
		_, message, err := conn.Reader(ctx)
		if err != nil {
			return
		}
		if err := attachment.Send(message); errors.Is(err, relay.ErrOversized) {
			log.Warn("relay message skipped", "error", err)
		} else if err != nil {
			return
		}
	}
}

// keepAlive returns when ctx ends or the client stops answering pings, so that a dead client does not block the next.
func keepAlive(ctx context.Context, conn *websocket.Conn) {
	for proc.Sleep(ctx, pingInterval) {
		pingCtx, cancel := context.WithTimeout(ctx, pongTimeout)
		err := conn.Ping(pingCtx)
		cancel()
		if err != nil {
			return
		}
	}
}
