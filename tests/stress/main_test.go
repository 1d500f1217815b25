//go:build linux

// Package stress tests many sessions, injected faults and floods. `make stress` runs the long form.
package stress

import (
	"testing"

	. "langbox/tests/harness"
)

func TestMain(m *testing.M) { Main(m, 1) }
