//go:build linux

package tests

import (
	"os"
	"testing"

	"langbox/internal/expect"
)

// A plain build enables cgo wherever there is a C compiler, and does not embed the agent.
func TestAPlainGoBuildWorks(t *testing.T) {
	bin := scratch(t)
	output := shell(t, `cd ..
		for agent in "$PWD"/cmd/langbox/internal/agentbin/built/*/langbox-agent; do
			printf '{"Replace": {"%s": ""}}' "$agent" >"$1/without-agent.json"
		done
		CGO_ENABLED=1 "$LANGBOX_TEST_GO" build -overlay "$1/without-agent.json" -o "$1" ./cmd/... 2>&1`, bin)
	expect.Equal(t, "the output of the build", output, "")
	plain := []string{"sh", "-c", `shift; exec "$0" "$@"`, bin + "/langbox"}

	forEach(t, engines, func(t *testing.T, s setting) {
		s.wrapper = plain
		d := startDaemon(t, s)
		d.prints("echo hello", "hello", fields{"session_id": "online", "network": "on"})
		if s.engine != "host" {
			d.prints(`grep -hE '^(CapPrm|CapEff|Seccomp):' /proc/[0-9]*/task/*/status 2>/dev/null | sort -u | xargs`, "CapEff: 0000000000000000 CapPrm: 0000000000000000 Seccomp: 2")
		}
	})

	expect.NoError(t, os.Chown(bin+"/langbox-agent", stranger.UID, stranger.GID))
	expect.Mentions(t, (&setting{engine: "builtin", wrapper: plain}).invoke(t, "", "run", "true").stderr, "same owner", "go install")
}
