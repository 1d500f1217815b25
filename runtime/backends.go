package runtime

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"langbox/box"
	"langbox/runtime/backends"
)

// Backend returns the backend of a session that does not name one.
func (p *Principal) Backend(ctx context.Context) backends.Choice {
	return p.choose(ctx, "", box.Account{})
}

// choose returns the backend for a family and a remote account. Zero values stand for those of the config.
func (p *Principal) choose(ctx context.Context, family box.Family, account box.Account) backends.Choice {
	choice := p.findBackend(ctx, family, account)
	if choice.Backend != nil && !p.rules().LimitsCPU(choice.Backend.Traits()) {
		choice.Abilities.Enforced.CPU = false
	}
	return choice
}

func (p *Principal) findBackend(ctx context.Context, family box.Family, account box.Account) backends.Choice {
	p.mu.Lock()
	rules, configErr, configured := p.rules(), p.configErr, p.configured || p.inherited
	if len(p.sessions) == 0 {
		p.family = rules.Config.Backend
	}
	family = cmp.Or(family, p.family)
	p.mu.Unlock()
	switch err := rules.CheckIsolation(family.Traits()); {
	case configErr != nil:
		return backends.Choice{Err: box.ErrUnavailable.Errorf("bad box config: %w", configErr)}
	case !rules.Config.Enabled:
		return backends.Choice{Err: box.ErrUnavailable.Errorf("Box is turned off: box.enabled is false")}
	case err != nil:
		return backends.Choice{Err: err}
	case family == box.Local:
		return p.backends.ChooseLocal(ctx, backends.Client{
			User: p.identity.User, Image: rules.Config.Image, Fetch: configured, HasSession: p.hasSession,
		})
	case !family.Traits().Remote:
		return p.backends.Choose(ctx, family)
	}
	site, err := rules.Config.E2B.Site(account, p.identity.Env, os.Environ())
	if err != nil {
		return backends.Unavailable(family, err)
	}
	return p.backends.ChooseRemote(ctx, family, site)
}

func (p *Principal) hasSession(family box.Family) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for s := range p.sessions {
		if s.Backend.Traits().Family == family {
			return true
		}
	}
	return false
}

// recordStart tells the choice for `local` that a session which asked for family runs on backend.
func (p *Principal) recordStart(family box.Family, backend box.Backend) {
	p.mu.Lock()
	family = cmp.Or(family, p.family)
	p.mu.Unlock()
	if family == box.Local && family.Includes(backend) {
		p.backends.RecordLocal(p.identity.User.UID, backend)
	}
}

func checkTemplate(ctx context.Context, choice backends.Choice) error {
	if remote, ok := choice.Backend.(box.TemplateChecker); ok {
		return remote.CheckTemplate(ctx)
	}
	return choice.Err
}

// QuotaMethod returns what would bound a workspace, or why nothing can and the fix.
func (p *Principal) QuotaMethod() (box.Bound, error) { return p.provisioner.QuotaMethod(p.Config()) }

// statusTimeout keeps the list of backends within the time that LangBot waits for it. A slower probe continues.
const statusTimeout = 20 * time.Second

// A Reason is why a backend cannot be used, as LangBot's web UI knows it.
type Reason string

// The reasons.
const (
	reasonPolicy      Reason = "policy_restricted"
	reasonTimeout     Reason = "probe_timeout"
	reasonKey         Reason = "authentication_failed"
	reasonEnvironment Reason = "environment_unavailable"
)

// A BackendQuery asks which backends a workspace could select.
type BackendQuery struct {
	Refresh       bool        // forget earlier answers
	Account       box.Account // for E2B; the zero value stands for the config's
	CheckTemplate bool        // E2B must also have the account's template
}

// A BackendStatus is a backend that a workspace may select, and what would be enforced there.
type BackendStatus struct {
	Family    box.Family
	Engine    string
	Err       error
	Reason    Reason // set with Err
	Enforced  box.Enforced
	Quota     bool // workspace_quota_mb is enforced here, and not only by LangBot
	Processes bool
}

// BackendStatuses probes the selectable backends concurrently.
func (p *Principal) BackendStatuses(ctx context.Context, query BackendQuery) []BackendStatus {
	timeout := statusTimeout
	if query.CheckTemplate {
		timeout *= 2
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if query.Refresh {
		p.backends.Refresh()
	}
	families := box.SelectableFamilies()
	statuses := make([]BackendStatus, len(families))
	var probes sync.WaitGroup
	for i, family := range families {
		probes.Go(func() { statuses[i] = p.backendStatus(ctx, family, query) })
	}
	probes.Wait()
	return statuses
}

func (p *Principal) backendStatus(ctx context.Context, family box.Family, query BackendQuery) BackendStatus {
	rules := p.rules()
	if err := rules.CheckFamily(family); err != nil {
		return BackendStatus{Family: family, Err: err, Reason: reasonPolicy}
	}
	choice := p.choose(ctx, family, query.Account)
	if choice.Err == nil && rules.Managed() {
		choice.Err = p.Readiness(ctx).Err()
	}
	if choice.Err == nil && query.CheckTemplate {
		choice.Err = checkTemplate(ctx, choice)
	}
	if choice.Err != nil {
		return BackendStatus{Family: family, Err: choice.Err, Reason: reasonOf(choice.Err)}
	}
	traits := choice.Backend.Traits()
	status := BackendStatus{
		Family: family, Engine: choice.Backend.Traits().Engine, Enforced: choice.Abilities.Enforced,
		Processes: !rules.Managed(),
	}
	_, noQuota := p.QuotaMethod()
	status.Quota = traits.Confined() && (noQuota == nil || rules.Config.NetworkMode)
	return status
}

func reasonOf(err error) Reason {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return reasonTimeout
	case errors.Is(err, box.ErrBadKey):
		return reasonKey
	case errors.Is(err, box.ErrForbidden):
		return reasonPolicy
	}
	return reasonEnvironment
}
