package runtime

import (
	"context"

	"langbox/box"
)

// chooseRemote returns the E2B backend for an account, or for the configured one if that is the zero value.
func (p *Principal) chooseRemote(ctx context.Context, _ box.Account) Choice {
	return p.runtime.Choose(ctx, box.E2B)
}

// Remotes keeps the remote backends, one for each account.
type Remotes struct{}
