//go:build linux

package tests

import (
	"testing"

	"langbox/internal/expect"
)

func TestAQuotaCoversSkillsWithOrWithoutTheKernel(t *testing.T) {
	for name, operator := range map[string]string{"checked": "", "in an image": "storage: {images: true}"} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, setting{engine: "builtin", operator: operator})
			t.Cleanup(func() { d.stop(); _ = d.command("quota", "release", "--all").Run() })
			skill := d.dir + "/box/skills/one"
			writeFile(t, skill+"/SKILL.md", "")
			quota := fields{
				"workspace_quota_mb": 8,
				"extra_mounts":       []fields{{"host_path": skill, "mount_path": "/workspace/.skills/one"}},
			}
			other := fields{"session_id": "other"}
			d.prints(writes("small", 3)+"; "+writes("/tmp/big", 20), "", quota)
			otherSandbox := d.create(quota, other)

			// A short command, a long one, and a background process.
			big := writes(".skills/one/big", 6)
			for _, cmd := range []string{big, big + "; sleep 100", "(sleep 0.5; " + big + ") >/dev/null 2>&1 &"} {
				if _, err := d.try(cmd, quota); cmd[0] != '(' {
					expect.Mentions(t, err, "BoxValidationError", "quota of 8 MB")
				}
				expect.Eventually(t, "the writer's session has ended", func() bool { return d.status().Sessions == 1 })
				refused := d.exec("echo more >more", quota, other)
				expect.Equal(t, "the write has failed", refused.ExitCode != 0, true)
				expect.Mentions(t, refused.Stderr, "quota of 8 MB", "Commands cannot write")
				d.prints("rm .skills/one/big", "", quota, other)
				d.prints("echo more >more", "", quota, other)
			}
			expect.Equal(t, "the other session's sandbox", d.create(quota, other), otherSandbox)
		})
	}
}

func TestAQuotaIsCheckedWhereLangBotCannotSeeTheWorkspace(t *testing.T) {
	d, quota := startDaemon(t, setting{engine: "builtin"}), fields{"workspace_quota_mb": 8}
	_, err := d.try(writes("big", 9), quota)
	expect.Mentions(t, err, "BoxValidationError", "quota of 8 MB")
	d.prints("rm big", "", quota)
	d.prints(writes("big", 7), "", quota)
}
