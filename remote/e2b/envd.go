package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"time"

	"langbox/remote/internal/rest"
)

const (
	envdPort = "49983"

	// Every template has these two users.
	commandUser = "user"
	rootUser    = "root"

	keepaliveSec = "15"
	idleTimeout  = 50 * time.Second // three keepalives
)

// envd is E2B's daemon in one sandbox.
type envd struct{ endpoint }

type startRequest struct {
	Process struct {
		Cmd  string            `json:"cmd"`
		Args []string          `json:"args"`
		Envs map[string]string `json:"envs,omitempty"`
		Cwd  string            `json:"cwd"`
	} `json:"process"`
	Stdin bool `json:"stdin"` // envd takes a missing field for true
}

func shellRequest(script string, args ...string) *startRequest {
	var request startRequest
	request.Process.Cmd, request.Process.Cwd = "/bin/sh", "/"
	request.Process.Args = append([]string{"-c", script, "langbox"}, args...)
	return &request
}

// A processRequest addresses a running process.
type processRequest struct {
	Process struct {
		PID int `json:"pid"`
	} `json:"process"`
	Input struct {
		Stdin []byte `json:"stdin"`
	} `json:"input,omitzero"`
}

func processRequestFor(pid int) *processRequest {
	var request processRequest
	request.Process.PID = pid
	return &request
}

// A stream is the events of one process. Closing it leaves the process running.
type stream struct {
	body     io.ReadCloser
	cancel   context.CancelFunc
	watchdog *time.Timer // runs only during a read, so that a slow consumer does not look like a dead connection
}

// open sends no Connect-Timeout-Ms, because envd would kill the process at that timeout.
func (e *envd) open(ctx context.Context, method, user string, request any) (*stream, error) {
	ctx, cancel := context.WithCancel(ctx)
	watchdog := time.AfterFunc(idleTimeout, cancel)
	defer watchdog.Stop()
	//nolint:bodyclose // the stream closes it
	reply, err := e.Send(ctx, http.MethodPost, "/process.Process/"+method, bytes.NewReader(envelope(request)),
		"Content-Type", "application/connect+json", "Keepalive-Ping-Interval", keepaliveSec,
		"Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":")))
	if err != nil {
		cancel()
		return nil, err
	}
	return &stream{reply.Body, cancel, watchdog}, nil
}

func (s *stream) next() (event, error) {
	s.watchdog.Reset(idleTimeout)
	defer s.watchdog.Stop()
	return readEvent(s.body)
}

func (s *stream) close() {
	s.cancel()
	_ = s.body.Close()
}

// finish gives a stream a moment to end by itself, which keeps its connection for the next request.
func (s *stream) finish() {
	s.watchdog.Reset(time.Second)
	defer s.watchdog.Stop()
	_, _ = io.CopyN(io.Discard, s.body, 64<<10)
	s.close()
}

// script runs one of our own scripts as root. If read is not nil, read gets the standard output.
func (e *envd) script(ctx context.Context, read func(io.Reader) error, script string, args ...string) error {
	const preamble = "set -e; export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin\n"
	events, err := e.open(ctx, "Start", rootUser, shellRequest(preamble+script, args...))
	if err != nil {
		return err
	}
	output := &scriptOutput{events: events}
	if read != nil {
		err = read(output)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, io.LimitReader(output, maxReply))
	}
	if err != nil || !output.ended {
		events.close()
		return cmp.Or(err, errMalformed)
	}
	events.finish()
	return nil
}

// A scriptOutput reaches [io.EOF] only if its script has succeeded.
type scriptOutput struct {
	events         *stream
	unread, stderr []byte
	ended          bool
	err            error
}

func (o *scriptOutput) Read(p []byte) (int, error) {
	for len(o.unread) == 0 {
		if o.err != nil {
			return 0, o.err
		}
		ev, err := o.events.next()
		o.unread, o.stderr = ev.Data.Stdout, append(o.stderr, ev.Data.Stderr...)
		o.stderr = o.stderr[:min(len(o.stderr), 1000)]
		switch {
		case errors.Is(err, io.EOF):
			o.err = truncated(err)
		case ev.End == nil:
			o.err = err
		case ev.End.ExitCode == 0:
			o.ended, o.err = true, io.EOF
		default:
			o.err = fmt.Errorf("status %d in the sandbox: %s", ev.End.ExitCode, rest.Printable(string(o.stderr)))
		}
	}
	n := copy(p, o.unread)
	o.unread = o.unread[n:]
	return n, nil
}

// An upload is a file to create in the sandbox.
type upload struct {
	path  string
	write func(io.Writer) error
}

func text(path, content string) upload {
	return upload{path, func(w io.Writer) error {
		_, err := io.WriteString(w, content)
		return err
	}}
}

// upload streams the files, in order and in one request.
func (e *envd) upload(ctx context.Context, user string, files ...upload) error {
	body, pipe := io.Pipe()
	form := multipart.NewWriter(pipe)
	contentType, written := form.FormDataContentType(), make(chan struct{})
	go func() {
		defer close(written)
		for _, file := range files {
			part, err := form.CreateFormFile("file", file.path)
			if err == nil {
				err = file.write(part)
			}
			if err != nil {
				pipe.CloseWithError(err)
				return
			}
		}
		pipe.CloseWithError(form.Close())
	}()
	reply, err := e.Send(ctx, http.MethodPost, "/files?username="+user, body, "Content-Type", contentType)
	_ = body.Close()
	<-written
	if err != nil {
		return err
	}
	_, _ = io.CopyN(io.Discard, reply.Body, maxReply)
	return reply.Body.Close()
}
