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
	if err != nil || !s.authenticate(r, false) {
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
	conn.SetReadLimit(wire.MaxMessage)
	relay(r.Context(), conn, process)
}

// relay joins a WebSocket to a process until either ends.
func relay(ctx context.Context, conn *websocket.Conn, process *managed.Process) {
	// Ending the context of a read or write cuts the connection, so it ends only once a close frame has had its chance.
	uncut, cut := context.WithCancel(context.WithoutCancel(ctx))
	defer cut()
	attachment, err := process.Attach(ctx, func(line []byte) error { return conn.Write(uncut, websocket.MessageText, line) })
	if err != nil {
		_ = conn.Close(websocket.StatusTryAgainLater, err.Error())
		return
	}
	go func() {
		defer attachment.Close()
		for {
			_, message, err := conn.Read(uncut)
			if err != nil || attachment.Send(message) != nil {
				return
			}
		}
	}()
	keepAlive(attachment.Context(), conn)
	attachment.Close()
	reason := ""
	if errors.Is(context.Cause(attachment.Context()), managed.ErrExited) {
		reason = managed.ErrExited.Error()
	}
	defer time.AfterFunc(closePatience, cut).Stop()
	_ = conn.Close(websocket.StatusNormalClosure, reason)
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
