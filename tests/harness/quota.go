//go:build linux

package harness

import (
	"cmp"
	"fmt"
	"testing"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/expect"
)

const WithImages = "storage: {images: true}"

// outOfSpace is a script that succeeds if $said has the message of ENOSPC or EDQUOT.
const outOfSpace = `echo "$said" | grep -qiE 'no space left|quota exceeded'`

// Fills returns a script that prints how many MB, up to 64, fit in a file. Any other error than a full disk is printed too.
func Fills(file string) string {
	return fmt.Sprintf(`said=$(dd if=/dev/zero of=%[1]s bs=65536 count=1024 2>&1) || %[2]s || echo "$said"; echo $((($(wc -c <%[1]s) + 524288) / 1048576))`, file, outOfSpace)
}

type SessionStorage struct {
	Workspace string `json:"workspace"`
	Error     string `json:"workspace_error"`
	Scratch   string `json:"scratch"`
	ScratchMB int    `json:"scratch_mb"`
	Root      bool   `json:"root_bounded"`
}

func (d *Daemon) Storage(more ...Fields) SessionStorage {
	d.Helper()
	var session struct {
		Storage SessionStorage `json:"storage"`
	}
	d.Must("box_create_session", d.Spec(more...), &session)
	return session.Storage
}

// QuotaCommand runs `langbox quota`, and returns its output.
func (s *Setting) QuotaCommand(args ...string) (string, error) {
	output, err := s.Command(append([]string{"quota"}, args...)...).CombinedOutput()
	return string(output), err
}

// StartWithImages starts a daemon whose images are released once it has stopped.
func StartWithImages(t *testing.T, s Setting) *Daemon {
	s.Operator = cmp.Or(s.Operator, WithImages)
	s.Prepare(t)
	t.Cleanup(func() {
		if output, err := s.QuotaCommand("release", "--all"); err != nil {
			t.Error(output)
		}
	})
	return StartDaemon(t, s)
}

func ExpectQuotaToHold(t *testing.T, d *Daemon, method string) {
	quota, other := Fields{"workspace_quota_mb": 16}, Fields{"workspace_quota_mb": 16, "session_id": "other"}
	d.Prints("mkdir -p old/deep && dd if=/dev/zero of=old/deep/file bs=1048576 count=4 2>/dev/null", "")
	d.Must("box_shutdown", Fields{}, nil)

	expect.Equal(t, "what bounds the workspace", d.Storage(quota).Workspace, method)
	sandbox := d.Create(quota)
	d.Prints(Fills("old/deep/big"), "12", quota)
	d.Prints("! said=$(dd if=/dev/zero of=second bs=65536 count=8 2>&1) && "+outOfSpace, "", other)
	d.Prints("rm -f old/deep/big second", "", other)
	d.Prints(`mkdir many; n=0; while [ $n -lt 9000 ] && true 2>/dev/null >many/$n; do n=$((n+1)); done; echo $(((n + 128) / 256))`, "16", quota)
	// A skill that no longer fits must not keep out the command that makes room.
	skill := Fields{"extra_mounts": []Fields{{"host_path": d.Dir + "/box/skill", "mount_path": "/workspace/.skills/new"}}}
	WriteFile(t, d.Dir+"/box/skill/SKILL.md", "text")
	d.Prints("rm -r many", "", other, skill)
	d.Prints("cat .skills/new/SKILL.md", "text", other, skill)
	expect.Equal(t, "the session has the same sandbox", d.Create(quota), sandbox)

	WriteFile(t, d.Workspace+"/from-langbot", "in")
	d.Prints("cat from-langbot; printf out >from-sandbox", "in", quota)
	expect.Equal(t, "what LangBot reads", Shell(t, `cat "$1"`, d.Workspace+"/from-sandbox"), "out")

	for _, change := range []struct {
		limit int
		free  string
	}{{24, "20"}, {0, "64"}} {
		d.Must("box_shutdown", Fields{}, nil)
		d.Prints("cat from-sandbox; "+Fills("big")+"; rm big", "out"+change.free, Fields{"workspace_quota_mb": change.limit})
	}

	private := Fields{"session_id": "private", "host_path": nil, "workspace_quota_mb": 8}
	d.Prints("ls -A; "+Fills("big"), "8", private)
}

// ExpectScratchToLeaveTheReserve needs a state directory with 150 to 1,000 MB above the reserve.
func ExpectScratchToLeaveTheReserve(t *testing.T, d *Daemon, reserve disk.Reserve, method string) {
	idle, hoarder := Fields{"session_id": "idle"}, Fields{"session_id": "hoarder"}
	expect.Equal(t, "the scratch space", d.Storage(hoarder).Scratch, method)
	d.Prints(Writes("/tmp/kept", 10), "", idle)

	// The writer is stopped, and loses nothing.
	ExpectStoppedByTheDisk(t, d.Exec("echo kept >/tmp/first; cat /dev/zero >/tmp/big", hoarder))
	ExpectHalfOfTheReserve(t, reserve, d.Dir+"/state")
	d.Prints("sync /tmp/big && cat /tmp/first", "kept", hoarder)

	// Its files are the largest use, so they go when another session needs the space.
	d.Prints("for i in $(seq 60); do head -c 1M /dev/zero >>/tmp/kept; sleep 0.02; done", "", idle)
	expect.Mentions(t, d.Exec("true", hoarder).Stderr, "The sandbox was replaced", box.MachineDisk.Shortage())
	expect.Equal(t, "the evictions", d.Metric(`langbox_evictions_total{limit="machine_disk"}`), 1)
	expect.Eventually(t, "the space is free again", func() bool { return reserve.Check(d.Dir+"/state", 0) == nil })
	d.Prints("sync /tmp/kept && wc -c </tmp/kept", fmt.Sprint(70<<20), idle)
}

func ExpectStoppedByTheDisk(t *testing.T, result ExecResult) {
	t.Helper()
	expect.Equal(t, "the limit", result.LimitHit, string(box.MachineDisk))
	expect.Mentions(t, result.Stderr, "[langbox] Out of space", "ceiling.free_disk_mb")
}

func ExpectHalfOfTheReserve(t *testing.T, reserve disk.Reserve, dir string) {
	t.Helper()
	space, err := reserve.MeasureWithInodes(dir)
	expect.NoError(t, err)
	if t.Logf("%d of %d MB are free", space.Free>>20, space.Reserved>>20); space.IsCritical() {
		t.Error("too little is free")
	}
}
