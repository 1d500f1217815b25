//go:build linux

package tests

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"langbox/internal/expect"
)

// TestBoxcheck runs an outside black-box suite on each engine: its default cases, and the groups that run only if they are named.
func TestBoxcheck(t *testing.T) {
	boxcheck := os.Getenv("LANGBOX_TEST_BOXCHECK")
	if boxcheck == "" {
		t.Skip("LANGBOX_TEST_BOXCHECK does not name a boxcheck")
	}
	forEach(t, engines, func(t *testing.T, s setting) {
		s.prepare(t)
		transports := []string{"ws"}
		if s.engine == "builtin" { // a transport does not depend on the engine
			transports = append(transports, "stdio")
		}
		for _, transport := range transports {
			suite := exec.Command("python3", boxcheck, "--backend", s.backend(), "--transport", transport, "--only", ".|reach/|work/|safe/", "--", kit("langbox"), "serve")
			suite.Env = s.command().Env
			output, err := suite.CombinedOutput()
			t.Logf("over %s: %s", transport, strings.TrimSpace(string(output)))
			expect.NoError(t, err)
		}
	})
}
