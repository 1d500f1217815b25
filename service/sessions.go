package service

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"langbox/box"
	"langbox/runtime"
)

// A Session is one line of `langbox ps`. Its names are untrusted text.
type Session struct {
	Sandbox    string    `json:"sandbox"`
	UID        int       `json:"uid"`
	Instance   string    `json:"instance"`
	Workspace  string    `json:"workspace"`
	ID         string    `json:"session_id"`
	Engine     string    `json:"engine"`
	CreatedAt  time.Time `json:"created_at"`
	LastUsedAt time.Time `json:"last_used_at"`
	Commands   int       `json:"commands"` // running now
	Load
	Processes []Process `json:"processes"`
}

// A Process is a running managed process.
type Process struct {
	ID        string    `json:"process_id"`
	Program   string    `json:"program"`
	StartedAt time.Time `json:"started_at"`
	Load
}

// A Load is the current resource use. It is zero if the sandbox has no cgroups.
type Load struct {
	MemoryBytes int64   `json:"memory_bytes"`
	PIDs        int     `json:"pids"`
	CPUTimeMS   float64 `json:"cpu_time_ms"`
	CPUPercent  float64 `json:"cpu_percent"` // of one core, over [sampleTime]
}

const sampleTime = 250 * time.Millisecond

func (r *Registry) serveSessions(w http.ResponseWriter, _ *http.Request, user box.User) error {
	type subject struct{ sandbox, process string }
	principals, before, began := r.visibleTo(user.UID), map[subject]time.Duration{}, time.Now()
	for _, p := range principals {
		for _, a := range p.Activities() {
			before[subject{a.SandboxID, ""}] = a.Load.CPUTime
			for _, m := range a.Managed {
				before[subject{a.SandboxID, m.ID}] = m.Load.CPUTime
			}
		}
	}
	if len(before) > 0 {
		time.Sleep(sampleTime)
	}
	elapsed := time.Since(began)
	load := func(of subject, now box.Load) Load {
		permille := max(now.CPUTime-before[of], 0) * 1000 / max(elapsed, sampleTime)
		return Load{now.Memory, now.PIDs, float64(now.CPUTime.Microseconds()) / 1000, float64(permille) / 10}
	}
	sessions := []Session{}
	for _, p := range principals {
		for _, a := range p.Activities() {
			s := Session{
				Sandbox: a.SandboxID, UID: p.Identity().User.UID, Instance: a.Scope.Instance, Workspace: a.Scope.Workspace, ID: a.ID,
				Engine: a.Engine, CreatedAt: a.CreatedAt, LastUsedAt: a.LastUsedAt, Commands: a.Commands,
				Load: load(subject{a.SandboxID, ""}, a.Load), Processes: []Process{},
			}
			for _, m := range a.Managed {
				s.Processes = append(s.Processes, Process{m.ID, m.Program, m.StartedAt, load(subject{a.SandboxID, m.ID}, m.Load)})
			}
			sessions = append(sessions, s)
		}
	}
	slices.SortFunc(sessions, func(a, b Session) int { return cmp.Or(cmp.Compare(a.UID, b.UID), a.CreatedAt.Compare(b.CreatedAt)) })
	return json.NewEncoder(w).Encode(sessions)
}

// serveKill accepts a sandbox id, or a session id that is unique among the sessions that the caller can see.
func (r *Registry) serveKill(_ http.ResponseWriter, request *http.Request, user box.User) error {
	name := request.FormValue("name")
	var owner *runtime.Principal
	var found []string
	for _, p := range r.visibleTo(user.UID) {
		for _, a := range p.Activities() {
			if a.SandboxID == name {
				// A sandbox id comes first, so that a session with the same name cannot prevent the kill.
				return r.kill(request, user, p, name)
			}
			if a.ID == name {
				owner, found = p, append(found, a.SandboxID)
			}
		}
	}
	switch len(found) {
	case 0:
		return box.ErrNoSession.Errorf("no sandbox or session is called %.80q: see `langbox ps`", name)
	case 1:
		return r.kill(request, user, owner, found[0])
	}
	return box.ErrInvalid.Errorf("%d sessions are called %.80q: name one of the sandboxes %v instead", len(found), name, found)
}

func (r *Registry) kill(request *http.Request, by box.User, owner *runtime.Principal, sandbox string) error {
	process := request.FormValue("process")
	err := owner.Kill(request.Context(), sandbox, process)
	if err == nil {
		r.runtime.Log.Info("killed on request", "by_uid", by.UID, "sandbox", sandbox, "process", process)
	}
	return err
}
