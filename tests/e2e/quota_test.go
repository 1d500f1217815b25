//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestAnImageHoldsAWorkspaceToItsQuota(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin", Owner: &Stranger}, {Engine: "nsjail"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		ExpectQuotaToHold(t, StartWithImages(t, s), "image")
	})
}

func TestAnImageOutlivesItsDaemonAndCanBeReleased(t *testing.T) {
	quota := Fields{"workspace_quota_mb": 16}
	d := StartWithImages(t, Setting{Engine: "builtin"})
	d.Prints("echo kept >file", "", quota)
	output, _ := d.QuotaCommand("release", d.Workspace)
	expect.Mentions(t, output, "a session uses the directory")
	d.Stop()

	Shell(t, `umount "$1" "$2"/state/volumes/*/mnt`, d.Workspace, d.Dir) // as a reboot does
	for _, step := range []struct{ command, listed string }{{"list", "16 MB  false"}, {"mount", "16 MB  true"}} {
		_, err := d.QuotaCommand(step.command)
		expect.NoError(t, err)
		output, _ = d.QuotaCommand("list")
		expect.Mentions(t, output, d.Workspace, step.listed)
	}
	_, err := d.QuotaCommand("release", d.Workspace)
	expect.NoError(t, err)
	expect.Equal(t, "the plain directory", Shell(t, `! mountpoint -q "$1" && cat "$1"/file`, d.Workspace), "kept")
}

func TestADirectoryStaysWhileASessionHasPartOfIt(t *testing.T) {
	d := StartWithImages(t, Setting{Engine: "builtin"})
	part, quota := d.Workspace+"/part", Fields{"session_id": "whole", "workspace_quota_mb": 16}
	WriteFile(t, part+"/file", "")
	for _, holder := range []Fields{
		{"host_path": part},
		{"host_path": nil, "extra_mounts": []Fields{{"host_path": part, "mount_path": "/workspace/part", "mode": "rw"}}},
	} {
		d.Create(holder)
		expect.Mentions(t, d.Storage(quota).Error, "only while no session")
		d.Must("box_shutdown", Fields{}, nil)
	}
	expect.Equal(t, "what bounds the workspace at last", d.Storage(quota).Workspace, "image")
}

func TestAQuotaThatCannotHoldIsNotClaimed(t *testing.T) {
	for fix, s := range map[string]Setting{"storage.images: true": {Engine: "builtin"}, "system service": {Engine: "builtin", Daemon: &Stranger, Operator: WithImages}} {
		d := StartDaemon(t, s)
		var status struct {
			Quota struct {
				Available bool   `json:"available"`
				Error     string `json:"error"`
			} `json:"hard_quota"`
		}
		if d.Must("box_status", Fields{}, &status); status.Quota.Available {
			t.Skip("the tests' directory has project quotas")
		}
		storage := d.Storage(Fields{"workspace_quota_mb": 1})
		expect.Equal(t, "what bounds the workspace", storage.Workspace, "")
		doctor, err := d.Command("doctor", "--langbot", "").Output()
		expect.NoError(t, err)
		for _, text := range []string{status.Quota.Error, storage.Error, string(doctor), d.Logged()} {
			expect.Mentions(t, text, fix)
		}
	}
}

func TestEveryWritablePlaceHasABound(t *testing.T) {
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		s.Operator = "storage: {scratch_mb: 24}"
		d := StartDaemon(t, s)
		for _, readOnly := range []bool{true, false} {
			spec := Fields{"session_id": fmt.Sprint(readOnly), "read_only_rootfs": readOnly, "memory_mb": 128}
			spec["host_path"] = nil // HOME then does not last, and is scratch space.
			want := SessionStorage{Scratch: "memory", ScratchMB: 24, Root: true}
			if s.Daemon == nil {
				want.Scratch = "image"
			}
			expect.Equal(t, "the bounds", d.Storage(spec), want)
			places := []string{"/tmp", "/var/tmp", "/dev/shm", "$HOME"}
			if !readOnly {
				places = append(places, "/etc")
			}
			for _, place := range places {
				d.Prints(fmt.Sprintf(`[ $(%s) -le 32 ] && [ -s %[2]s/big ] && rm %[2]s/big`, Fills(place+"/big"), place), "", spec)
				d.Prints(`n=0; while [ $n -lt 9000 ] && true 2>/dev/null >`+place+`/f$n; do n=$((n+1)); done; rm `+place+`/f[0-9]*; [ $n -lt 9000 ]`, "", spec)
			}
		}
		d.Must("box_shutdown", Fields{}, nil)
		mounts, err := os.ReadFile("/proc/self/mountinfo")
		expect.NoError(t, err)
		expect.Equal(t, "a mount is left", strings.Contains(string(mounts), filepath.Join(d.Dir, "state")), false)
	})
}

func TestTheBoundOnScratchSpaceCanBeLifted(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		s.Operator = "storage: {scratch_mb: 0}"
		d := StartDaemon(t, s)
		d.Prints(Fills("/tmp/big")+"; "+Fills("$HOME/big"), "64\n64", Fields{"memory_mb": 48})
		expect.Equal(t, "the bounds", d.Storage(Fields{"memory_mb": 48}), SessionStorage{Root: true})
	})
}
