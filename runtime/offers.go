package runtime

import (
	"context"
	"errors"
	"sync"
	"time"

	"langbox/box"
)

// offerPatience keeps the list within the time that LangBot waits for it. A probe that takes longer goes on.
const offerPatience = 20 * time.Second

// A Reason is why a backend cannot be used, as LangBot's web UI knows it.
type Reason string

// The reasons.
const (
	reasonPolicy      Reason = "policy_restricted"
	reasonTimeout     Reason = "probe_timeout"
	reasonKey         Reason = "authentication_failed"
	reasonEnvironment Reason = "environment_unavailable"
)

// A Survey asks which backends a workspace could pick.
type Survey struct {
	Refresh       bool        // forget earlier answers
	Account       box.Account // for E2B; the zero value is the configured one
	CheckTemplate bool        // E2B must have the account's template too
}

// An Offer is a backend that a workspace may pick, and what would hold there.
type Offer struct {
	Family    box.Family
	Engine    string
	Err       error
	Reason    Reason // set with Err
	Enforced  box.Enforced
	Quota     bool // workspace_quota_mb is enforced here, and not only by LangBot
	Processes bool
}

// Offers probes the backends side by side.
func (p *Principal) Offers(ctx context.Context, survey Survey) []Offer {
	patience := offerPatience
	if survey.CheckTemplate {
		patience *= 2
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if survey.Refresh {
		p.runtime.forgetProbes()
	}
	offers := []Offer{{Family: box.Docker}, {Family: box.E2B}, {Family: box.Nsjail}}
	var probes sync.WaitGroup
	for i := range offers {
		probes.Go(func() { p.fillOffer(ctx, &offers[i], survey) })
	}
	probes.Wait()
	return offers
}

func (p *Principal) fillOffer(ctx context.Context, o *Offer, survey Survey) {
	c := p.Config()
	if c.Admission.Required && o.Family != box.Nsjail {
		o.Err, o.Reason = errors.New("managed mode allows only nsjail"), reasonPolicy
		return
	}
	choice := p.choose(ctx, o.Family, survey.Account)
	if o.Err = choice.Err; o.Err == nil && bool(c.Admission.Required) {
		o.Err = p.Readiness(ctx).Err()
	}
	if o.Err == nil && survey.CheckTemplate && o.Family == box.E2B {
		o.Err = p.CheckTemplate(ctx, survey.Account)
	}
	switch {
	case o.Err == nil:
		_, noQuota := p.quotaMethod(c)
		o.Engine, o.Enforced, o.Processes = choice.Backend.Engine(), choice.Abilities.Enforced, !bool(c.Admission.Required)
		o.Enforced.CPU = o.Enforced.CPU && (o.Family != box.Docker || c.LimitContainers)
		o.Quota = hasScratch(o.Family) && (noQuota == nil || c.NetworkMode)
	case errors.Is(o.Err, context.DeadlineExceeded):
		o.Reason = reasonTimeout
	case errors.Is(o.Err, box.ErrBadKey):
		o.Reason = reasonKey
	case errors.Is(o.Err, box.ErrForbidden):
		o.Reason = reasonPolicy
	default:
		o.Reason = reasonEnvironment
	}
}

// forgetProbes drops the answers that are in. One that is under way is as fresh as any.
func (r *Runtime) forgetProbes() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for backend, p := range r.probes {
		if isClosed(p.done) {
			delete(r.probes, backend)
		}
	}
}
