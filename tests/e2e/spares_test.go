//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestASessionFromASpareIsLikeAnyOther(t *testing.T) {
	port := HoldConnections(t)
	ForEach(t, append(slices.Clone(Isolating), Setting{Engine: "host"}), func(t *testing.T, s Setting) {
		s.Operator = "network: {host_ports: [" + port + "]}"
		d := StartDaemon(t, s)
		spare := d.AwaitSpare(Online)
		expect.Equal(t, "the sessions", d.Status().Sessions, 2)
		expect.Equal(t, "the gauge", d.Metric("langbox_spare_sandboxes"), 1)

		skills := d.SkillsAt("skill")
		expect.Equal(t, "the third session's sandbox", d.Create(Online, skills), spare)
		expect.Equal(t, "the counter", d.Metric(`langbox_session_starts_total{engine="`+s.Engine+`",spare="true"}`), 1)
		look := `id; env | cut -d= -f1 | sort; ls -A "${TMPDIR:-/tmp}" ~ | grep -v :; cat /workspace/.skills/skill/SKILL.md; echo x >"${TMPDIR:-/tmp}/mark"`
		if s.Engine != "host" {
			look += `; cut -d' ' -f5,6 /proc/self/mountinfo | sort; ls -l / | cut -c-10; grep -e ^Cap -e ^Seccomp: -e ^NoNew /proc/1/status
				bash -c ': <>/dev/tcp/localhost/` + port + `'`
		}
		onDemand := d.Exec(look, Online, skills, Fields{"session_id": "another shape", "pids_limit": 99})
		d.Prints(look, onDemand.Stdout, Online, skills)
		d.Prints("echo written >/workspace/file", "", Online, skills)
		expect.Equal(t, "the file on the host", Shell(t, `cat "$1"/file`, d.Workspace), "written")

		if s.Daemon == nil { // the others have no cgroups here
			d.End(syscall.SIGTERM)
			expect.Equal(t, "the sandboxes after a stop", len(d.Sandboxes()), 4)
			d = StartDaemon(t, d.Setting)
			d.Prints(`cat "${TMPDIR:-/tmp}/mark" /workspace/file`, "x\nwritten", Online, skills)
		}
	})
}

func TestSparesEndWithAKilledDaemonAndAreSweptUp(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		spare := d.AwaitSpare()
		agent := agentOf(t, spare)
		d.Kill()
		expect.Eventually(t, "its agent has ended", func() bool { return !slices.Contains(ProcessesWith("agent\x00"), fmt.Sprint(agent)) })

		d = StartDaemon(t, d.Setting)
		expect.Equal(t, "the sessions that were taken over", d.Status().Sessions, 2)
		expect.Eventually(t, "its cgroups and directory are gone", func() bool { return len(CgroupsOf(t, spare)) == 0 && d.SandboxDir(spare) == "" })
		if s.Engine == "containerd" {
			expect.Eventually(t, "containerd has forgotten it", func() bool {
				return !strings.Contains(fmt.Sprint(Shared.List(t, "containers"), Shared.List(t, "snapshots"), Shared.List(t, "tasks")), spare)
			})
		}
	})
}

func TestASpareThatIsDeadOrOutOfDateIsNotUsed(t *testing.T) {
	tools := Scratch(t) + "/tools"
	for name, spoil := range map[string]func(spare string){
		"dead": func(spare string) {
			agent := agentOf(t, spare)
			expect.NoError(t, syscall.Kill(agent, syscall.SIGKILL))
			expect.Eventually(t, "the agent has ended", func() bool { return !slices.Contains(ProcessesWith("agent\x00"), fmt.Sprint(agent)) })
		},
		"out of date": func(string) { expect.NoError(t, os.Rename(tools, tools+".old")) },
	} {
		t.Run(name, func(t *testing.T) {
			WriteFile(t, tools+"/version", "1")
			d := StartDaemon(t, Setting{Engine: "builtin", Operator: "jail: {read_only_paths: [" + tools + "]}"})
			spare := d.AwaitSpare()
			spoil(spare)
			WriteFile(t, tools+"/version", "2")
			d.Prints("cat "+tools+"/version", "2")
			expect.Equal(t, "what is left of the spare", d.SandboxDir(spare)+strings.Join(CgroupsOf(t, spare), " "), "")
		})
	}
}

func TestANewSessionTrustsTheHostsCurrentCertificates(t *testing.T) {
	d, renewed := StartDaemon(t, Setting{Engine: "builtin"}), Scratch(t)
	d.AwaitSpare()
	Shell(t, `echo renewed >"$1/new.pem"; mount --bind "$1" /etc/ssl/certs`, renewed)
	defer Shell(t, "umount -l /etc/ssl/certs")
	d.Prints("cat /etc/ssl/certs/new.pem", "renewed")
}

func TestTheOperatorCanTurnSparesOff(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin", Operator: "max: {spares: 0}"})
	for i := range 8 {
		d.Prints("sleep 0.05", "", Fields{"session_id": fmt.Sprint(i)})
	}
	expect.Equal(t, "the sandboxes", len(d.Sandboxes()), 8)
	expect.Equal(t, "the starts", d.Metric(`langbox_session_starts_total{engine="builtin",spare="false"}`), 8)
}

// The daemon and the agent let their own timers run late.
func TestACommandHasTheUsualTimerSlack(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		const script = "read n </proc/self/timerslack_ns; echo $n"
		d := StartDaemon(t, s)
		d.Prints(script, Shell(t, script))
	})
}
