//go:build linux

package jail

import (
	"path/filepath"
	"slices"

	"langbox/box"
	"langbox/internal/gateway"
	"langbox/internal/statedir"
)

// trustGateway covers the host's bundles of certificates with one that also has the gateway's authority.
func (b *Backend) trustGateway(u *userland, shape *box.Shape) error {
	certificates := b.machine.Certificates(shape)
	if certificates == nil {
		return nil
	}
	for _, path := range gateway.SystemBundles {
		if slices.Contains(u.Shared, path) {
			u.Stores = append(u.Stores, path)
		}
		if resolved, err := filepath.EvalSymlinks(path); err == nil && u.visible(resolved) {
			u.Stores = append(u.Stores, resolved)
		}
	}
	slices.Sort(u.Stores)
	u.Stores = slices.Compact(u.Stores)
	u.Bundle = filepath.Join(shape.Dir, "store.pem")
	if err := statedir.WritePublic(u.Bundle, string(certificates.Bundle)); err != nil {
		return err
	}
	// No bundle is sure to keep the authority: the kernel drops a mount when the host replaces the file below it.
	return certificates.Record(shape.Dir, "")
}
