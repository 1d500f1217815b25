package runtime

import (
	"context"
	"fmt"
	"log/slog"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/loose"
	"langbox/runtime/backends"
	"langbox/runtime/config"
)

type accountBackend struct {
	box.Backend
	site box.Site
}

func (*accountBackend) Traits() box.Traits { return box.E2B.Traits() }

func (*accountBackend) Probe(context.Context) (box.Abilities, error) {
	return box.Abilities{}, nil
}

func (b *accountBackend) CheckTemplate(context.Context) error {
	return box.ErrInvalid.Errorf("no template %s", b.site.Template)
}

func TestEachAccountHasOneBackend(t *testing.T) {
	r := &Runtime{State: newFixture(t).principal.runtime.State, Operator: config.DefaultOperator(), Log: slog.New(slog.DiscardHandler)}
	r.NewRemote = func(site box.Site) box.Backend { return &accountBackend{site: site} }
	p := r.NewPrincipal(Identity{Workdir: t.TempDir()}, nil)
	defer p.Close()
	choose := func(key string) backends.Choice {
		return p.choose(t.Context(), box.E2B, box.Account{APIKey: key, APIURL: "invalid"})
	}
	busy, idle := choose("busy").Backend, choose("idle").Backend
	for i := range 600 {
		if choose(fmt.Sprint(i)).Backend == busy || choose("busy").Backend != busy {
			t.Fatal("accounts are mixed up")
		}
	}
	expect.Equal(t, "the idle account is still remembered", choose("idle").Backend == idle, false)
	statuses := p.BackendStatuses(t.Context(), BackendQuery{Account: box.Account{APIKey: "k", APIURL: "invalid", Template: "t"}, CheckTemplate: true})
	expect.Mentions(t, statuses[1].Err, "no template t")

	r.Operator.RequireLimits = new(loose.Bool(true))
	expect.Mentions(t, choose("busy").Err, "require_limits")
}
