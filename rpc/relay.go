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
	"langbox/rpc/keeper"
	"langbox/runtime"
	"langbox/runtime/relay"
)

func (s *Server) serveRelay(w http.ResponseWriter, r *http.Request) {
	// After a restart, a relay may come before the control connection is back.
	if s.trustedInstance() == "" && (isKeeper(r) || s.principal.Counts().Sessions > 0 && s.authenticate(r)) {
		s.instance.CompareAndSwap("", instanceOf(r))
	}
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
	conn, err := accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"mcp"}})
	if err != nil {
		return // Accept has answered
	}
	if !s.keep(conn, r, true) {
		link := s.Keepers.Link(conn, isKeeper(r))
		defer link.Release()
		carry(link, process, isKeeper(r) && r.Header.Get(keeper.HeaderResumed) != "", s.log.With("path", r.URL.Path))
	}
}

// carry attaches a WebSocket to a process, and copies messages until either side ends.
func carry(conn *keeper.Link, process *relay.Process, resumed bool, log *slog.Logger) {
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
		keeper.KeepAlive(attachment.Context(), conn.Conn)
		attachment.Close()
		status, err = websocket.StatusNormalClosure, context.Cause(attachment.Context())
	}

	defer time.AfterFunc(keeper.CloseTimeout, cancel).Reset(0)
	reason := ""
	switch {
	case errors.Is(err, relay.ErrSuspended):
		status, reason = websocket.StatusServiceRestart, err.Error()
	case errors.Is(err, relay.ErrExited) || box.ClassOf(err) != "":
		reason = err.Error()
	}
	_ = conn.Close(status, reason)
}

// copyMessages passes the client's messages to the process.
func copyMessages(ctx context.Context, conn *keeper.Link, attachment *relay.Attachment, log *slog.Logger) {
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
