package box

import (
	"context"
	"errors"
)

// ErrBadKey reports that a remote service refuses an account's key.
var ErrBadKey = errors.New("E2B does not accept the API key")

// A Remote is a [Backend] whose sandboxes are whole machines elsewhere. They share no
// kernel with the host, so their mounts are copies, and each sandbox is a [Syncer].
// As a sandbox costs money, its Probe asks the service and starts none.
type Remote interface {
	Backend

	// CheckTemplate starts and kills a sandbox of the account's template.
	// Its error is an [ErrInvalid] if there is no such template.
	CheckTemplate(ctx context.Context) error
}

// A Syncer is a [Sandbox] that holds copies of its mounts. The host's changes
// arrive before a command starts, and the sandbox's before Wait returns.
type Syncer interface {
	// Sync copies the changes of both sides now, while commands may still be running.
	Sync(ctx context.Context) error
}

// A Site is an [Account] made concrete: it has a key, a template and a whole APIURL.
type Site struct {
	Account
	Domain string // of sandboxes, if neither SandboxURL nor the service names one
}
