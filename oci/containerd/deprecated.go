//go:build linux

package containerd

import (
	old "langbox/internal/local"
	"langbox/oci/local"
)

// New is [NewBackend] with the earlier type of machine.
//
// Deprecated: Use [NewBackend].
func New(machine *old.Machine, store *Store, runtime string) *Backend {
	return NewBackend((*local.Machine)(machine), store, runtime)
}
