package service

import (
	"context"
	"errors"
	"fmt"
	"io"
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

	// probeInterval is how often the daemon checks that the client is there.
	// While the command reads no input, no read would tell.
	probeInterval = time.Second
)

// A frame is one message of an exec. At most one of its fields is set.
type frame struct {
	// From the client.
	Stdin  []byte          `json:"stdin,omitempty"`
	EOF    bool            `json:"eof,omitempty"`
	Resize *box.WindowSize `json:"resize,omitempty"`

	// From the daemon.
	Stdout []byte      `json:"stdout,omitempty"`
	Stderr []byte      `json:"stderr,omitempty"`
	Result *box.Result `json:"result,omitempty"`
	Error  string      `json:"error,omitempty"`
}

// queryOf describes a request whose command comes from [box.Program].
func queryOf(r *box.Request) url.Values {
	query := url.Values{"name": {r.Session}, "dir": {r.Dir}, "env": proc.Environ(nil, r.Env)}
	if len(r.Args) > 0 {
		query["arg"] = r.Args[1:]
	}
	if r.Input != nil {
		query.Set("stdin", "1")
	}
	if r.Terminal != nil {
		query.Set("terminal", fmt.Sprint(r.Terminal.Rows, r.Terminal.Columns))
	}
	return query
}

// commandIn is the reverse of [queryOf].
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

// Exec runs a [box.Program] in a running session, which is named as for [Socket.Kill].
// It returns when the command has ended. If ctx ends first, the daemon kills the command.
func (s Socket) Exec(ctx context.Context, r *box.Request) (*box.Result, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: s}}
	conn, _, err := websocket.Dial(ctx, address(pathExec, queryOf(r)), options) //nolint:bodyclose // the library does
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err // The rest of the text repeats the URL, which holds the variables.
	}
	if err != nil {
		return nil, err
	}
	defer conn.CloseNow()
	conn.SetReadLimit(maxFrame)
	// The loop below reports a connection that fails.
	if r.Input != nil {
		go func() { // Nothing waits for this copy, because a read from a terminal cannot be cancelled.
			stdin := frameWriter{ctx, conn, func(p []byte) frame { return frame{Stdin: p} }}
			_, _ = io.Copy(stdin, struct{ io.Reader }{r.Input})
			_ = wsjson.Write(ctx, conn, frame{EOF: true})
		}()
	}
	go func() {
		for {
			select {
			case size := <-r.Resizes:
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
			_, err = r.Stdout.Write(f.Stdout)
		case f.Stderr != nil:
			_, err = r.Stderr.Write(f.Stderr)
		}
	}
	return nil, err
}

var errClientLeft = errors.New("`langbox exec` was interrupted")

func (r *Registry) serveExec(w http.ResponseWriter, request *http.Request, user box.User) error {
	session, process, err := r.findRunning(request, user)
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
		for wsjson.Write(ctx, conn, frame{}) == nil && ctx.Err() == nil {
			proc.Sleep(ctx, probeInterval)
		}
	}()
	job := &box.Request{
		Command: *cmd, Process: process, Resizes: resizes,
		Stdout: frameWriter{ctx, conn, func(p []byte) frame { return frame{Stdout: p} }},
		Stderr: frameWriter{ctx, conn, func(p []byte) frame { return frame{Stderr: p} }},
	}
	if cmd.Stdin {
		job.Input = stdin
	}

	var last frame
	if last.Result, err = session.owner.RunInSandbox(ctx, session.Sandbox, user.UID, job, disconnect); err != nil {
		last = frame{Error: err.Error()}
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
