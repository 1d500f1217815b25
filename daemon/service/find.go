package service

import (
	"errors"
	"net/http"
	"path"
	"slices"
	"strings"

	"langbox/box"
)

// find returns the session that a request names, and the id of the process if the request names one.
// What has ended counts too. Otherwise the full id of an ended session could match a running session as a prefix.
func (r *Registry) find(request *http.Request, user box.User) (session *Session, process string, err error) {
	sessions, name := r.addEnded(user, r.running(user)), request.FormValue("process")
	if session, err = findSession(sessions, request.FormValue("name")); errors.Is(err, box.ErrNoSession) && name == "" {
		return findProcess(sessions, request.FormValue("name"))
	}
	if err != nil || name == "" {
		return session, "", err
	}

	found := firstMatches(session.Processes, processTests(name)...)
	switch len(found) {
	case 0:
		return nil, "", box.ErrNoProcess.Errorf("session %s has no managed process %.200s: see `langbox ps -a`",
			session.ID, name)
	case 1:
		return session, found[0].ID, nil
	}
	return nil, "", errSeveralProcesses(len(found), name)
}

func processTests(name string) []func(Process) bool {
	isNamed := func(p Process) bool {
		return strings.EqualFold(p.Name, name) || strings.EqualFold(path.Base(p.Name), name)
	}
	return []func(Process) bool{
		func(p Process) bool { return p.ID == name },
		func(p Process) bool { return isNamed(p) && p.EndedAt.IsZero() },
		isNamed,
		func(p Process) bool { return strings.HasPrefix(p.ID, name) },
	}
}

func errNoName(name string) error {
	return box.ErrNoSession.Errorf("no sandbox, session or MCP server is called %.80q: see `langbox ps -a`", name)
}

func errSeveralProcesses(count int, name string) error {
	return box.ErrInvalid.Errorf("%d managed processes are called %.80q, or have an id that starts so: "+
		"give more of the id, which `langbox ps -a --json` shows", count, name)
}

// findProcess looks in all sessions, so that the name of an MCP server is enough.
func findProcess(sessions []Session, name string) (*Session, string, error) {
	var all []Process
	for i := range sessions {
		for _, p := range sessions[i].Processes {
			p.session = &sessions[i]
			all = append(all, p)
		}
	}
	switch found := firstMatches(all, processTests(name)...); {
	case len(found) == 0 || name == "":
		return nil, "", errNoName(name)
	case len(found) > 1:
		return nil, "", errSeveralProcesses(len(found), name)
	default:
		return found[0].session, found[0].ID, nil
	}
}

// findRunning is [Registry.find] for a session that must be running.
func (r *Registry) findRunning(request *http.Request, user box.User) (*Session, string, error) {
	session, process, err := r.find(request, user)
	if err == nil && session.owner == nil {
		return nil, "", box.ErrNoSession.Errorf("session %.80q is not running: %s", session.ID, session.Status)
	}
	return session, process, err
}

func findSession(sessions []Session, name string) (*Session, error) {
	isProcess := slices.ContainsFunc(sessions, func(s Session) bool { // A whole name comes before a prefix.
		return slices.ContainsFunc(s.Processes, func(p Process) bool { return p.Name == name || path.Base(p.Name) == name })
	})
	found := firstMatches(sessions,
		func(s Session) bool { return s.Sandbox == name }, // No session's id can hide a sandbox.
		func(s Session) bool { return s.ID == name && s.owner != nil },
		func(s Session) bool { return s.ID == name },
		func(s Session) bool {
			return !isProcess && (strings.HasPrefix(s.Sandbox, name) || strings.HasPrefix(s.ID, name))
		})
	switch {
	case len(found) == 0 || name == "":
		return nil, errNoName(name)
	case len(found) == 1:
		return &found[0], nil
	}
	var sandboxes []string
	for _, s := range found[:min(len(found), 10)] {
		sandboxes = append(sandboxes, s.Sandbox)
	}
	return nil, box.ErrInvalid.Errorf("%d sessions are called %.80q, or have an id that starts so: "+
		"name a sandbox instead, such as one of %v", len(found), name, sandboxes)
}

// firstMatches returns the items that pass the first test which any item passes.
func firstMatches[T any](items []T, tests ...func(T) bool) []T {
	for _, test := range tests {
		if slices.ContainsFunc(items, test) {
			return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !test(item) })
		}
	}
	return nil
}
