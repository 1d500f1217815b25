//go:build linux

package tests

import (
	"strings"
	"testing"

	"langbox/internal/expect"
)

// notes returns the lines that langbox has added to a command's stderr.
func (d *daemon) notes(cmd string, more ...fields) (notes string) {
	d.Helper()
	for line := range strings.Lines(d.exec(cmd, more...).Stderr) {
		if strings.HasPrefix(line, "[langbox]") {
			notes += line
		}
	}
	return notes
}

// lookUpLoop keeps asking for a name from the background, and returns once it has asked.
const lookUpLoop = `(while :; do getent hosts neighbour.other.test; touch /tmp/asked; sleep 0.05; done) >/dev/null 2>&1 &
	until [ -e /tmp/asked ]; do sleep 0.05; done`

// failMeanwhile fails after the background loop has asked once more.
const failMeanwhile = `for i in 1 2; do rm /tmp/asked; until [ -e /tmp/asked ]; do sleep 0.05; done; done; false`

func TestOnlyACommandThatNeededTheNetworkIsToldThatItIsOff(t *testing.T) {
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		for _, cmd := range []string{"curl -s http://packages.test", "curl -s http://" + publicAddr, "curl -sS http://packages.test | cat"} {
			expect.Mentions(t, d.notes(cmd), "The network is off")
		}
		for _, cmd := range []string{"false", "curl -s http://127.0.0.1:1", "echo Network is unreachable >&2; false", "getent hosts packages.test; true"} {
			expect.Equal(t, "the notes on "+cmd, d.notes(cmd), "")
		}
		d.exec(lookUpLoop)
		expect.Equal(t, "the notes beside a neighbour", d.notes(failMeanwhile), "")
		expect.Mentions(t, d.notes("curl -sS http://packages.test"), "The network is off")
	})
}

func TestARefusalGoesToTheProcessThatWasRefused(t *testing.T) {
	n := newInternet(t)
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		s.operator = "network: {allow: [www.example.test]}"
		d := n.startDaemon(t, s)
		d.exec(lookUpLoop, online)
		d.startProcess("server", "until [ -e /tmp/stop ]; do sleep 0.05; done; getent hosts server.other.test")
		expect.Equal(t, "the notes beside a neighbour", d.notes(failMeanwhile, online), "")
		notes := d.notes("curl -s http://own.other.test; curl -s http://"+publicAddr+"; touch /tmp/stop", online)
		expect.Mentions(t, notes, "own.other.test", publicAddr)
		expect.Equal(t, "the number of notes", strings.Count(notes, "[langbox]"), 2)
		preview := d.awaitExit("server").Stderr
		expect.Mentions(t, preview, "server.other.test")
		expect.Equal(t, "the number of the server's notes", strings.Count(preview, "[langbox]"), 1)
	})
}

func TestAFullScratchSpaceIsNamed(t *testing.T) {
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		s.operator = "storage: {scratch_mb: 16}"
		d := startDaemon(t, s)
		expect.Mentions(t, d.notes("head -c 40M /dev/zero > /tmp/f"), "Out of space: /tmp and HOME", "16 MB", "storage.scratch_mb")
		expect.Equal(t, "the notes on another failure", d.notes("false"), "")
	})
}

func TestATimeoutSparesABackgroundServerAndALossIsToldOnce(t *testing.T) {
	const lost = "The sandbox was replaced"
	forEach(t, engines, func(t *testing.T, s setting) {
		d, brief := startDaemon(t, s), fields{"timeout_sec": 1}
		expect.Equal(t, "the notes in a new session", d.notes("echo kept > ~/state; sleep 600 >/dev/null 2>&1 & echo $! > ~/pid"), "")
		expect.Equal(t, "the status", d.exec("sleep 60", brief).Status, "timed_out")
		d.kill()
		d = startDaemon(t, d.setting)
		expect.Equal(t, "the notes after a takeover", d.notes(`grep kept ~/state && kill "$(cat ~/pid)" || echo '[langbox] gone' >&2`), "")

		expect.Eventually(t, "a timeout has ended the session", func() bool {
			d.exec("sleep 60", brief)
			return d.status().Sessions == 0
		})
		expect.Mentions(t, d.notes("true"), lost, "/workspace are kept")
		expect.Equal(t, "the notes on the next command", d.notes("true"), "")

		d.must("box_shutdown", fields{}, nil)
		d.stop()
		d = startDaemon(t, d.setting)
		d.create()
		expect.Mentions(t, d.notes("true"), lost)
	})
}

func TestTheOperatorChoosesTheShell(t *testing.T) {
	const script = `mkdir -p p/{a,b}; ls p | xargs; rm -r p`
	remote, _ := onE2B(t)
	forEach(t, append(engines[:len(engines):len(engines)], remote), func(t *testing.T, s setting) {
		for operator, want := range map[string]string{"": "{a,b}", "shell: Bash": "a b", "shell: /bin/bash": "a b", "shell: missing": "{a,b}"} {
			s.operator = operator
			d := startDaemon(t, s)
			d.prints(script, want)
			d.prints("python -c 'print(1)'; echo $PATH | cut -d: -f1", "1\n/own", fields{"env": fields{"PATH": "/own:/usr/bin:/bin:" + d.exec("echo $PATH").Stdout}})
			d.stop()
		}
	})
}

func TestAWorkspaceThatTheKernelLimitsIsNotWalked(t *testing.T) {
	quota := later(fields{"workspace_quota_mb": 8})
	n := startNewest(t, setting{engine: "builtin"}, false)
	n.init("network")
	n.prints("mkdir closed; chmod 0 closed", "", quota)
	n.prints("stat -c %a closed", "0", quota) // a walk would restore the permissions
	expect.Mentions(t, n.notes("head -c 9M /dev/zero > big", quota), "/workspace can hold 8 MB (workspace_quota_mb)")
}

// BenchmarkWarmExecInAFullWorkspace is the cost of a quota in network mode, with as many files as one node_modules has.
func BenchmarkWarmExecInAFullWorkspace(b *testing.B) {
	quota := later(fields{"workspace_quota_mb": 256})
	d := startNewest(b, setting{engine: "builtin"}, false)
	d.init("network")
	d.prints("seq 20000 | xargs touch", "", quota)
	beside(b, func() { d.prints("true", "", quota) }, spawnShell(b))
}
