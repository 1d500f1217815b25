package runtime

import (
	"context"

	"langbox/box"
	"langbox/runtime/backends"
	"langbox/runtime/readiness"
)

// Readiness returns the state of managed mode under the config in force, no older than its readiness_cache_sec.
func (p *Principal) Readiness(ctx context.Context) *readiness.Readiness {
	rules := p.rules()
	return p.readiness.Check(ctx, readiness.Subject{
		Rules: rules, Host: p.host(rules.Config), Hidden: p.ownDirs(rules.Config),
		Choose:        func(ctx context.Context) backends.Choice { return p.choose(ctx, "", box.Account{}) },
		MakeWorkspace: func() error { return p.makeDefaultWorkspace(rules.Config) },
	})
}
