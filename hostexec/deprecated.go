//go:build linux

package hostexec

import (
	old "langbox/internal/local"
	"langbox/oci/local"
)

// New is [NewBackend] with the earlier type of machine.
//
// Deprecated: Use [NewBackend].
func New(machine *old.Machine) *Backend {
	return NewBackend((*local.Machine)(machine))
}
