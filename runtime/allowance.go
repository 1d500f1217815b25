package runtime

import (
	"sync"

	"langbox/box"
	"langbox/internal/loose"
)

// An allowance counts what each user of the host holds, over all its principals.
type allowance struct {
	mu   sync.Mutex
	held map[int]int // guarded by mu; by uid
}

func (a *allowance) take(user box.User, limit loose.Int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.held[user.UID] >= int(limit) {
		return false
	}
	if a.held == nil {
		a.held = map[int]int{}
	}
	a.held[user.UID]++
	return true
}

func (a *allowance) give(user box.User) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.held[user.UID]--; a.held[user.UID] == 0 {
		delete(a.held, user.UID)
	}
}

func (a *allowance) total() (sum int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, n := range a.held {
		sum += n
	}
	return sum
}

func errAllowance(what string, limit loose.Int) error {
	return box.ErrCapacity.Errorf("this user's limit of %d %s is reached (the operator's max.%[2]s)", limit, what)
}
