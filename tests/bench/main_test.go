//go:build linux

// Package bench measures langbox beside a baseline. `make bench` runs it.
package bench

import (
	"flag"
	"os"
	"testing"

	. "langbox/tests/harness"
)

func TestMain(m *testing.M) {
	flag.Parse()
	switch {
	case os.Getenv(echoVariable) != "":
		serveEcho()
	case TestFlag("bench") == "": // nothing will run, so no kit is needed
		m.Run()
	default:
		Main(m, 1)
	}
}
