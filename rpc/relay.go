package rpc

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/rpc/wire"
	"langbox/runtime"
	"langbox/runtime/managed"
)

const (
	pingInterval  = 30 * time.Second
	pongPatience  = time.Minute
	closePatience = 500 * time.Millisecond
)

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
	var kept *keptSocket
	if socket, ok := r.Context().Value(http.LocalAddrContextKey).(tcpAddr); ok && neverAttachesAgain(r) {
		kept = keep(s.runtime, process, socket.conn)
	}
	relay(conn, process.Attach, kept)()
}

// relay attaches a WebSocket to a process, and returns what joins them until either ends.
// Kept may be nil.
func relay(conn *websocket.Conn, attach func(context.Context, func([]byte) error) (*managed.Attachment, error), kept *keptSocket) (run func()) {
	// Ending the context of a read or write cuts the connection, so it ends only once a close frame has had its chance.
	uncut, cut := context.WithCancel(context.Background())
	conn.SetReadLimit(wire.MaxMessage)
	attachment, err := attach(context.Background(), func(line []byte) error { return conn.Write(uncut, websocket.MessageText, line) })
	return func() {
		status := websocket.StatusTryAgainLater
		if err == nil {
			status, err = websocket.StatusNormalClosure, carry(uncut, conn, attachment)
		}
		timer := time.AfterFunc(closePatience, cut)
		if errors.Is(err, managed.ErrSuspended) {
			if status = websocket.StatusServiceRestart; kept != nil {
				_ = kept.SetReadDeadline(time.Now()) // what the client says from now on is for the next daemon
				return                               // with no word, and with time for a message on its way out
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
	if errors.Is(err, managed.ErrExited) || errors.Is(err, managed.ErrSuspended) || box.ClassOf(err) != "" {
		return err.Error()
	}
	return ""
}

// carry returns why the attachment has ended.
func carry(ctx context.Context, conn *websocket.Conn, attachment *managed.Attachment) error {
	go func() {
		defer attachment.Close()
		for {
			_, message, err := conn.Read(ctx)
			if err != nil || attachment.Send(message) != nil {
				return
			}
		}
	}()
	keepAlive(attachment.Context(), conn)
	attachment.Close()
	return context.Cause(attachment.Context())
}

// keepAlive returns when ctx ends or the client stops answering, so that a dead one frees the process.
func keepAlive(ctx context.Context, conn *websocket.Conn) {
	ticker := time.NewTicker(pingInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		patience, cancel := context.WithTimeout(ctx, pongPatience)
		err := conn.Ping(patience)
		cancel()
		if err != nil {
			return
		}
	}
}
