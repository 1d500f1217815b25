//go:build linux

package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestAStateDirectoryOnANoexecMountGivesAHint(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "nsjail"}}, func(t *testing.T, s Setting) {
		s.MountState(t, `mount -t tmpfs -o noexec none "$1/state"`)
		expect.Mentions(t, s.Invoke(t, "", "run", "true").Stderr, s.Dir+"/state is on a noexec mount", "--state-dir")
		report, findings := s.Examine(t)
		expect.Equal(t, "doctor's success", report.OK, false)
		expect.Mentions(t, findings["engine."+s.Engine].Text, "noexec mount")
	})
}

func TestADaemonStartsWhileTheStateDiskIsFull(t *testing.T) {
	// tmpfs refuses only data. ext4 also refuses a new directory.
	for name, mount := range map[string]string{
		"tmpfs": `mount -t tmpfs -o size=24m none "$1/state"`,
		"ext4":  `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 32M; mount -o loop,nodelalloc "$1/disk" "$1/state"`,
	} {
		t.Run(name, func(t *testing.T) {
			s := Setting{Engine: "builtin"}
			s.MountState(t, mount)
			socket := s.Dir + "/s"
			operator := Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + socket}}
			d := LaunchDaemon(t, s, "--socket", socket)
			d.Connect()
			d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir + "/box"}}, nil)
			d.Prints("echo kept >/tmp/mark", "")
			victim := d.Create(Fields{"session_id": "victim"})

			for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
				d.End(signal)
				Shell(t, `! cat /dev/zero >>"$1/state/filler"; while mktemp -d -p "$1/state"; do [ "$2" = ext4 ] || break; done`, d.Dir, name)
				d = LaunchDaemon(t, s, "--socket", socket)
				expect.Mentions(t, d.Logged(), "the disk of the state directory is full")
				expect.Eventually(t, "both sessions are listed", func() bool { return len(operator.PS(t, Superuser)) == 2 })
			}
			d.Connect()
			_, err := d.Try("true", Fields{"session_id": "new"})
			expect.Mentions(t, err, "is full", "langbox kill")
			_, findings := s.Examine(t)
			expect.Mentions(t, findings["state"], "error", "is full")
			expect.Equal(t, "the output of kill", operator.Says(Superuser, "kill", victim), "")
			expect.Equal(t, "the sessions left", len(operator.PS(t, Superuser)), 1)

			expect.NoError(t, os.Remove(d.Dir+"/state/filler"))
			expect.Eventually(t, "a new session starts", func() bool {
				_, err := d.Try("echo new >/tmp/mark", Fields{"session_id": "new"})
				return err == nil
			})
			d.End(syscall.SIGTERM)
			d = LaunchDaemon(t, s, "--socket", socket)
			d.Connect()
			d.Prints("cat /tmp/mark", "kept")
			d.Prints("cat /tmp/mark", "new", Fields{"session_id": "new"})
			d.Stop()
			expect.Equal(t, "the runs left", Shell(t, `ls "$1/state/runs"`, d.Dir), "")
		})
	}
}

func TestTheImageKeepsItsStateInItsVolume(t *testing.T) {
	overlayOver(t, "/var/lib")
	data := Scratch(t)
	image := Shell(t, `sed -n 's/^ENV //p' ../../packaging/container/Containerfile`)
	s := Setting{Engine: "builtin", Env: []string{"LANGBOX_STATE_DIR=", "LANGBOT_BOX_DATA_DIR=" + data}}
	s.Env = append(s.Env, strings.Fields(image)...)
	StartDaemon(t, s).Create()
	expect.Equal(t, "what is in LangBot's directory", Shell(t, `ls -A "$1"`, data), "")
	expect.Equal(t, "the volume has the state", Exists("/var/lib/langbox/id"), true)
}
