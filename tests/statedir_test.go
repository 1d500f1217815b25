//go:build linux

package tests

import (
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
)

// mountState gives a setting a state directory on a file system of its own. The script mounts it at $1/state.
func (s *setting) mountState(t *testing.T, script string) {
	s.prepare(t)
	shell(t, `mkdir "$1/state"; `+script+`; chmod 755 "$1/state"`, s.dir)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(s.dir+"/state", unix.MNT_DETACH)) })
}

func TestAStateDirectoryOnANoexecMountGivesAHint(t *testing.T) {
	forEach(t, []setting{{engine: "builtin"}, {engine: "nsjail"}}, func(t *testing.T, s setting) {
		s.mountState(t, `mount -t tmpfs -o noexec none "$1/state"`)
		expect.Mentions(t, s.invoke(t, "", "run", "true").stderr, s.dir+"/state is on a noexec mount", "--state-dir")
		report, findings := s.examine(t)
		expect.Equal(t, "doctor's success", report.OK, false)
		expect.Mentions(t, findings["engine."+s.engine].Text, "noexec mount")
	})
}

func TestADaemonStartsWhileTheStateDiskIsFull(t *testing.T) {
	// tmpfs refuses only data. ext4 also refuses a new directory.
	for name, mount := range map[string]string{
		"tmpfs": `mount -t tmpfs -o size=24m none "$1/state"`,
		"ext4":  `mke2fs -q -t ext4 -b 4096 -m 0 "$1/disk" 32M; mount -o loop,nodelalloc "$1/disk" "$1/state"`,
	} {
		t.Run(name, func(t *testing.T) {
			s := setting{engine: "builtin"}
			s.mountState(t, mount)
			socket := s.dir + "/s"
			operator := site{kit("langbox"), []string{"LANGBOX_SOCKET=" + socket}}
			d := launchDaemon(t, s, "--socket", socket)
			d.connect()
			d.must("box_init", fields{"local": fields{"host_root": d.dir + "/box"}}, nil)
			d.prints("echo kept >/tmp/mark", "")
			victim := d.create(fields{"session_id": "victim"})

			for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
				d.end(signal)
				shell(t, `! cat /dev/zero >>"$1/state/filler"; while mktemp -d -p "$1/state"; do [ "$2" = ext4 ] || break; done`, d.dir, name)
				d = launchDaemon(t, s, "--socket", socket)
				expect.Mentions(t, d.log(), "the disk of the state directory is full")
				expect.Eventually(t, "both sessions are listed", func() bool { return len(operator.ps(t, superuser)) == 2 })
			}
			d.connect()
			_, err := d.try("true", fields{"session_id": "new"})
			expect.Mentions(t, err, "is full", "langbox kill")
			_, findings := s.examine(t)
			expect.Mentions(t, findings["state"], "error", "is full")
			expect.Equal(t, "the output of kill", operator.says(superuser, "kill", victim), "")
			expect.Equal(t, "the sessions left", len(operator.ps(t, superuser)), 1)

			expect.NoError(t, os.Remove(d.dir+"/state/filler"))
			expect.Eventually(t, "a new session starts", func() bool {
				_, err := d.try("echo new >/tmp/mark", fields{"session_id": "new"})
				return err == nil
			})
			d.end(syscall.SIGTERM)
			d = launchDaemon(t, s, "--socket", socket)
			d.connect()
			d.prints("cat /tmp/mark", "kept")
			d.prints("cat /tmp/mark", "new", fields{"session_id": "new"})
			d.stop()
			expect.Equal(t, "the runs left", shell(t, `ls "$1/state/runs"`, d.dir), "")
		})
	}
}
