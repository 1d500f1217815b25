// Package capacity counts sessions and managed processes against two limits:
// that of a client's config, and the operator's limit for all clients of one user.
package capacity

import (
	"sync"

	"langbox/box"
	"langbox/runtime/admission/policy"
)

// Usage is what a client, a user or the daemon has.
type Usage struct{ Sessions, Processes int }

// A Ledger holds the usage of every user of the host.
type Ledger struct {
	mu    sync.Mutex // guards the rest, and every account
	users map[int]*Usage
	total Usage
}

// An Account is the usage of one client. Each reservation also counts for the client's user.
type Account struct {
	ledger       *Ledger
	client, user *Usage
}

// NewAccount returns an account for another client of a user.
func (l *Ledger) NewAccount(uid int) *Account {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.users == nil {
		l.users = map[int]*Usage{}
	}
	if l.users[uid] == nil {
		l.users[uid] = &Usage{}
	}
	return &Account{l, &Usage{}, l.users[uid]}
}

// Total returns the sums over all users.
func (l *Ledger) Total() (sessions, processes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.total.Sessions, l.total.Processes
}

// Usage returns what the client has.
func (a *Account) Usage() Usage {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	return *a.client
}

// Reserve counts more until it is released, or returns a [box.ErrCapacity].
func (a *Account) Reserve(more Usage, r policy.Rules) error {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	client, user := r.Config.Limits, r.Operator.Max
	refuse := box.ErrCapacity.Errorf
	switch {
	case more.Sessions > 0 && a.client.Sessions >= int(client.MaxSessions):
		return refuse("the limit of %d sessions is reached (limits.max_sessions)", client.MaxSessions)
	case more.Sessions > 0 && a.user.Sessions >= int(user.Sessions):
		return refuse("this user's limit of %d sessions is reached (the operator's max.sessions)", user.Sessions)
	case more.Processes > 0 && a.client.Processes >= int(client.MaxManagedProcesses):
		return refuse("the limit of %d managed processes is reached (limits.max_managed_processes)",
			client.MaxManagedProcesses)
	case more.Processes > 0 && a.user.Processes >= int(user.Processes):
		return refuse("this user's limit of %d processes is reached (the operator's max.processes)", user.Processes)
	}
	a.addLocked(more)
	return nil
}

// Add changes the counts, whatever the limits are. A negative change releases a reservation.
func (a *Account) Add(change Usage) {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	a.addLocked(change)
}

func (a *Account) addLocked(change Usage) {
	for _, usage := range []*Usage{a.client, a.user, &a.ledger.total} {
		usage.Sessions += change.Sessions
		usage.Processes += change.Processes
	}
}
