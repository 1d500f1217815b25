package runtime

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"

	"langbox/box"
)

// maxRemotes bounds the accounts that are remembered. One that is forgotten costs another probe, and its sessions go on.
const maxRemotes = 256

// Remotes keeps the remote backends, one for each account.
type Remotes struct {
	// New makes a backend that holds nothing but through its sandboxes, and so needs no Close.
	New func(box.Site) box.Remote

	mu     sync.Mutex
	recent []knownRemote // guarded by mu; the longest unused first
}

type knownRemote struct {
	site    box.Site
	backend box.Remote
}

// chooseRemote returns the E2B backend for an account, or for the configured one if that is the zero value.
func (p *Principal) chooseRemote(ctx context.Context, account box.Account) (choice Choice) {
	r := p.runtime
	site, err := p.Config().E2B.Site(account, p.identity.Env, os.Environ())
	switch {
	case r.Remotes.New == nil:
		err = errors.New("it is not supported on this system")
	case err == nil:
		err = r.Operator.E2B.Permit(site)
	}
	if err == nil {
		choice.Backend = r.remote(site)
		choice.Abilities, err = r.Probe(ctx, choice.Backend)
	}
	if err != nil {
		// With no backend named, status cannot take the empty Abilities for a lack of isolation.
		return Choice{Err: box.ErrUnavailable.Errorf("backend e2b cannot be used: %w", err)}
	}
	return choice
}

// CheckTemplate reports whether an account, or the configured one if that is the zero value, can start its template.
func (p *Principal) CheckTemplate(ctx context.Context, account box.Account) error {
	choice := p.choose(ctx, box.E2B, account)
	if remote, ok := choice.Backend.(box.Remote); ok {
		return remote.CheckTemplate(ctx)
	}
	return choice.Err
}

func (r *Runtime) remote(site box.Site) box.Remote {
	remotes := &r.Remotes
	remotes.mu.Lock()
	defer remotes.mu.Unlock()
	known := knownRemote{site: site}
	if i := slices.IndexFunc(remotes.recent, func(other knownRemote) bool { return other.site == site }); i >= 0 {
		known = remotes.recent[i]
		remotes.recent = slices.Delete(remotes.recent, i, i+1)
	} else {
		known.backend = remotes.New(site)
	}
	if len(remotes.recent) == maxRemotes {
		r.mu.Lock()
		delete(r.probes, remotes.recent[0].backend)
		r.mu.Unlock()
		remotes.recent = slices.Delete(remotes.recent, 0, 1)
	}
	remotes.recent = append(remotes.recent, known)
	return known.backend
}
