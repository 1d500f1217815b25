//go:build linux

package jail

import (
	old "langbox/internal/local"
	"langbox/oci/local"
)

// New is [NewBackend] with the earlier type of machine.
//
// Deprecated: Use [NewBackend].
func New(machine *old.Machine, engine string, readOnlyPaths []string) *Backend {
	return NewBackend((*local.Machine)(machine), engine, readOnlyPaths)
}
