//go:build linux

package kubernetes

import (
	"testing"

	"langbox/internal/expect"
)

func TestAPodOnAnUnknownNodeIsRefused(t *testing.T) {
	b, m := &Backend{settings: &Settings{}, watcher: &watcher{}}, &machine{}
	m.link.Store(&link{})
	expect.Mentions(t, b.awaitClosed(t.Context(), m, witness{}), "no hostIP", "kubernetes.allow_node_access")
}
