//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// ownersLeft lists what is below the tenant's directories of chats and messages.
func ownersLeft(d *Daemon) string {
	return Shell(d, `cd "$1/box/default"; find chats messages -mindepth 2 2>/dev/null || true`, d.Dir)
}

func TestALostSandboxLeavesOnlyWhatItsChatHasWritten(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Prints("echo kept >~/file", "", d.Chat("writer"))
	sandboxes := []string{d.Create(d.Chat("writer")), d.Create(d.Chat("reader"))}
	d.Kill()
	for _, sandbox := range sandboxes {
		expect.NoError(t, os.Remove(d.SandboxDir(sandbox)+"/agent.sock"))
	}
	d = StartDaemon(t, d.Setting)
	expect.Equal(t, "the reader's directory is left", Exists(filepath.Dir(d.ChatWorkspace("reader"))), false)
	d.Prints("cat ~/file", "kept", d.Chat("writer"))
}

func TestAChatHasItsOwnComputer(t *testing.T) {
	ForEach(t, append(Isolating, Setting{Engine: "host"}), func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		first, second := d.Chat("person_1"), d.Chat("person_2")
		d.Prints("echo before >old", "")
		d.Prints("echo mine | tee file ~/file >/dev/null; echo ours >/shared/file; cat /shared/old", "before", first)
		d.Prints("cat file ~/file /shared/file 2>/dev/null; :", "ours", second)
		d.Prints("cat file", "ours")

		d.Stop()
		d = StartDaemon(t, d.Setting)
		d.Prints("cat file ~/file; rm file ~/file", "mine\nmine", first)
		messages := d.Dir + "/box/default/messages/" + Scope.Namespace()
		d.Prints("touch file ~/file", "", Fields{"session_id": "7", "host_path": messages + "/a/workspace"})
		d.Prints("touch ~/file", "", Fields{"session_id": "8"})
		d.Stop()
		expect.Equal(t, "what is left of chats with no files, and of messages", ownersLeft(d), "")
	})
}

func TestALastingHomeKeepsTheImagesFiles(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	for _, readOnly := range []bool{true, false} {
		chat := Fields{"session_id": fmt.Sprint("chat-", readOnly), "read_only_rootfs": readOnly}
		d.Prints("test -s ~/.profile && echo 'export A=kept' >>~/.profile", "", chat)
		d.Must("box_delete_session", chat, nil)
		d.Prints("echo $A; test -s ~/.bashrc", "kept", chat)
	}
}

func TestAChatsChangesToASkillStayInThatChat(t *testing.T) {
	ForEach(t, Isolating, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		first, second, dir := d.Chat("person_1"), d.Chat("person_2"), d.PlantSkill("report")
		skills := d.SkillMounts()
		const change = "cd .skills/report; rm -r scripts; mkdir scripts; echo changed | tee scripts/run data"
		d.Prints(change, "changed", first, skills)
		d.Exec("find /workspace -mindepth 1 -delete", second, skills)
		d.Prints("ls .skills/*; cat .skills/*/scripts/run", "SKILL.md\nscripts\noriginal", second, skills)
		d.Exec("cd .skills/report; find . -mindepth 1 -delete", second, skills)
		expect.Equal(t, "the skill's files", Shell(t, `cd "$1"; ls; cat scripts/run`, dir), "SKILL.md\nscripts\noriginal")

		if s.Daemon == nil { // the others have no cgroups here, through which the next daemon would find the agent
			d.End(syscall.SIGTERM)
			d = StartDaemon(t, d.Setting)
		}
		d.Prints("cat .skills/*/scripts/run; touch /tmp/same", "changed", first, skills)
		d.PlantSkill("other")
		skills = d.SkillMounts()
		d.Prints("test -e /tmp/same && echo new >.skills/other/file && cat .skills/*/file", "new", first, skills)
		d.Must("box_delete_session", first, nil)
		Shell(t, `chmod -R u+r "$1"`, dir) // This is no update.
		d.Prints("cat .skills/*/scripts/run; touch /tmp/same", "originalchanged", first, skills)
		const lease = `python3 -c 'from fcntl import *; fcntl(0, F_SETLEASE, F_RDLCK)' <.skills/other/SKILL.md`
		expect.Mentions(t, d.Exec(lease, second, skills).Stderr, "Operation not permitted")

		time.Sleep(20 * time.Millisecond) // The kernel's clock for files is coarse.
		Shell(t, `echo more >>"$1/SKILL.md"`, dir)
		for _, name := range []string{"scripts/run", "scripts/new"} {
			d.Must("box_write_skill_file", Fields{"name": "report", "path": name, "content": "updated "}, nil)
		}
		d.Prints("cd .skills/report; cat scripts/run scripts/new data; test -e /tmp/same", "updated updated changed",
			first, skills)
		d.Prints("cat .skills/report/scripts/run.old-*", "changed", first, skills)
		d.Prints("cat .skills/report/scripts/run", "updated", second, skills)
	})
}

func TestTheQuotaCoversAllOfAChatsFiles(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.PlantSkill("report")
	for i, file := range []string{"$HOME/big", ".skills/report/big", "/shared/big"} {
		chat := d.Chat(fmt.Sprint("person_", i))
		_, err := d.Try(Writes(file, 12), chat, d.SkillMounts(), Fields{"workspace_quota_mb": 8})
		expect.Mentions(t, err, "exceeds its quota")
	}
	// Neither the files of others count, nor what the chat has in a skill that has gone.
	d.Prints(Writes("own", 6), "", d.Chat("person_1"), Fields{"workspace_quota_mb": 8})
}

func TestABackgroundJobKeepsItsSession(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin", Operator: "chats: {idle_sec: 2, job_sec: 3600}"})
	d.Prints("(until [ -e stop ]; do sleep 0.02; done) >/dev/null 2>&1 &", "", Fields{"session_id": "working"})
	d.Prints("sleep 1000 >/dev/null 2>&1 &", "", Fields{"session_id": "sleeping"})
	expect.Eventually(t, "the idle session has ended", func() bool { return d.Status().Sessions == 1 })
	d.Must("box_get_session", Fields{"session_id": "working"}, nil)
	WriteFile(t, d.Workspace+"/stop", "")
	expect.Eventually(t, "the other has ended", func() bool { return d.Status().Sessions == 0 })

	d = StartDaemon(t, Setting{Engine: "builtin", Operator: "chats: {idle_sec: 1, job_sec: 2}"})
	d.Prints("(while sleep 0.02; do :; done) >/dev/null 2>&1 &", "")
	expect.Eventually(t, "a job has a limit", func() bool { return d.Status().Sessions == 0 })
}

func TestTheOperatorSeesAndFreesTheDisk(t *testing.T) {
	d := StartDaemon(t, WithSocket(t, Setting{Engine: "builtin", Owner: &Stranger}))
	for id, mb := range map[string]int{"old": 3, "new\x1b[2J": 2, "busy": 1} {
		const hide = "; mkdir ~/dir; mv file ~/dir; chmod 0 ~/dir; touch -d 2200-01-01 ."
		if d.Prints(Writes("file", mb)+hide, "", d.Chat(id)); id != "busy" {
			d.Must("box_delete_session", d.Chat(id), nil)
		}
	}
	d.StartPythonServer(firstID, nil).Answers(Writes("file", 4), "")
	Shell(t, `touch -d 2020-01-02 "$1"/.. "$1"/../*`, d.ChatWorkspace("old"))
	expect.Mentions(t, d.CLI("du"), "4.0M  in use", "server  python3 "+firstID+"\n3.0M  2020-01-02", `"new\x1b[2J"`)

	expectNone(t, d.CLI("du"), "2200-")
	expect.Mentions(t, d.CLI("rm", "--unused-days", "30"), "old", "Nothing was removed")
	d.CLI("rm", "--unused-days", "30", "--yes")
	for name, want := range map[string]string{"old": "0 chats or MCP", "busy": "in use", "python3": "in use"} {
		expect.Mentions(t, Invoke(t, d.Command("rm", "-y", name), "").Stderr, want)
	}

	d.Stop()
	WriteFile(t, d.Dir+"/data/config.yaml", "box: {local: {host_root: box}}")
	d.CLI("rm", "--config", d.Dir+"/data/config.yaml", "-y", "python3", "busy")
	servers, err := os.ReadDir(d.Dir + "/box/default/servers/" + Scope.Namespace())
	expect.Equal(t, "the servers left", []any{len(servers), err}, []any{0, nil})
	expect.Mentions(t, d.CLI("du", "--json", "--config", d.Dir+"/data/config.yaml"), `"id": "new\u001b[2J"`)
}
