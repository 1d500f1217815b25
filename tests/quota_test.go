//go:build linux

package tests

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/internal/expect"
)

const withImages = "storage: {images: true}"

// outOfSpace is a script that succeeds if $said has the message of ENOSPC or EDQUOT.
const outOfSpace = `echo "$said" | grep -qiE 'no space left|quota exceeded'`

// fills returns a script that prints how many MB, up to 64, fit in a file. Any other error than a full disk is printed too.
func fills(file string) string {
	return fmt.Sprintf(`said=$(dd if=/dev/zero of=%[1]s bs=65536 count=1024 2>&1) || %[2]s || echo "$said"; echo $((($(wc -c <%[1]s) + 524288) / 1048576))`, file, outOfSpace)
}

type sessionStorage struct {
	Workspace string `json:"workspace"`
	Error     string `json:"workspace_error"`
	Scratch   string `json:"scratch"`
	ScratchMB int    `json:"scratch_mb"`
	Root      bool   `json:"root_bounded"`
}

func (d *daemon) storage(more ...fields) sessionStorage {
	d.Helper()
	var session struct {
		Storage sessionStorage `json:"storage"`
	}
	d.must("box_create_session", d.spec(more...), &session)
	return session.Storage
}

// quotaCommand runs `langbox quota`, and returns its output.
func (s *setting) quotaCommand(args ...string) (string, error) {
	output, err := s.command(append([]string{"quota"}, args...)...).CombinedOutput()
	return string(output), err
}

// startWithImages starts a daemon whose images are released once it has stopped.
func startWithImages(t *testing.T, s setting) *daemon {
	s.operator = cmp.Or(s.operator, withImages)
	s.prepare(t)
	t.Cleanup(func() {
		if output, err := s.quotaCommand("release", "--all"); err != nil {
			t.Error(output)
		}
	})
	return startDaemon(t, s)
}

func expectQuotaToHold(t *testing.T, d *daemon, method string) {
	quota, other := fields{"workspace_quota_mb": 16}, fields{"workspace_quota_mb": 16, "session_id": "other"}
	d.prints("mkdir -p old/deep && dd if=/dev/zero of=old/deep/file bs=1048576 count=4 2>/dev/null", "")
	d.must("box_shutdown", fields{}, nil)

	expect.Equal(t, "what bounds the workspace", d.storage(quota).Workspace, method)
	sandbox := d.create(quota)
	d.prints(fills("old/deep/big"), "12", quota)
	d.prints("! said=$(dd if=/dev/zero of=second bs=65536 count=8 2>&1) && "+outOfSpace, "", other)
	d.prints("rm -f old/deep/big second", "", other)
	d.prints(`mkdir many; n=0; while [ $n -lt 9000 ] && true 2>/dev/null >many/$n; do n=$((n+1)); done; echo $(((n + 128) / 256))`, "16", quota)
	// A skill that no longer fits must not keep out the command that makes room.
	skill := fields{"extra_mounts": []fields{{"host_path": d.dir + "/box/skill", "mount_path": "/workspace/.skills/new"}}}
	writeFile(t, d.dir+"/box/skill/SKILL.md", "text")
	d.prints("rm -r many", "", other, skill)
	d.prints("cat .skills/new/SKILL.md", "text", other, skill)
	expect.Equal(t, "the session has the same sandbox", d.create(quota), sandbox)

	writeFile(t, d.workspace+"/from-langbot", "in")
	d.prints("cat from-langbot; printf out >from-sandbox", "in", quota)
	expect.Equal(t, "what LangBot reads", shell(t, `cat "$1"`, d.workspace+"/from-sandbox"), "out")

	for _, change := range []struct {
		limit int
		free  string
	}{{24, "20"}, {0, "64"}} {
		d.must("box_shutdown", fields{}, nil)
		d.prints("cat from-sandbox; "+fills("big")+"; rm big", "out"+change.free, fields{"workspace_quota_mb": change.limit})
	}

	private := fields{"session_id": "private", "host_path": nil, "workspace_quota_mb": 8}
	d.prints("ls -A; "+fills("big"), "8", private)
}

func TestAnImageHoldsAWorkspaceToItsQuota(t *testing.T) {
	forEach(t, []setting{{engine: "builtin", owner: &stranger}, {engine: "nsjail"}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		expectQuotaToHold(t, startWithImages(t, s), "image")
	})
}

func TestAnImageOutlivesItsDaemonAndCanBeReleased(t *testing.T) {
	quota := fields{"workspace_quota_mb": 16}
	d := startWithImages(t, setting{engine: "builtin"})
	d.prints("echo kept >file", "", quota)
	output, _ := d.quotaCommand("release", d.workspace)
	expect.Mentions(t, output, "a session uses the directory")
	d.stop()

	shell(t, `umount "$1" "$2"/state/volumes/*/mnt`, d.workspace, d.dir) // as a reboot does
	for _, step := range []struct{ command, listed string }{{"list", "16 MB  false"}, {"mount", "16 MB  true"}} {
		_, err := d.quotaCommand(step.command)
		expect.NoError(t, err)
		output, _ = d.quotaCommand("list")
		expect.Mentions(t, output, d.workspace, step.listed)
	}
	_, err := d.quotaCommand("release", d.workspace)
	expect.NoError(t, err)
	expect.Equal(t, "the plain directory", shell(t, `! mountpoint -q "$1" && cat "$1"/file`, d.workspace), "kept")
}

func TestADirectoryStaysWhileASessionHasPartOfIt(t *testing.T) {
	d := startWithImages(t, setting{engine: "builtin"})
	part, quota := d.workspace+"/part", fields{"session_id": "whole", "workspace_quota_mb": 16}
	writeFile(t, part+"/file", "")
	for _, holder := range []fields{
		{"host_path": part},
		{"host_path": nil, "extra_mounts": []fields{{"host_path": part, "mount_path": "/workspace/part", "mode": "rw"}}},
	} {
		d.create(holder)
		expect.Mentions(t, d.storage(quota).Error, "only while no session")
		d.must("box_shutdown", fields{}, nil)
	}
	expect.Equal(t, "what bounds the workspace at last", d.storage(quota).Workspace, "image")
}

func TestAQuotaThatCannotHoldIsNotClaimed(t *testing.T) {
	for fix, s := range map[string]setting{"storage.images: true": {engine: "builtin"}, "system service": {engine: "builtin", daemon: &stranger, operator: withImages}} {
		d := startDaemon(t, s)
		var status struct {
			Quota struct {
				Available bool   `json:"available"`
				Error     string `json:"error"`
			} `json:"hard_quota"`
		}
		if d.must("box_status", fields{}, &status); status.Quota.Available {
			t.Skip("the tests' directory has project quotas")
		}
		storage := d.storage(fields{"workspace_quota_mb": 1})
		expect.Equal(t, "what bounds the workspace", storage.Workspace, "")
		doctor, err := d.command("doctor", "--langbot", "").Output()
		expect.NoError(t, err)
		for _, text := range []string{status.Quota.Error, storage.Error, string(doctor), d.log()} {
			expect.Mentions(t, text, fix)
		}
	}
}

func TestEveryWritablePlaceHasABound(t *testing.T) {
	forEach(t, isolating, func(t *testing.T, s setting) {
		s.operator = "storage: {scratch_mb: 24}"
		d := startDaemon(t, s)
		for _, readOnly := range []bool{true, false} {
			spec := fields{"session_id": fmt.Sprint(readOnly), "read_only_rootfs": readOnly, "memory_mb": 128}
			want := sessionStorage{Scratch: "memory", ScratchMB: 24, Root: true}
			if s.daemon == nil {
				want.Scratch = "image"
			}
			expect.Equal(t, "the bounds", d.storage(spec), want)
			places := []string{"/tmp", "/var/tmp", "/dev/shm", "$HOME"}
			if !readOnly {
				places = append(places, "/etc")
			}
			for _, place := range places {
				d.prints(fmt.Sprintf(`[ $(%s) -le 32 ] && [ -s %[2]s/big ] && rm %[2]s/big`, fills(place+"/big"), place), "", spec)
				d.prints(`n=0; while [ $n -lt 9000 ] && true 2>/dev/null >`+place+`/f$n; do n=$((n+1)); done; rm `+place+`/f[0-9]*; [ $n -lt 9000 ]`, "", spec)
			}
		}
		d.must("box_shutdown", fields{}, nil)
		mounts, err := os.ReadFile("/proc/self/mountinfo")
		expect.NoError(t, err)
		expect.Equal(t, "a mount is left", strings.Contains(string(mounts), filepath.Join(d.dir, "state")), false)
	})
}

func TestTheBoundOnScratchSpaceCanBeLifted(t *testing.T) {
	forEach(t, []setting{{engine: "builtin"}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		s.operator = "storage: {scratch_mb: 0}"
		d := startDaemon(t, s)
		d.prints(fills("/tmp/big")+"; "+fills("$HOME/big"), "64\n64", fields{"memory_mb": 48})
		expect.Equal(t, "the bounds", d.storage(fields{"memory_mb": 48}), sessionStorage{Root: true})
	})
}
