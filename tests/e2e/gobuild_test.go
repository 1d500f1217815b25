//go:build linux

package e2e

import (
	"os"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// A plain build enables cgo wherever there is a C compiler, and does not embed the agent.
func TestAPlainGoBuildWorks(t *testing.T) {
	bin := Scratch(t)
	output := Shell(t, `cd ../..
		for agent in "$PWD"/cmd/langbox/internal/agentbin/built/*/langbox-agent; do
			printf '{"Replace": {"%s": ""}}' "$agent" >"$1/without-agent.json"
		done
		CGO_ENABLED=1 "$LANGBOX_TEST_GO" build -overlay "$1/without-agent.json" -o "$1" ./cmd/... 2>&1`, bin)
	expect.Equal(t, "the output of the build", output, "")
	plain := []string{"sh", "-c", `shift; exec "$0" "$@"`, bin + "/langbox"}

	ForEach(t, Engines, func(t *testing.T, s Setting) {
		s.Wrapper = plain
		d := StartDaemon(t, s)
		d.Prints("echo hello", "hello", Fields{"session_id": "online", "network": "on"})
		if s.Engine != "host" {
			d.Prints(`grep -hE '^(CapPrm|CapEff|Seccomp):' /proc/[0-9]*/task/*/status 2>/dev/null | sort -u | xargs`, "CapEff: 0000000000000000 CapPrm: 0000000000000000 Seccomp: 2")
		}
	})

	expect.NoError(t, os.Chown(bin+"/langbox-agent", Stranger.UID, Stranger.GID))
	expect.Mentions(t, (&Setting{Engine: "builtin", Wrapper: plain}).Invoke(t, "", "run", "true").Stderr, "same owner", "go install")
}
