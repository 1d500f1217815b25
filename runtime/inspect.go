package runtime

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"langbox/box"
	"langbox/runtime/audit"
	"langbox/runtime/provision"
	"langbox/runtime/session"
)

// SessionInfo describes a session.
type SessionInfo struct {
	ID         string
	SandboxID  string
	Engine     string
	Spec       box.Spec
	Enforced   box.Enforced
	Bounds     provision.Bounds
	Folder     string // the workspace, on the host
	Busy       bool   // a command is running
	Closing    bool
	CreatedAt  time.Time
	LastUsedAt time.Time
	Running    int // managed processes
	Processes  []session.ProcessInfo
}

func describe(s *session.Session, status session.Status) SessionInfo {
	sandbox := s.Sandbox()
	spec, _ := sandbox.Current()
	return SessionInfo{
		ID: s.ID, SandboxID: sandbox.ID, Engine: s.Backend.Traits().Engine, Spec: *spec,
		Enforced: sandbox.Inner.Enforced(), Bounds: sandbox.Layout.Bounds, Folder: sandbox.Layout.Workspace,
		Busy: status.Leases > 0, Closing: status.State != session.Running,
		CreatedAt: s.Created, LastUsedAt: status.LastUsed, Running: status.Processes,
	}
}

// Session describes one session, with its managed processes.
func (w *Workspace) Session(id string) (SessionInfo, error) {
	s := w.lookup(id)
	if s == nil || s.Status().State != session.Running {
		return SessionInfo{}, w.errNotRunning(id)
	}
	info := describe(s, s.Status())
	for _, process := range s.Processes() {
		info.Processes = append(info.Processes, process.Info())
	}
	return info, nil
}

// Sessions describes every session, oldest first, without their processes.
func (w *Workspace) Sessions() (infos []SessionInfo) {
	for _, s := range w.allSessions() {
		if status := s.Status(); status.State == session.Running {
			infos = append(infos, describe(s, status))
		}
	}
	slices.SortFunc(infos, func(a, b SessionInfo) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	return infos
}

// Capacity is how many sessions a workspace may have, has, and can still create.
type Capacity struct{ Limit, Used, Remaining int }

// Capacity returns the workspace's capacity.
func (w *Workspace) Capacity() Capacity {
	rules := w.principal.rules()
	shared := int(rules.Config.Limits.MaxSessions)
	w.mu.Lock()
	defer w.mu.Unlock()
	c := Capacity{Limit: shared, Used: len(w.sessions)}
	if w.checkGrantLocked() != nil {
		c.Limit = 0
	} else if rules.Managed() {
		c.Limit = min(shared, w.grants.Grant.MaxSessions)
	}
	c.Remaining = max(0, min(c.Limit-c.Used, shared-w.principal.capacity.Usage().Sessions))
	return c
}

func (p *Principal) allSessions() map[*session.Session]*Workspace {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.sessions)
}

// Counts is how many sessions and managed processes a principal has.
type Counts struct{ Sessions, Creating, Closing, Running, Completed int }

// Counts returns the counts over all workspaces.
func (p *Principal) Counts() Counts {
	counts := Counts{Running: p.capacity.Usage().Processes, Completed: len(p.history.All())}
	for s := range p.allSessions() {
		switch s.Status().State {
		case session.Starting:
			counts.Creating++
		case session.Running:
			counts.Sessions++
		case session.Stopping, session.Stopped:
			counts.Closing++
		}
	}
	return counts
}

// Spares returns how many sandboxes wait for a session of the principal's user.
func (p *Principal) Spares() int { return p.provisioner.Spares.Ready(p.ownsShape) }

func (p *Principal) ownsShape(shape provision.Key) bool { return shape.UID == p.identity.User.UID }

// An Activity is a session as an operator sees it.
type Activity struct {
	SessionInfo
	Scope    Scope
	Commands int // that are running
	Load     box.Load
	Managed  []ProcessActivity // the running ones
}

// A ProcessActivity is a running managed process.
type ProcessActivity struct {
	ID        string
	Name      string
	Program   string
	StartedAt time.Time
	Load      box.Load
	Command   string // without the arguments that could be secrets
}

// Activities describes the sessions of every workspace, with what they are using now.
func (p *Principal) Activities() (activities []Activity) {
	for s, w := range p.allSessions() {
		status := s.Status()
		if status.State != session.Running {
			continue
		}
		activity := Activity{
			SessionInfo: describe(s, status), Scope: w.scope, Commands: status.Leases, Load: s.Sandbox().Inner.Load(),
		}
		for _, process := range s.Processes() {
			if info := process.Info(); info.Running {
				activity.Managed = append(activity.Managed, ProcessActivity{
					info.ID, info.Name, audit.ProgramName(info.Command), info.StartedAt, process.Load(), process.Summary(),
				})
			}
		}
		activities = append(activities, activity)
	}
	return activities
}
