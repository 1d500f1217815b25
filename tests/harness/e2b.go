//go:build linux

package harness

import (
	"testing"

	"langbox/remote/e2btest"
)

// OnE2B starts a fake E2B service, and returns the setting of a daemon that uses it.
func OnE2B(tb testing.TB) (Setting, *e2btest.Service) {
	service := e2btest.Start(tb)
	return Setting{Engine: "e2b", Env: service.Environ()}, service
}
