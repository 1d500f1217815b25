//go:build linux

// Package e2e tests each feature through the program, on this machine.
package e2e

import (
	"fmt"
	"os"
	"testing"

	. "langbox/tests/harness"
)

func TestMain(m *testing.M) {
	if url := os.Getenv(ClientVariable); url == "" {
		Main(m, 2) // one copy leaves a core idle, since a test mostly waits for its daemon
	} else if err := runGoClient(url); err != nil {
		fmt.Println("FAIL:", err)
		os.Exit(1)
	}
}
