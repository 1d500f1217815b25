package service

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"langbox/box"
	"langbox/runtime"
	"langbox/runtime/audit/logs"
)

// A Session is one line of `langbox ps`. Its names are untrusted text.
type Session struct {
	Sandbox    string    `json:"sandbox"` // "" if it never started
	UID        int       `json:"uid"`
	Instance   string    `json:"instance"`
	Workspace  string    `json:"workspace"`
	ID         string    `json:"session_id"`
	Engine     string    `json:"engine"`
	CreatedAt  time.Time `json:"created_at"`
	LastUsedAt time.Time `json:"last_used_at"`
	Commands   int       `json:"commands"` // running now
	Load
	End
	Processes []Process `json:"processes"`

	owner *runtime.Principal // nil if it has ended
}

func (s *Session) logName(process string) logs.Name {
	return logs.Name{UID: s.UID, Instance: s.Instance, Workspace: s.Workspace, Session: s.ID, Process: process}
}

// A Process is a managed process.
type Process struct {
	ID        string    `json:"process_id"`
	Name      string    `json:"name"` // the package, script or program
	Program   string    `json:"program"`
	Command   string    `json:"command"` // with nothing that could be a secret
	StartedAt time.Time `json:"started_at"`
	Load
	End

	session *Session // set by findProcess
}

// An End says when and how a session or process ended. It is zero for one that is running.
type End struct {
	EndedAt time.Time `json:"ended_at,omitzero"`
	Status  string    `json:"status,omitempty"`
}

// A Load is the current resource use. It is zero if the sandbox has no cgroups.
type Load struct {
	MemoryBytes int64   `json:"memory_bytes"`
	PIDs        int     `json:"pids"`
	CPUTimeMS   float64 `json:"cpu_time_ms"`
	CPUPercent  float64 `json:"cpu_percent"` // of one core, over [sampleTime]
}

func loadOf(l box.Load) Load {
	return Load{MemoryBytes: l.Memory, PIDs: l.PIDs, CPUTimeMS: float64(l.CPUTime.Microseconds()) / 1000}
}

const sampleTime = 250 * time.Millisecond

// running returns the running sessions that a user may see, with their running processes.
func (r *Registry) running(user box.User) []Session {
	sessions := []Session{}
	for _, p := range r.visibleTo(user.UID) {
		for _, a := range p.Activities() {
			s := Session{
				Sandbox: a.SandboxID, UID: p.Identity().User.UID, Instance: a.Scope.Instance, Workspace: a.Scope.Workspace,
				ID: a.ID, Engine: a.Engine, CreatedAt: a.CreatedAt, LastUsedAt: a.LastUsedAt, Commands: a.Commands,
				Load: loadOf(a.Load), Processes: []Process{}, owner: p,
			}
			for _, m := range a.Managed {
				s.Processes = append(s.Processes, Process{
					ID: m.ID, Name: m.Name, Program: m.Program, Command: m.Command,
					StartedAt: m.StartedAt, Load: loadOf(m.Load),
				})
			}
			sessions = append(sessions, s)
		}
	}
	return sessions
}

// addEnded adds the sessions and processes of which only a log is left.
func (r *Registry) addEnded(user box.User, sessions []Session) []Session {
	index := map[logs.Name]int{}
	for i, s := range sessions {
		index[s.logName("")] = i
	}
	for _, l := range r.endedLogs(user) {
		end, started := End{l.EndedAt, l.Status}, cmp.Or(l.StartedAt, l.EndedAt)
		s := Session{
			Sandbox: l.Sandbox, UID: l.UID, Instance: l.Instance, Workspace: l.Workspace, ID: l.Session,
			Engine: l.Engine, CreatedAt: started, LastUsedAt: l.EndedAt, End: End{l.EndedAt, "ended"}, Processes: []Process{},
		}
		i, listed := index[s.logName("")]
		if !listed { // The log of a process can come first, or can be the only one that is left.
			i, index[s.logName("")], sessions = len(sessions), len(sessions), append(sessions, s)
		}
		switch into := &sessions[i]; {
		case l.Process == "" && into.owner == nil:
			s.End, s.Processes = end, into.Processes
			*into = s
		case l.Process != "" && !slices.ContainsFunc(into.Processes, func(p Process) bool { return p.ID == l.Process }):
			into.Processes = append(into.Processes, Process{
				ID: l.Process, Name: l.Program, Command: l.Command, StartedAt: started, End: end,
			})
		}
	}
	return sessions
}

// sample returns the running sessions with their CPU use.
func (r *Registry) sample(user box.User) []Session {
	type subject struct{ sandbox, process string }
	eachLoad := func(sessions []Session, do func(subject, *Load)) {
		for i, s := range sessions {
			do(subject{s.Sandbox, ""}, &sessions[i].Load)
			for j, p := range s.Processes {
				do(subject{s.Sandbox, p.ID}, &s.Processes[j].Load)
			}
		}
	}
	before, began := map[subject]float64{}, time.Now()
	eachLoad(r.running(user), func(of subject, load *Load) { before[of] = load.CPUTimeMS })
	if len(before) > 0 {
		time.Sleep(sampleTime)
	}
	elapsed, sessions := max(time.Since(began), sampleTime), r.running(user)
	eachLoad(sessions, func(of subject, load *Load) {
		permille := int(max(load.CPUTimeMS-before[of], 0) / elapsed.Seconds())
		load.CPUPercent = float64(permille) / 10
	})
	return sessions
}

func (r *Registry) serveSessions(w http.ResponseWriter, request *http.Request, user box.User) error {
	sessions := r.sample(user)
	if request.FormValue("all") != "" {
		sessions = r.addEnded(user, sessions)
	}
	slices.SortFunc(sessions, func(a, b Session) int {
		return cmp.Or(cmp.Compare(a.UID, b.UID), a.CreatedAt.Compare(b.CreatedAt))
	})
	return json.NewEncoder(w).Encode(sessions)
}

func (r *Registry) serveKill(_ http.ResponseWriter, request *http.Request, user box.User) error {
	s, process, err := r.findRunning(request, user)
	if err == nil {
		err = s.owner.Kill(request.Context(), s.Sandbox, process)
	}
	if err == nil {
		r.runtime.Log.Info("killed on request", "by_uid", user.UID, "sandbox", s.Sandbox, "process", process)
	}
	return err
}

func (r *Registry) serveUpgrade(_ http.ResponseWriter, request *http.Request, user box.User) error {
	s, process, err := r.findRunning(request, user)
	if err != nil {
		return err
	}
	return s.owner.Upgrade(s.Sandbox, process)
}

// A Store is where the chats and MCP servers of one LangBot keep their files.
type Store struct {
	Dir  string   `json:"dir"`
	User box.User `json:"user"`
}

func (r *Registry) serveStores(w http.ResponseWriter, _ *http.Request, user box.User) error {
	var stores []Store
	for _, p := range r.visibleTo(user.UID) {
		store := Store{p.Config().DefaultWorkspace, p.Identity().User}
		if !slices.ContainsFunc(stores, func(other Store) bool { return other.Dir == store.Dir }) {
			stores = append(stores, store)
		}
	}
	return json.NewEncoder(w).Encode(stores)
}
