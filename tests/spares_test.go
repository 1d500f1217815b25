//go:build linux

package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

// awaitSpare asks for two sessions of a shape, and returns the id of the spare that follows.
func (d *daemon) awaitSpare(more ...fields) string {
	d.Helper()
	used := []string{d.create(append(more, fields{"session_id": "first"})...), d.create(append(more, fields{"session_id": "second"})...)}
	expect.Eventually(d, "a spare is ready", func() bool { return d.status().Spares == 1 })
	spares := slices.DeleteFunc(d.sandboxes(), func(id string) bool { return slices.Contains(used, id) })
	if len(spares) != 1 {
		d.Fatalf("the sandboxes without a session: %q", spares)
	}
	return spares[0]
}

func (d *daemon) sandboxes() (ids []string) {
	sockets, _ := filepath.Glob(d.dir + "/state/runs/*/*/agent.sock")
	for _, socket := range sockets {
		if dir := filepath.Dir(socket); !exists(dir + "/keeper") {
			ids = append(ids, filepath.Base(dir))
		}
	}
	return ids
}

func TestASessionFromASpareIsLikeAnyOther(t *testing.T) {
	port := holdConnections(t)
	forEach(t, append(slices.Clone(isolating), setting{engine: "host"}), func(t *testing.T, s setting) {
		s.operator = "network: {host_ports: [" + port + "]}"
		d := startDaemon(t, s)
		spare := d.awaitSpare(online)
		expect.Equal(t, "the sessions", d.status().Sessions, 2)
		expect.Equal(t, "the gauge", d.metric("langbox_spare_sandboxes"), 1)

		skills := d.skillsAt("skill")
		expect.Equal(t, "the third session's sandbox", d.create(online, skills), spare)
		expect.Equal(t, "the counter", d.metric(`langbox_session_starts_total{engine="`+s.engine+`",spare="true"}`), 1)
		look := `id; env | cut -d= -f1 | sort; ls -A "${TMPDIR:-/tmp}" ~ | grep -v :; cat /workspace/.skills/skill/SKILL.md; echo x >"${TMPDIR:-/tmp}/mark"`
		if s.engine != "host" {
			look += `; cut -d' ' -f5,6 /proc/self/mountinfo | sort; ls -l / | cut -c-10; grep -e ^Cap -e ^Seccomp: -e ^NoNew /proc/1/status
				bash -c ': <>/dev/tcp/localhost/` + port + `'`
		}
		onDemand := d.exec(look, online, skills, fields{"session_id": "another shape", "pids_limit": 99})
		d.prints(look, onDemand.Stdout, online, skills)
		d.prints("echo written >/workspace/file", "", online, skills)
		expect.Equal(t, "the file on the host", shell(t, `cat "$1"/file`, d.workspace), "written")

		if s.daemon == nil { // the others have no cgroups here
			d.end(syscall.SIGTERM)
			expect.Equal(t, "the sandboxes after a stop", len(d.sandboxes()), 4)
			d = startDaemon(t, d.setting)
			d.prints(`cat "${TMPDIR:-/tmp}/mark" /workspace/file`, "x\nwritten", online, skills)
		}
	})
}

func TestSparesEndWithAKilledDaemonAndAreSweptUp(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		spare := d.awaitSpare()
		agent := agentOf(t, spare)
		d.kill()
		expect.Eventually(t, "its agent has ended", func() bool { return !slices.Contains(processesWith("agent\x00"), fmt.Sprint(agent)) })

		d = startDaemon(t, d.setting)
		expect.Equal(t, "the sessions that were taken over", d.status().Sessions, 2)
		expect.Eventually(t, "its cgroups and directory are gone", func() bool { return len(cgroupsOf(t, spare)) == 0 && d.sandboxDir(spare) == "" })
		if s.engine == "containerd" {
			expect.Eventually(t, "containerd has forgotten it", func() bool {
				return !strings.Contains(fmt.Sprint(shared.list(t, "containers"), shared.list(t, "snapshots"), shared.list(t, "tasks")), spare)
			})
		}
	})
}

func TestASpareThatIsDeadOrOutOfDateIsNotUsed(t *testing.T) {
	tools := scratch(t) + "/tools"
	for name, spoil := range map[string]func(spare string){
		"dead": func(spare string) {
			agent := agentOf(t, spare)
			expect.NoError(t, syscall.Kill(agent, syscall.SIGKILL))
			expect.Eventually(t, "the agent has ended", func() bool { return !slices.Contains(processesWith("agent\x00"), fmt.Sprint(agent)) })
		},
		"out of date": func(string) { expect.NoError(t, os.Rename(tools, tools+".old")) },
	} {
		t.Run(name, func(t *testing.T) {
			writeFile(t, tools+"/version", "1")
			d := startDaemon(t, setting{engine: "builtin", operator: "jail: {read_only_paths: [" + tools + "]}"})
			spare := d.awaitSpare()
			spoil(spare)
			writeFile(t, tools+"/version", "2")
			d.prints("cat "+tools+"/version", "2")
			expect.Equal(t, "what is left of the spare", d.sandboxDir(spare)+strings.Join(cgroupsOf(t, spare), " "), "")
		})
	}
}

func TestANewSessionTrustsTheHostsCurrentCertificates(t *testing.T) {
	d, renewed := startDaemon(t, setting{engine: "builtin"}), scratch(t)
	d.awaitSpare()
	shell(t, `echo renewed >"$1/new.pem"; mount --bind "$1" /etc/ssl/certs`, renewed)
	defer shell(t, "umount -l /etc/ssl/certs")
	d.prints("cat /etc/ssl/certs/new.pem", "renewed")
}

func TestTheOperatorCanTurnSparesOff(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin", operator: "max: {spares: 0}"})
	for i := range 8 {
		d.prints("sleep 0.05", "", fields{"session_id": fmt.Sprint(i)})
	}
	expect.Equal(t, "the sandboxes", len(d.sandboxes()), 8)
	expect.Equal(t, "the starts", d.metric(`langbox_session_starts_total{engine="builtin",spare="false"}`), 8)
}

// The daemon and the agent let their own timers run late.
func TestACommandHasTheUsualTimerSlack(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		const script = "read n </proc/self/timerslack_ns; echo $n"
		d := startDaemon(t, s)
		d.prints(script, shell(t, script))
	})
}
