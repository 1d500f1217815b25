package runtime

import (
	"context"

	"langbox/box"
	"langbox/runtime/backends"
	"langbox/runtime/readiness"
)

// A Check is one thing that managed mode needs, by its name on the wire.
type Check string

// Findings has, for each check, why it fails, or nil.
type Findings map[Check]error

// Readiness is the state of managed mode at one moment.
type Readiness struct {
	Choice    Choice
	Findings  Findings
	AllowSoft bool // the storage checks count as passed
}

// Readiness returns the state of managed mode under the config in force, no older than its readiness_cache_sec.
func (p *Principal) Readiness(ctx context.Context) *Readiness {
	r := p.checkReadiness(ctx)
	return &Readiness{Choice: Choice(r.Choice), Findings: convertKeys[Check](r.Findings), AllowSoft: r.AllowSoft}
}

func (p *Principal) checkReadiness(ctx context.Context) *readiness.Readiness {
	rules := p.rules()
	return p.readiness.Check(ctx, readiness.Subject{
		Rules: rules, Host: p.host(rules.Config), Hidden: p.ownDirs(rules.Config),
		Choose:        func(ctx context.Context) backends.Choice { return p.choose(ctx, "", box.Account{}) },
		MakeWorkspace: func() error { return p.makeDefaultWorkspace(rules.Config) },
	})
}

// Passed reports whether a check counts as passed.
func (r *Readiness) Passed(check Check) bool { return r.inner().Passed(readiness.Check(check)) }

// Err returns a [box.ErrNotReady] that names each failed check and its cause, or nil.
func (r *Readiness) Err() error { return r.inner().Err() }

func (r *Readiness) inner() *readiness.Readiness {
	return &readiness.Readiness{Findings: convertKeys[readiness.Check](r.Findings), AllowSoft: r.AllowSoft}
}

func convertKeys[To, From ~string](findings map[From]error) map[To]error {
	converted := make(map[To]error, len(findings))
	for check, err := range findings {
		converted[To(check)] = err
	}
	return converted
}
