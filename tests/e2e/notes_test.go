//go:build linux

package e2e

import (
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// lookUpLoop keeps asking for a name from the background, and returns once it has asked.
const lookUpLoop = `(while :; do getent hosts neighbour.other.test; touch /tmp/asked; sleep 0.05; done) >/dev/null 2>&1 &
	until [ -e /tmp/asked ]; do sleep 0.05; done`

// failMeanwhile fails after the background loop has asked once more.
const failMeanwhile = `for i in 1 2; do rm /tmp/asked; until [ -e /tmp/asked ]; do sleep 0.05; done; done; false`

func TestOnlyACommandThatNeededTheNetworkIsToldThatItIsOff(t *testing.T) {
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		for _, cmd := range []string{"curl -s http://packages.test", "curl -s http://" + PublicAddr, "curl -sS http://packages.test | cat"} {
			expect.Mentions(t, d.Notes(cmd), "The network is off")
		}
		for _, cmd := range []string{"false", "curl -s http://127.0.0.1:1", "echo Network is unreachable >&2; false", "getent hosts packages.test; true"} {
			expect.Equal(t, "the notes on "+cmd, d.Notes(cmd), "")
		}
		d.Exec(lookUpLoop)
		expect.Equal(t, "the notes beside a neighbour", d.Notes(failMeanwhile), "")
		expect.Mentions(t, d.Notes("curl -sS http://packages.test"), "The network is off")
	})
}

func TestARefusalGoesToTheProcessThatWasRefused(t *testing.T) {
	n := NewInternet(t)
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		s.Operator = "network: {allow: [www.example.test]}"
		d := n.StartDaemon(t, s)
		d.Exec(lookUpLoop, Online)
		d.StartProcess("server", "until [ -e /tmp/stop ]; do sleep 0.05; done; getent hosts server.other.test")
		expect.Equal(t, "the notes beside a neighbour", d.Notes(failMeanwhile, Online), "")
		notes := d.Notes("curl -s http://own.other.test; curl -s http://"+PublicAddr+"; touch /tmp/stop", Online)
		expect.Mentions(t, notes, "own.other.test", PublicAddr)
		expect.Equal(t, "the number of notes", strings.Count(notes, "[langbox]"), 2)
		preview := d.AwaitExit("server").Stderr
		expect.Mentions(t, preview, "server.other.test")
		expect.Equal(t, "the number of the server's notes", strings.Count(preview, "[langbox]"), 1)
	})
}

func TestOutputThatIsNotUTF8IsExplained(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	expect.Mentions(t, d.Notes(`printf '\304\343\272\303'`), "stdout", "not UTF-8")
	expect.Equal(t, "the notes on UTF-8", d.Notes("echo 你好"), "")
}

func TestAFullScratchSpaceIsNamed(t *testing.T) {
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		s.Operator = "storage: {scratch_mb: 16}"
		d := StartDaemon(t, s)
		expect.Mentions(t, d.Notes("head -c 40M /dev/zero > /tmp/f"), "/tmp can hold 16 MB (storage.scratch_mb)")
		expect.Equal(t, "the notes on another failure", d.Notes("false"), "")
	})
}

func TestATimeoutSparesABackgroundServerAndALossIsToldOnce(t *testing.T) {
	const lost = "The sandbox was replaced"
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d, brief := StartDaemon(t, s), Fields{"timeout_sec": 1}
		expect.Equal(t, "the notes in a new session", d.Notes("echo kept > ~/state; sleep 600 >/dev/null 2>&1 & echo $! > ~/pid"), "")
		expect.Equal(t, "the status", d.Exec("sleep 60", brief).Status, "timed_out")
		d.Kill()
		d = StartDaemon(t, d.Setting)
		expect.Equal(t, "the notes after a takeover", d.Notes(`grep kept ~/state && kill "$(cat ~/pid)" || echo '[langbox] gone' >&2`), "")

		d.Must("box_delete_session", d.Spec(), nil)
		expect.Mentions(t, d.Notes("true"), lost, "/workspace are kept")
		expect.Equal(t, "the notes on the next command", d.Notes("true"), "")

		d.Must("box_shutdown", Fields{}, nil)
		d.Stop()
		d = StartDaemon(t, d.Setting)
		d.Create()
		expect.Mentions(t, d.Notes("true"), lost)
	})
}

func TestTheOperatorChoosesTheShell(t *testing.T) {
	const script = `mkdir -p p/{a,b}; ls p | xargs; rm -r p`
	remote, _ := OnE2B(t)
	ForEach(t, append(Engines[:len(Engines):len(Engines)], remote), func(t *testing.T, s Setting) {
		for operator, want := range map[string]string{"": "{a,b}", "shell: Bash": "a b", "shell: /bin/bash": "a b", "shell: missing": "{a,b}"} {
			s.Operator = operator
			d := StartDaemon(t, s)
			d.Prints(script, want)
			d.Prints("python -c 'print(1)'; echo $PATH | cut -d: -f1", "1\n/own", Fields{"env": Fields{"PATH": "/own:/usr/bin:/bin:" + d.Exec("echo $PATH").Stdout}})
			d.Stop()
		}
	})
}

func TestAWorkspaceThatTheKernelLimitsIsNotWalked(t *testing.T) {
	quota := Later(Fields{"workspace_quota_mb": 8})
	n := StartNewest(t, Setting{Engine: "builtin"}, false)
	n.Init("network")
	n.Prints("mkdir closed; chmod 0 closed", "", quota)
	n.Prints("stat -c %a closed", "0", quota) // a walk would restore the permissions
	expect.Mentions(t, n.Notes("head -c 9M /dev/zero > big", quota), "/workspace can hold 8 MB (workspace_quota_mb)")
}
