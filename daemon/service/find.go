package service

import (
	"net/http"
	"slices"
	"strings"

	"langbox/box"
)

// find returns the session that a request names, and the id of the process if the request names one.
// What has ended counts too. Otherwise the full id of an ended session could match a running session as a prefix.
func (r *Registry) find(request *http.Request, user box.User) (session *Session, process string, err error) {
	if session, err = findSession(r.addEnded(user, r.running(user)), request.FormValue("name")); err != nil {
		return nil, "", err
	}
	name := request.FormValue("process")
	if name == "" {
		return session, "", nil
	}
	found := firstMatches(session.Processes,
		func(p Process) bool { return p.ID == name },
		func(p Process) bool { return strings.HasPrefix(p.ID, name) })
	switch len(found) {
	case 0:
		return nil, "", box.ErrNoProcess.Errorf("session %s has no managed process %.200s: see `langbox ps -a`",
			session.ID, name)
	case 1:
		return session, found[0].ID, nil
	}
	return nil, "", box.ErrInvalid.Errorf("the ids of %d managed processes start with %.80q: "+
		"give more of the id, which `langbox ps -a --json` shows", len(found), name)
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
	found := firstMatches(sessions,
		func(s Session) bool { return s.Sandbox == name }, // No session's id can hide a sandbox.
		func(s Session) bool { return s.ID == name && s.owner != nil },
		func(s Session) bool { return s.ID == name },
		func(s Session) bool { return strings.HasPrefix(s.Sandbox, name) || strings.HasPrefix(s.ID, name) })
	switch {
	case len(found) == 0 || name == "":
		return nil, box.ErrNoSession.Errorf("no sandbox or session is called %.80q: see `langbox ps -a`", name)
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
