package service

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"os"

	"langbox/box"
	"langbox/rpc"
	"langbox/runtime/backends"
)

// The socket speaks HTTP.
const (
	pathBridge   = "/v1/bridge"
	pathSessions = "/v1/sessions"
	pathUpgrade  = "/v1/upgrade"
	pathStores   = "/v1/stores"
	pathLogs     = "/v1/logs"
	pathExec     = "/v1/exec"
	pathHealth   = "/v1/health"
	pathReload   = "/v1/reload"
)

var errRestarting = box.ErrShuttingDown.Errorf("the service is restarting")

// Health is the daemon's report on itself.
type Health struct {
	Version string `json:"version"`
	Engine  string `json:"engine"` // the engine that `local` selects; "" if no engine works
	Limits  bool   `json:"limits"` // all limits are enforced
	Problem string `json:"problem"`
	Interim string `json:"interim,omitempty"` // why a preferred engine cannot run the image yet

	FailedProcesses int `json:"failed_processes"` // in the last day, and not running again

	HookProblems []string `json:"hook_problems,omitempty"` // of the LangBots whose chats are not kept apart

	Settings *Settings `json:"settings,omitempty"` // only for root and the daemon's user
}

// ServeSocket serves bridges and operators on a unix socket until ctx ends.
func (r *Registry) ServeSocket(ctx context.Context, listener net.Listener, host *Host) error {
	mux := http.NewServeMux()
	handle := func(pattern string, serve func(http.ResponseWriter, *http.Request, box.User) error) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, request *http.Request) {
			from := request.Context().Value(http.LocalAddrContextKey).(userAddr)
			if err := serve(w, request, from.user); err != nil {
				r.refuse(w, err)
			}
		})
	}
	handle("GET "+pathBridge, r.serveBridge)
	handle("POST "+pathReload, host.serveReload)
	handle("GET "+pathSessions, r.serveSessions)
	handle("DELETE "+pathSessions, r.serveKill)
	handle("POST "+pathUpgrade, r.serveUpgrade)
	handle("GET "+pathStores, r.serveStores)
	handle("GET "+pathLogs, r.serveLogs)
	handle("GET "+pathExec, r.serveExec)
	handle("GET "+pathHealth, func(w http.ResponseWriter, request *http.Request, user box.User) error {
		return json.NewEncoder(w).Encode(r.health(request.Context(), user, host))
	})
	mux.Handle("GET /metrics", rpc.Metrics(r.runtime))

	users := &userListener{Listener: listener, refused: r.runtime.CountRefusal, open: map[int]int{}}
	return rpc.Serve(ctx, users, mux, r.runtime.Log)
}

func (r *Registry) refuse(w http.ResponseWriter, err error) {
	status := http.StatusBadRequest
	switch box.ClassOf(err) {
	case "":
		status = http.StatusInternalServerError
	case box.ErrShuttingDown:
		status = http.StatusServiceUnavailable
	default:
		r.runtime.CountRefusal(err)
	}
	http.Error(w, err.Error(), status)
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

func (r *Registry) health(ctx context.Context, user box.User, host *Host) Health {
	health := Health{Version: host.Version, FailedProcesses: r.failedProcesses(user)}
	if sees(user.UID, os.Geteuid()) {
		health.Settings = &host.Settings
	}
	for _, p := range r.visibleTo(user.UID) {
		if problem := p.HookProblem(); problem != "" {
			health.HookProblems = append(health.HookProblems, problem)
		}
	}
	choice := r.chooseLocal(ctx, user)
	if choice.Err != nil {
		health.Problem = choice.Err.Error()
		return health
	}

	health.Engine, health.Limits = choice.Backend.Traits().Engine, choice.Abilities.Enforced.All()
	if choice.Interim {
		health.Interim = choice.Passed
	}
	if !health.Limits {
		health.Problem = choice.Abilities.Cgroups
	}
	return health
}
