//go:build linux

package e2e

import (
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestAQuotaCoversSkillsWithOrWithoutTheKernel(t *testing.T) {
	for name, operator := range map[string]string{"checked": "", "in an image": "storage: {images: true}"} {
		t.Run(name, func(t *testing.T) {
			d := StartDaemon(t, Setting{Engine: "builtin", Operator: operator})
			t.Cleanup(func() { d.Stop(); _ = d.Command("quota", "release", "--all").Run() })
			skill := d.Dir + "/box/skills/one"
			WriteFile(t, skill+"/SKILL.md", "")
			quota := Fields{
				"workspace_quota_mb": 8,
				"extra_mounts":       []Fields{{"host_path": skill, "mount_path": "/workspace/.skills/one"}},
			}
			other := Fields{"session_id": "other"}
			d.Prints(Writes("small", 3)+"; "+Writes("/tmp/big", 20), "", quota)
			otherSandbox := d.Create(quota, other)

			// A short command, a long one, and a background process.
			big := Writes(".skills/one/big", 6)
			for _, cmd := range []string{big, big + "; sleep 100", "(sleep 0.5; " + big + ") >/dev/null 2>&1 &"} {
				if _, err := d.Try(cmd, quota); cmd[0] != '(' {
					expect.Mentions(t, err, "BoxValidationError", "quota of 8 MB")
				}
				expect.Eventually(t, "the writer's session has ended", func() bool { return d.Status().Sessions == 1 })
				refused := d.Exec("echo more >more", quota)
				expect.Equal(t, "the write has failed", refused.ExitCode != 0, true)
				expect.Mentions(t, refused.Stderr, "quota of 8 MB", "Commands cannot write")
				d.Prints("echo more >more", "", quota, other)
				d.Prints("rm .skills/one/big", "", quota)
				d.Prints("echo more >more", "", quota)
			}
			expect.Equal(t, "the other session's sandbox", d.Create(quota, other), otherSandbox)
		})
	}
}

func TestAQuotaIsCheckedWhereLangBotCannotSeeTheWorkspace(t *testing.T) {
	d, quota := StartDaemon(t, Setting{Engine: "builtin"}), Fields{"workspace_quota_mb": 8}
	_, err := d.Try(Writes("big", 9), quota)
	expect.Mentions(t, err, "BoxValidationError", "quota of 8 MB")
	d.Prints("rm big", "", quota)
	d.Prints(Writes("big", 7), "", quota)
}

func TestManyEmptyFilesDoNotHideAWriter(t *testing.T) {
	d, quota := StartDaemon(t, Setting{Engine: "builtin"}), Fields{"workspace_quota_mb": 1}
	_, err := d.Try("mkdir a; (cd a; seq 300 | xargs touch); mkdir b; "+Writes("b/big", 4), quota)
	expect.Mentions(t, err, "BoxValidationError", "workspace_quota_mb")
	d.Prints("rm -r a b", "", quota)
	d.Prints("echo more >more", "", quota)
}

func TestAQuotaStopsAWriterThatHidesItsWrites(t *testing.T) {
	// Nobody reaps these children, so the kernel adds their writes to no process.
	const writer = `import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for i in range(600):
    if os.fork() == 0:
        os.write(os.open(f"part{i}", os.O_WRONLY | os.O_CREAT), bytes(100_000))
        os._exit(0)
    time.sleep(0.1)`
	d, quota := StartDaemon(t, Setting{Engine: "builtin"}), Fields{"workspace_quota_mb": 2}
	idle := d.Create(quota, Fields{"session_id": "idle"})
	d.Prints("python3 -c '"+writer+"' >/dev/null 2>&1 &", "", quota)
	expect.Eventually(t, "the writer's session has ended", func() bool { return d.Status().Sessions == 1 })
	expect.Equal(t, "the writer has finished", Exists(d.Workspace+"/part599"), false)
	expect.Equal(t, "the idle session's sandbox", d.Create(quota, Fields{"session_id": "idle"}), idle)
}
