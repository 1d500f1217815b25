// Package capacity counts sessions and managed processes against two limits:
// that of a client's config, and the operator's limit for all clients of one user.
package capacity

import (
	"sync"

	"langbox/box"
	"langbox/runtime/admission/policy"
)

// A Counter counts reservations.
type Counter struct {
	mu sync.Mutex
	n  int // guarded by mu
}

// Count returns how many reservations there are.
func (c *Counter) Count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.n
}

func (c *Counter) reserve(limit int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.n >= limit {
		return false
	}
	c.n++
	return true
}

func (c *Counter) add(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.n += n
}

// Usage is what a client or a user has.
type Usage struct{ Sessions, Processes Counter }

// Users holds the usage of every user of the host.
type Users struct {
	mu    sync.Mutex
	byUID map[int]*Usage // guarded by mu
}

// NewAccount returns an account for another client of a user.
func (u *Users) NewAccount(uid int) *Account {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.byUID == nil {
		u.byUID = map[int]*Usage{}
	}
	if u.byUID[uid] == nil {
		u.byUID[uid] = &Usage{}
	}
	return &Account{user: u.byUID[uid]}
}

// Total returns the sums over all users.
func (u *Users) Total() (sessions, processes int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, usage := range u.byUID {
		sessions += usage.Sessions.Count()
		processes += usage.Processes.Count()
	}
	return sessions, processes
}

// An Account is the usage of one client. Each reservation also counts for the client's user.
type Account struct {
	Usage
	user *Usage
}

// ReserveSession counts a session until release is called, or returns a [box.ErrCapacity].
func (a *Account) ReserveSession(r policy.Rules) (release func(), err error) {
	return reserve(
		limit{&a.Sessions, int(r.Config.Limits.MaxSessions), "the limit of %d sessions is reached (limits.max_sessions)"},
		limit{&a.user.Sessions, int(r.Operator.Max.Sessions), "this user's limit of %d sessions is reached (the operator's max.sessions)"},
	)
}

// ReserveProcess is [Account.ReserveSession] for a managed process.
func (a *Account) ReserveProcess(r policy.Rules) (release func(), err error) {
	return reserve(
		limit{&a.Processes, int(r.Config.Limits.MaxManagedProcesses), "the limit of %d managed processes is reached (limits.max_managed_processes)"},
		limit{&a.user.Processes, int(r.Operator.Max.Processes), "this user's limit of %d processes is reached (the operator's max.processes)"},
	)
}

// AddProcess counts a managed process that runs already, whatever the limits are now.
func (a *Account) AddProcess() (release func()) {
	a.Processes.add(1)
	a.user.Processes.add(1)
	return releaser(&a.Processes, &a.user.Processes)
}

type limit struct {
	counter *Counter
	max     int
	refusal string // a format for max
}

func reserve(client, user limit) (release func(), err error) {
	if !client.counter.reserve(client.max) {
		return nil, box.ErrCapacity.Errorf(client.refusal, client.max)
	}
	if !user.counter.reserve(user.max) {
		client.counter.add(-1)
		return nil, box.ErrCapacity.Errorf(user.refusal, user.max)
	}
	return releaser(client.counter, user.counter), nil
}

func releaser(client, user *Counter) func() {
	return func() {
		user.add(-1)
		client.add(-1)
	}
}
