//go:build linux

package jail

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"langbox/box"
	"langbox/internal/gateway"
	"langbox/internal/statedir"
)

// trustGateway covers the host's trust stores with ones that also have the gateway's authority.
func (b *Backend) trustGateway(u *userland, shape *box.Shape) error {
	certificates := b.machine.Certificates(shape)
	if certificates == nil {
		return nil
	}
	bundle := filepath.Join(shape.Dir, "store.pem")
	if err := statedir.WritePublic(bundle, string(certificates.Bundle)); err != nil {
		return err
	}
	u.Replaced, u.links = map[string]string{}, maps.Clone(u.links)
	for _, path := range gateway.SystemBundles {
		if slices.Contains(u.Shared, path) {
			u.Replaced[path] = bundle
		}
		if resolved, err := filepath.EvalSymlinks(path); err == nil && u.visible(resolved) {
			u.Replaced[resolved] = bundle
		}
	}
	for path, content := range certificates.Replacements(u.SearchPath()) {
		if !u.visible(path) {
			continue
		}
		u.Replaced[path] = filepath.Join(shape.Dir, fmt.Sprint("cover", len(u.Replaced)))
		if err := statedir.WritePublic(u.Replaced[path], string(content)); err != nil {
			return err
		}
	}
	for path, target := range gateway.Links(u.SearchPath()) {
		if !u.visible(path) {
			u.links[path] = target
		}
	}
	// No bundle is sure to keep the authority: the kernel drops a mount when the host replaces the file below it.
	return certificates.Record(shape.Dir, "")
}
