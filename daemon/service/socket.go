package service

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"

	"langbox/box"
	"langbox/internal/jsonscan"
	"langbox/internal/loose"
	"langbox/rpc"
	"langbox/runtime"
	"langbox/runtime/backends"
	"langbox/runtime/config"
)

// The socket speaks HTTP. A bridge's request is answered with 101, and LangBot's stdio protocol follows.
const (
	pathBridge   = "/v1/bridge"
	pathSessions = "/v1/sessions"
	pathLogs     = "/v1/logs"
	pathExec     = "/v1/exec"
	pathHealth   = "/v1/health"

	headerPort    = "Langbox-Relay-Port"
	headerPortErr = "Langbox-Relay-Error"

	maxHello = 2 << 20
)

// A Hello is a bridge's description of its LangBot. It has no user, because the kernel reports the user.
type Hello struct {
	Workdir   string          `json:"workdir"`
	Env       []string        `json:"env"`
	Instance  string          `json:"instance"`
	Token     string          `json:"token"`
	RelayPort uint16          `json:"relay_port"`
	Config    config.Sections `json:"config"`
}

// Health is the daemon's report on itself.
type Health struct {
	Version string `json:"version"`
	Engine  string `json:"engine"` // the engine that `local` selects; "" if no engine works
	Limits  bool   `json:"limits"` // all limits are enforced
	Problem string `json:"problem"`
	Interim string `json:"interim,omitempty"` // why a preferred engine cannot run the image yet

	FailedProcesses int `json:"failed_processes"` // in the last day, and not running again
}

// ServeSocket serves bridges and operators on a unix socket until ctx ends.
func (r *Registry) ServeSocket(ctx context.Context, listener net.Listener, version string) error {
	mux := http.NewServeMux()
	mux.Handle("POST "+pathBridge, r.handle(r.serveBridge))
	mux.Handle("GET "+pathSessions, r.handle(r.serveSessions))
	mux.Handle("DELETE "+pathSessions, r.handle(r.serveKill))
	mux.Handle("GET "+pathLogs, r.handle(r.serveLogs))
	mux.Handle("GET "+pathExec, r.handle(r.serveExec))
	mux.Handle("GET /metrics", rpc.Metrics(r.runtime))
	mux.Handle("GET "+pathHealth, r.handle(func(w http.ResponseWriter, request *http.Request, user box.User) error {
		health := r.health(request.Context(), user, version)
		health.FailedProcesses = r.failedProcesses(user)
		return json.NewEncoder(w).Encode(health)
	}))
	return rpc.Serve(ctx, &userListener{Listener: listener, refused: r.runtime.CountRefusal, open: map[int]int{}}, mux, r.runtime.Log)
}

func (r *Registry) handle(serve func(http.ResponseWriter, *http.Request, box.User) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		from := request.Context().Value(http.LocalAddrContextKey).(userAddr)
		if err := serve(w, request, from.user); err != nil {
			r.runtime.CountRefusal(err)
			status := http.StatusBadRequest
			if box.ClassOf(err) == "" {
				status = http.StatusInternalServerError
			}
			http.Error(w, err.Error(), status)
		}
	})
}

// chooseLocal uses the image of a LangBot that the user can see, and prefers one that is waiting for its image.
func (r *Registry) chooseLocal(ctx context.Context, user box.User) (choice backends.Choice) {
	for _, p := range r.visibleTo(user.UID) {
		if c := p.Config(); c.Backend == box.Local && !choice.Interim {
			if own := p.Backend(ctx); own.Backend != nil {
				choice = own
			}
		}
	}
	if choice.Backend == nil {
		return r.runtime.ChooseLocal(ctx, user, box.DefaultImage)
	}
	return choice
}

func (r *Registry) health(ctx context.Context, user box.User, version string) Health {
	choice := r.chooseLocal(ctx, user)
	if choice.Err != nil {
		return Health{Version: version, Problem: choice.Err.Error()}
	}
	health := Health{Version: version, Engine: choice.Backend.Traits().Engine, Limits: choice.Abilities.Enforced.All()}
	if choice.Interim {
		health.Interim = choice.Passed
	}
	if !health.Limits {
		health.Problem = choice.Abilities.Cgroups
	}
	return health
}

func (r *Registry) serveBridge(w http.ResponseWriter, request *http.Request, user box.User) error {
	if self := box.CurrentUser(); os.Geteuid() != 0 {
		if user.UID != self.UID {
			return box.ErrForbidden.Errorf("this daemon runs as user %d, and cannot act as root", self.UID)
		}
		user = self // A daemon that is not root cannot change its groups either.
	}
	var hello Hello
	body, err := io.ReadAll(http.MaxBytesReader(w, request.Body, maxHello))
	if err != nil || jsonscan.CheckEntries(body, loose.MaxEntries) != nil || json.Unmarshal(body, &hello) != nil {
		return box.ErrInvalid.Errorf("a bridge must begin with a JSON object of at most %d bytes and %d entries", maxHello, loose.MaxEntries)
	}
	attached, err := r.Attach(Client{
		Identity: runtime.Identity{User: user, Workdir: hello.Workdir, Env: hello.Env},
		Instance: hello.Instance, Token: hello.Token, RelayPort: hello.RelayPort,
	}, hello.Config)
	if err != nil {
		return err
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		attached.Detach()
		return err
	}
	defer conn.Close()
	defer attached.Detach() // This runs before Close, so that the port is free when the bridge exits.

	log := r.runtime.Log.With("uid", user.UID, "instance", hello.Instance)
	relay := fmt.Sprintf("%s: %d", headerPort, attached.Port)
	if attached.PortErr != nil {
		relay = headerPortErr + ": " + strings.ReplaceAll(attached.PortErr.Error(), "\n", " ")
		log.Warn("cannot open the relay port, so stdio MCP servers will not work", "error", attached.PortErr)
	}
	log.Info("bridge opened", "workdir", hello.Workdir, "port", attached.Port)
	if _, err = fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: langbot-stdio\r\n%s\r\n\r\n", relay); err == nil {
		early, _ := buffered.Peek(buffered.Reader.Buffered()) // Peeking at buffered bytes cannot fail.
		err = attached.Serve(io.MultiReader(strings.NewReader(string(early)), conn), conn)
	}
	log.Info("bridge closed", "error", err)
	return nil
}
