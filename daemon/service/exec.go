package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"langbox/box"
	"langbox/internal/proc"
)

// An exec is a WebSocket. Its URL describes the command, because a URL keeps bytes that are not UTF-8.

const (
	maxFrame = 128 << 10 // enough for one buffer of io.Copy in base64

	// probeInterval is how often the daemon checks that the client is there. While the command reads no input, no read would tell.
	probeInterval = time.Second
)

// A frame is one message of an exec. At most one of its fields is set.
type frame struct {
	// From the client.
	Stdin  []byte          `json:"stdin,omitempty"`
	EOF    bool            `json:"eof,omitempty"`
	Resize *box.WindowSize `json:"resize,omitempty"`

	// From the daemon.
	Stdout []byte  `json:"stdout,omitempty"`
	Stderr []byte  `json:"stderr,omitempty"`
	Result *Result `json:"result,omitempty"`
	Error  string  `json:"error,omitempty"`
}

// An Exec is a command to run in a running session.
type Exec struct {
	Name string   // of the session, as for [Socket.Kill]
	Argv []string // empty for a shell
	Dir  string   // "" for the workspace
	Env  []string // each NAME=VALUE

	Terminal *box.WindowSize // nil for none
	Resizes  <-chan box.WindowSize

	Stdin          io.Reader // nil is empty
	Stdout, Stderr io.Writer
}

// A Result is how a command ended.
type Result struct {
	Code     int      `json:"code"`
	TimedOut bool     `json:"timed_out"`
	Notes    []string `json:"notes"`
}

// ResultOf returns the part of a result that the operator sees.
func ResultOf(r *box.Result) *Result { return &Result{r.Code, r.TimedOut, r.Notes} }

func (e *Exec) query() url.Values {
	query := url.Values{"name": {e.Name}, "arg": e.Argv, "dir": {e.Dir}, "env": e.Env}
	if e.Stdin != nil {
		query.Set("stdin", "1")
	}
	if e.Terminal != nil {
		query.Set("terminal", fmt.Sprint(e.Terminal.Rows, e.Terminal.Columns))
	}
	return query
}

// commandIn is the reverse of [Exec.query].
func commandIn(query url.Values) (*box.Command, error) {
	cmd := box.Program(query["arg"]...)
	cmd.Dir, cmd.Env, cmd.Stdin = query.Get("dir"), map[string]string{}, query.Has("stdin")
	if query.Has("terminal") {
		var size box.WindowSize
		if _, err := fmt.Sscan(query.Get("terminal"), &size.Rows, &size.Columns); err != nil {
			return nil, box.ErrInvalid.Errorf("terminal must be rows and columns: %w", err)
		}
		cmd.UseTerminal(size)
	}
	for _, entry := range query["env"] {
		name, value, _ := strings.Cut(entry, "=")
		cmd.Env[name] = value
	}
	return cmd, nil
}

// A frameWriter sends each write as one frame.
type frameWriter struct {
	ctx  context.Context
	conn *websocket.Conn
	wrap func([]byte) frame
}

func (w frameWriter) Write(p []byte) (int, error) {
	if err := wsjson.Write(w.ctx, w.conn, w.wrap(p)); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Exec runs a command, and returns when it has ended. If ctx ends first, the daemon kills the command.
func (s Socket) Exec(ctx context.Context, e *Exec) (*Result, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	conn, err := s.dialWebSocket(ctx, pathExec+"?"+e.query().Encode())
	if err != nil {
		return nil, err
	}
	defer conn.CloseNow()
	conn.SetReadLimit(maxFrame)
	// The loop below reports a connection that fails.
	if e.Stdin != nil {
		go func() { // Nothing waits for this copy, because a read from a terminal cannot be cancelled.
			_, _ = io.Copy(frameWriter{ctx, conn, func(p []byte) frame { return frame{Stdin: p} }}, struct{ io.Reader }{e.Stdin})
			_ = wsjson.Write(ctx, conn, frame{EOF: true})
		}()
	}
	go func() {
		for {
			select {
			case size := <-e.Resizes:
				_ = wsjson.Write(ctx, conn, frame{Resize: &size})
			case <-ctx.Done():
				return
			}
		}
	}()
	for err == nil {
		var f frame
		switch err = wsjson.Read(ctx, conn, &f); {
		case err != nil:
			err = errClosed
		case f.Result != nil:
			return f.Result, nil
		case f.Error != "":
			err = daemonError(f.Error)
		case f.Stdout != nil:
			_, err = e.Stdout.Write(f.Stdout)
		case f.Stderr != nil:
			_, err = e.Stderr.Write(f.Stderr)
		}
	}
	return nil, err
}

func (s Socket) dialWebSocket(ctx context.Context, target string) (*websocket.Conn, error) {
	socket, err := s.dial()
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return socket, nil }}
	conn, response, err := websocket.Dial(ctx, "ws://langbox"+target, &websocket.DialOptions{ //nolint:bodyclose // the library does
		HTTPClient: &http.Client{Transport: transport, Timeout: responseTimeout},
	})
	if err == nil {
		return conn, nil
	}
	_ = socket.Close()
	if response == nil {
		return nil, s.errNoAnswer(err)
	}
	return nil, refusal(response)
}

var errClientLeft = errors.New("`langbox exec` was interrupted")

func (r *Registry) serveExec(w http.ResponseWriter, request *http.Request, user box.User) error {
	session, _, err := r.findRunning(request, user)
	if err != nil {
		return err
	}
	cmd, err := commandIn(request.URL.Query())
	if err != nil {
		return err
	}
	conn, err := websocket.Accept(w, request, nil)
	if err != nil {
		return nil //nolint:nilerr // Accept has answered
	}
	defer conn.CloseNow()
	conn.SetReadLimit(maxFrame)
	r.runtime.Log.Info("exec on request", "by_uid", user.UID, "sandbox", session.Sandbox)

	ctx, cancel := context.WithCancelCause(request.Context())
	disconnect := func() { cancel(errClientLeft) }
	defer disconnect()
	stdin, toStdin := io.Pipe()
	defer stdin.Close()
	resizes := make(chan box.WindowSize)
	go func() {
		defer disconnect()
		receive(ctx, conn, toStdin, resizes)
	}()
	go func() {
		defer disconnect()
		probe(ctx, conn)
	}()
	job := &box.Request{
		Command: *cmd, Resizes: resizes,
		Stdout: frameWriter{ctx, conn, func(p []byte) frame { return frame{Stdout: p} }},
		Stderr: frameWriter{ctx, conn, func(p []byte) frame { return frame{Stderr: p} }},
	}
	if cmd.Stdin {
		job.Input = stdin
	}
	var last frame
	if outcome, err := session.owner.RunInSandbox(ctx, session.Sandbox, user.UID, job, disconnect); err != nil {
		last.Error = err.Error()
	} else {
		last.Result = ResultOf(outcome)
	}
	_ = wsjson.Write(ctx, conn, last) // This fails only if the client has left.
	return nil
}

// receive passes on the client's frames until the connection fails.
func receive(ctx context.Context, conn *websocket.Conn, stdin io.WriteCloser, resizes chan<- box.WindowSize) {
	for {
		var f frame
		switch err := wsjson.Read(ctx, conn, &f); {
		case err != nil:
			return
		case f.Stdin != nil:
			_, _ = stdin.Write(f.Stdin) // A command does not have to read its input.
		case f.EOF:
			_ = stdin.Close()
		case f.Resize != nil:
			select {
			case resizes <- *f.Resize:
			case <-ctx.Done():
			}
		}
	}
}

// probe sends empty frames until the connection fails.
func probe(ctx context.Context, conn *websocket.Conn) {
	for wsjson.Write(ctx, conn, frame{}) == nil {
		if !proc.Sleep(ctx, probeInterval) {
			return
		}
	}
}
