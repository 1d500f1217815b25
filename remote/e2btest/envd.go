//go:build linux

package e2btest

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const streamType = "application/connect+json"

// envd copies the quirks of the real envd: output is lost while nobody listens, an end waits
// for the pipes to close, the pipes belong to root, and a signal reaches one process.
type envd struct {
	processes sync.Map // of *process, by pid
}

type process struct {
	cmd   *exec.Cmd
	stdin io.WriteCloser // nil unless asked for

	mu        sync.Mutex
	listeners map[*listener]bool // guarded by mu

	ended chan struct{} // closed once end is set
	end   object
}

type listener struct {
	events chan object
	left   <-chan struct{}
}

// A request has the fields of the requests of all methods.
type request struct {
	Process struct {
		Cmd, Cwd string
		Args     []string
		Envs     map[string]string
		PID      int
	}
	Stdin  *bool
	Input  struct{ Stdin []byte }
	Signal string
}

func newEnvd() http.Handler {
	e, mux := &envd{}, http.NewServeMux()
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	mux.HandleFunc("GET /files", download)
	mux.HandleFunc("POST /files", upload)
	mux.HandleFunc("POST /process.Process/Start", streaming(e.start))
	mux.HandleFunc("POST /process.Process/Connect", streaming(e.connect))
	mux.HandleFunc("POST /process.Process/SendInput", e.unary(func(p *process, in *request) error {
		if p.stdin == nil {
			return errors.New("stdin not enabled or closed")
		}
		_, err := p.stdin.Write(in.Input.Stdin)
		return err
	}))
	mux.HandleFunc("POST /process.Process/CloseStdin", e.unary(func(p *process, _ *request) error {
		if p.stdin != nil {
			_ = p.stdin.Close() // may be repeated
		}
		return nil
	}))
	mux.HandleFunc("POST /process.Process/SendSignal", e.unary(func(p *process, in *request) error {
		return p.cmd.Process.Signal(unix.SignalNum(strings.TrimPrefix(in.Signal, "SIGNAL_")))
	}))
	return mux
}

func failure(code, message string) object { return object{"code": code, "message": message} }

func (e *envd) find(in *request) (*process, object) {
	if p, ok := e.processes.Load(in.Process.PID); ok {
		return p.(*process), nil
	}
	return nil, failure("not_found", "process not found")
}

func (e *envd) unary(do func(*process, *request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in request
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			reply(w, http.StatusBadRequest, failure("invalid_argument", err.Error()))
		} else if p, missing := e.find(&in); p == nil {
			reply(w, http.StatusNotFound, missing)
		} else if err := do(p, &in); err != nil {
			reply(w, http.StatusInternalServerError, failure("internal", err.Error()))
		} else {
			reply(w, http.StatusOK, object{})
		}
	}
}

// streaming serves the events of the process that attach has given the listener to.
func streaming(attach func(*http.Request, *request, *listener) (*process, object)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in request
		body, _ := io.ReadAll(r.Body)
		isEnvelope := len(body) >= 5 && int(binary.BigEndian.Uint32(body[1:])) == len(body)-5
		if r.Header.Get("Content-Type") != streamType || !isEnvelope || json.Unmarshal(body[5:], &in) != nil {
			w.WriteHeader(http.StatusUnsupportedMediaType)
			return
		}
		w.Header().Set("Content-Type", streamType)
		send := func(flag byte, message object) {
			body, _ := json.Marshal(message)
			_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{flag}, uint32(len(body))), body...))
			_ = http.NewResponseController(w).Flush()
		}
		l := &listener{make(chan object), r.Context().Done()}
		p, failed := attach(r, &in, l)
		if p == nil {
			send(2, object{"error": failed})
			return
		}
		seconds, _ := strconv.Atoi(cmp.Or(r.Header.Get("Keepalive-Ping-Interval"), "90"))
		for event := (object{"start": object{"pid": p.cmd.Process.Pid}}); ; {
			send(0, object{"event": event})
			select {
			case event = <-l.events:
			case <-time.After(time.Duration(seconds) * time.Second):
				event = object{"keepalive": object{}}
			case <-l.left:
				return
			case <-p.ended:
				send(0, object{"event": object{"end": p.end}})
				send(2, object{})
				return
			}
		}
	}
}

func lookUp(name string) (id int, home string, known bool) {
	if name == "root" {
		return 0, "/root", true
	}
	return 1000, "/home/user", name == "" || name == "user"
}

func (e *envd) start(r *http.Request, in *request, l *listener) (*process, object) {
	name, _, _ := r.BasicAuth()
	id, home, known := lookUp(name)
	if !known {
		return nil, failure("unauthenticated", "invalid username")
	}
	cmd := exec.Command("/bin/sh", append([]string{"-c", `exec "$@"`, "--", in.Process.Cmd}, in.Process.Args...)...)
	cmd.Dir = cmp.Or(in.Process.Cwd, home)
	name = cmp.Or(name, "user")
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + home, "USER=" + name, "LOGNAME=" + name}
	for name, value := range in.Process.Envs {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(id), Gid: uint32(id)}}
	p := &process{cmd: cmd, listeners: map[*listener]bool{l: true}, ended: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = streamWriter{p, "stdout"}, streamWriter{p, "stderr"}
	var err error
	if in.Stdin == nil || *in.Stdin {
		p.stdin, err = cmd.StdinPipe()
	}
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, failure("invalid_argument", err.Error())
	}
	if ms, err := strconv.Atoi(r.Header.Get("Connect-Timeout-Ms")); err == nil {
		time.AfterFunc(time.Duration(ms)*time.Millisecond, func() { _ = cmd.Process.Kill() })
	}
	e.processes.Store(cmd.Process.Pid, p)
	go func() {
		_ = cmd.Wait()
		p.end = object{"status": cmd.ProcessState.String()}
		if cmd.ProcessState.Exited() {
			p.end["exited"] = true
		}
		if code := cmd.ProcessState.ExitCode(); code != 0 {
			p.end["exitCode"], p.end["error"] = code, cmd.ProcessState.String()
		}
		e.processes.Delete(cmd.Process.Pid)
		close(p.ended)
	}()
	return p, nil
}

func (e *envd) connect(_ *http.Request, in *request, l *listener) (*process, object) {
	p, missing := e.find(in)
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.listeners[l] = true
	}
	return p, missing
}

// A streamWriter sends one of a process's streams to the current listeners.
type streamWriter struct {
	*process
	name string
}

func (o streamWriter) Write(data []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for l := range o.listeners {
		select {
		case l.events <- object{"data": object{o.name: append([]byte(nil), data...)}}:
		case <-l.left:
			delete(o.listeners, l)
		}
	}
	return len(data), nil
}

func resolve(r *http.Request, path string) (resolved string, owner int) {
	owner, home, _ := lookUp(r.URL.Query().Get("username"))
	if !filepath.IsAbs(path) {
		path = filepath.Join(home, path)
	}
	return path, owner
}

func download(w http.ResponseWriter, r *http.Request) {
	path, _ := resolve(r, r.URL.Query().Get("path"))
	file, err := os.Open(path)
	if err != nil {
		refuse(w, http.StatusNotFound, "path '%s' does not exist", path)
		return
	}
	defer file.Close()
	http.ServeContent(w, r, "", time.Time{}, file)
}

func upload(w http.ResponseWriter, r *http.Request) {
	form, err := r.MultipartReader()
	written := []object{}
	for err == nil {
		part, failed := form.NextPart()
		if err = failed; err == nil && part.FormName() == "file" {
			_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition")) // FileName drops the directories
			path, owner := resolve(r, cmp.Or(r.URL.Query().Get("path"), params["filename"]))
			written = append(written, object{"name": filepath.Base(path), "path": path, "type": "file"})
			err = save(path, owner, part)
		}
	}
	if err != io.EOF { //nolint:errorlint // a wrapped one is a body cut short
		refuse(w, http.StatusBadRequest, "%v", err)
		return
	}
	// The proxy must have read the last chunk before it replies, or it would take that for the next request.
	_, _ = io.Copy(io.Discard, r.Body)
	_ = json.NewEncoder(w).Encode(written) // as text/plain
}

func save(path string, owner int, content io.Reader) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, content); err == nil {
		err = file.Chown(owner, owner)
	}
	return errors.Join(err, file.Close())
}
