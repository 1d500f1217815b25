//go:build linux

package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// TestBoxcheck runs an outside black-box suite on each engine: its default cases, and the groups that run only if they are named.
func TestBoxcheck(t *testing.T) {
	boxcheck := os.Getenv("LANGBOX_TEST_BOXCHECK")
	if boxcheck == "" {
		t.Skip("LANGBOX_TEST_BOXCHECK does not name a boxcheck")
	}
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		s.Prepare(t)
		// This case never returns, because it waits for the end of a bridge's output before it closes the input.
		without := "restart/the_bridge_outlives_the_daemon"
		if s.Engine == "containerd" { // These expect the host's time zone and npm. The test image has neither.
			without += "|programs/the_time_zone_has_a_name|programs/npm_keeps_a_global_setting"
		}
		cases := "^(?!" + without + ")(.|reach/|work/|safe/|servers/|chats/|restart/|programs/)"
		transports := []string{"ws"}
		if s.Engine == "builtin" { // a transport does not depend on the engine
			transports = append(transports, "stdio")
		}
		for _, transport := range transports {
			suite := exec.Command("python3", boxcheck, "--backend", s.Backend(), "--transport", transport,
				"--only", cases, "--", Kit("langbox"), "serve")
			suite.Env = s.Command().Env
			output, err := suite.CombinedOutput()
			t.Logf("over %s: %s", transport, strings.TrimSpace(string(output)))
			expect.NoError(t, err)
		}
	})
}
