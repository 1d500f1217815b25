//go:build linux && guest

package tests

// This runs inside the VM too, but in the machine's own namespaces, where the packaged service is.

import (
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

const operatorFile = "/etc/langbox/config.yaml"

// packaged is the machine with a package installed.
type packaged struct {
	site
	member box.User // tester, in the group
}

// configure replaces the operator's file, which the next connection starts the service with.
func (p *packaged) configure(t *testing.T, operator string) {
	writeFile(t, operatorFile, operator)
	shell(t, "systemctl stop langbox.service; systemctl reset-failed")
}

func unitState(t *testing.T, units ...string) string {
	return strings.Join(strings.Fields(shell(t, `systemctl show --value -p ActiveState "$@"`, units...)), " ")
}

// TestPackaged follows the deb from its installation to its purge, and then the rpm. To test more, add a step.
func TestPackaged(t *testing.T) {
	needGuest(t)
	// The drop-in shortens the watchdog's period, and loads the token that the TCP step writes.
	writeFile(t, "/run/token", "")
	writeFile(t, "/run/systemd/system/langbox.service.d/test.conf", "[Service]\nWatchdogSec=30\nLoadCredential=token:/run/token")
	shell(t, `dpkg -i "$1"/packages/langbox_1-1_*.deb`, kit(""))
	p := &packaged{site{binary: "/usr/bin/langbox"}, box.User{UID: tester.UID, GID: tester.GID, Groups: []int{packageGroup(t)}}}
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"units", p.testUnits},
		{"a member", p.testAMember},
		{"containerd", p.testContainerd},
		{"a quota", p.testAQuota},
		{"TCP", p.testTCP},
		{"user units", p.testUserUnits},
		{"a shutdown", p.testAShutdown},
		{"upgrade, remove and purge", p.testTheEnd},
		{"rpm", p.testTheRPM},
	} {
		if !t.Run(step.name, step.run) {
			t.Log(shell(t, "journalctl --no-pager -n 40 -u 'langbox*'"))
		}
	}
}

func (p *packaged) testUnits(t *testing.T) {
	expect.Equal(t, "systemd-analyze", shell(t, `systemd-analyze verify --man=no /usr/lib/systemd/system/langbox*`), "")
	expect.Equal(t, "what is enabled", shell(t, "systemctl is-enabled langbox.socket langbox-quota.service langbox-tcp.socket"), "enabled\nenabled\ndisabled")
	expect.Equal(t, "the socket and the service", unitState(t, "langbox.socket", "langbox.service"), "active inactive")
	expect.Mentions(t, shell(t, "systemctl show --value -p After langbox.service"), "containerd.service", "docker.service")
	shell(t, "systemctl start langbox-quota.service")
	expect.Equal(t, "who can read the operator's file", shell(t, "stat -c '%a %U:%G' "+operatorFile), "640 root:root")
}

func (p *packaged) testAMember(t *testing.T) {
	expect.Mentions(t, p.says(tester, "ps"), "usermod -aG langbox")
	b := p.startBot(t, p.member, "local")
	b.expectToActAsItsUser()
	expect.Equal(t, "what enforces limits", b.status().Backend.Cgroups, "systemd scopes")
	expect.Equal(t, "the limit that a hog hit", b.exec(shellHog, small, fields{"session_id": "hog", "network": "on"}).LimitHit, "memory")

	session := p.ps(t, p.member)[0]
	if session.MemoryBytes == 0 || session.CPUTimeMS == 0 || session.Processes[0].PIDs == 0 {
		t.Errorf("ps gave %+v", session)
	}
	expect.Equal(t, "what ties the scope to other units", shell(t, `systemctl show --value -p Slice -p BindsTo -p PartOf "langbox-$1.scope"`, session.Sandbox), "langbox.slice")
	expect.Mentions(t, shell(t, "journalctl --sync; journalctl -o cat -u langbox LANGBOX_EVENT=command LANGBOX_UID=1000 LANGBOX_LIMIT_HIT=memory"), "program=dd")
	expect.Equal(t, "the service's filter, and whether it has the host's mounts", shell(t, `pid=$(systemctl show --value -p MainPID langbox)
		awk '/^Seccomp:/ { print $2 }' /proc/$pid/status; readlink /proc/$pid/ns/mnt /proc/1/ns/mnt | uniq | wc -l`), "0\n1")
	fed := func() string { return shell(t, "systemctl show --value -p WatchdogTimestampMonotonic langbox") }
	before := fed()
	expect.Eventually(t, "the watchdog is fed", func() bool { return fed() != before })
	expect.Equal(t, "the restarts", shell(t, "systemctl show --value -p NRestarts langbox"), "0")

	b.kill()
	b.launch()
	expect.Equal(t, "the process after the bridge was killed", b.processState("p").Status, "running")
	b.quit()
	shell(t, "systemctl restart langbox.socket langbox.service")
	expect.Equal(t, "the sessions after both were restarted", len(p.ps(t, p.member)), 0)
}

func (p *packaged) testContainerd(t *testing.T) {
	p.configure(t, "containerd: {address: "+sharedContainerd(t).socket+"}")
	b := p.startBot(t, p.member, "docker")
	expect.Equal(t, "the engine", b.exec("touch file").Engine, "containerd")
	expect.Equal(t, "the file's owner", shell(t, `stat -c %u "$1/file"`, b.workspace), "1000")
}

func (p *packaged) testAQuota(t *testing.T) {
	p.configure(t, withImages)
	b := p.startBot(t, p.member, "local")
	b.prints("echo kept >file; "+fills("big")+"; rm big", "16", fields{"workspace_quota_mb": 16})
	b.quit()
	shell(t, `umount "$1" /var/lib/langbox/volumes/*/mnt; systemctl restart langbox-quota.service`, b.workspace) // as a boot does
	expect.Equal(t, "the file, mounted and then released", shell(t, `cat "$1/file"; langbox quota release --all; rmdir /var/lib/langbox/volumes; cat "$1/file"`, b.workspace), "kept\nkept")
}

func (p *packaged) testTCP(t *testing.T) {
	p.configure(t, "")
	shell(t, "systemctl start langbox-tcp.socket")
	defer shell(t, "systemctl stop langbox-tcp.socket langbox.service")
	expect.Mentions(t, get(t, http.DefaultClient, "http://"+relayAddress+"/rpc/ws", nil), "503")
	expect.Mentions(t, shell(t, "journalctl --sync; journalctl -o cat -u langbox -p err"), "needs a token", "needs a user")

	d := &daemon{TB: t, address: relayAddress, workspace: scratch(t)}
	expect.NoError(t, os.Chown(d.workspace, tester.UID, tester.GID))
	writeFile(t, "/run/token", token)
	p.configure(t, "user: tester")
	expect.Mentions(t, get(t, http.DefaultClient, "http://"+relayAddress+"/rpc/ws", http.Header{"X-Langbot-Instance-Id": {instance}}), "401")
	d.connect()
	d.prints("touch file", "")
	expect.Equal(t, "the file's owner", shell(t, `stat -c %u "$1/file"`, d.workspace), "1000")
}

func (p *packaged) testUserUnits(t *testing.T) {
	p.configure(t, "")
	own := setting{daemon: &tester}
	expect.Mentions(t, p.says(tester, "serve"), "cannot read the operator's rules", "chgrp")
	expect.NoError(t, os.Chown(operatorFile, 0, tester.GID))
	defer shell(t, "chgrp root "+operatorFile)
	own.systemctl(t, "start", "langbox.socket")
	b := p.startBot(t, tester, "local")
	b.prints("echo mine", "mine")
	expect.Equal(t, "what enforces limits", b.status().Backend.Cgroups, "systemd scopes")
	expect.Equal(t, "the system's service", unitState(t, "langbox.service"), "inactive")
	b.quit()
	own.systemctl(t, "stop", "langbox.socket")
}

// testAShutdown stops the daemon and the scopes in one transaction, as a reboot does.
func (p *packaged) testAShutdown(t *testing.T) {
	p.configure(t, "")
	b := p.startBot(t, p.member, "local")
	scope := "langbox-" + b.create() + ".scope"
	b.startProcess("p", "trap 'echo >told' TERM; touch ready; while :; do sleep 300 & wait; done", fields{"cwd": "/workspace"})
	expect.Eventually(t, "the process is ready", func() bool { return exists(b.workspace + "/ready") })
	expect.Equal(t, "how long systemd waits for the scope", shell(t, `systemctl show --value -p TimeoutStopUSec "$1"`, scope), "2s")
	shell(t, "systemctl stop langbox.service langbox.slice")
	_ = b.process.Wait()
	expect.Equal(t, "whether the process got SIGTERM", exists(b.workspace+"/told"), true)
	expect.Equal(t, "the scopes left", shell(t, "systemctl list-units --all --no-legend 'langbox-*.scope'"), "")
	expect.Equal(t, "the sessions of the next daemon", len(p.ps(t, p.member)), 0)
}

// upgradeAndRemove expects that a session outlives the upgrade, and that nothing runs after the removal. It returns the workspace.
func (p *packaged) upgradeAndRemove(t *testing.T, upgrade, remove string) string {
	p.configure(t, "max: {sessions: 7}")
	b := p.startBot(t, p.member, "local")
	b.prints("echo kept | tee file >/tmp/mark", "")
	b.startProcess("p", "cat", fields{"memory_mb": 100})
	relay, sandbox, before := b.relay(), b.create(), shell(t, "systemctl show --value -p MainPID langbox")
	expect.NoError(t, os.Chmod(operatorFile, 0o644)) // as earlier packages installed it
	shell(t, upgrade, kit("packages"))
	expect.Equal(t, "the mode of the operator's file after an upgrade", shell(t, "stat -c %a "+operatorFile), "640")
	expect.Equal(t, "whether the daemon is the same", shell(t, "systemctl show --value -p MainPID langbox") == before, false)
	expect.Equal(t, "the operator's file after an upgrade", shell(t, "cat "+operatorFile), "max: {sessions: 7}")
	for _, next := range []string{"systemctl kill -s KILL --kill-who=main langbox", ":"} {
		_ = b.process.Wait() // the bridge ends with the daemon
		b.launch()
		b.prints("cat file /tmp/mark", "kept\nkept")
		expect.Equal(t, "the sandbox", b.create(), sandbox)
		expect.Equal(t, "the echo", exchange(t, relay, "1"), "1")
		expect.Equal(t, "the scope's memory", shell(t, `systemctl show --value -p MemoryMax "langbox-$1.scope"`, sandbox), strconv.Itoa((64+512+100)<<20))
		shell(t, next)
	}

	shell(t, remove)
	_ = b.process.Wait()
	expect.Equal(t, "the units left running", shell(t, "systemctl list-units --no-legend --state=running,listening 'langbox*'"), "")
	expect.Equal(t, "whether the socket is there", exists("/run/langbox.sock"), false)
	return b.workspace
}

func (p *packaged) testTheEnd(t *testing.T) {
	workspace := p.upgradeAndRemove(t, `dpkg -i "$1"/langbox_2-1_*.deb`, "dpkg --remove langbox")
	expect.Equal(t, "whether the operator's file is there", exists(operatorFile), true)
	writeFile(t, "/var/lib/langbox/kept", "")
	shell(t, "dpkg --purge langbox")
	expect.Equal(t, "what is left", shell(t, "ls /var/lib/langbox; find /etc -name 'langbox*'"), "kept\nwritable-1000")
	expect.Equal(t, "the workspace", shell(t, `cat "$1/file"`, workspace), "kept")
}

func (p *packaged) testTheRPM(t *testing.T) {
	shell(t, `groupdel langbox; rpm -i "$1"/langbox-1-1.*.rpm; rpm --verify langbox`, kit("packages"))
	p.member.Groups = []int{packageGroup(t)}
	p.testUnits(t)
	workspace := p.upgradeAndRemove(t, `rpm -U "$1"/langbox-2-1.*.rpm; systemctl is-enabled langbox.socket`, "rpm -e langbox")
	expect.Equal(t, "what is left", shell(t, "find /etc /usr -ipath '*langbox*' | sort; ls /var/lib/langbox/runs"), "/etc/langbox\n/etc/langbox/config.yaml.rpmsave")
	expect.Equal(t, "the workspace", shell(t, `cat "$1/file"`, workspace), "kept")
}

func packageGroup(t *testing.T) int {
	gid, err := strconv.Atoi(shell(t, "getent group langbox | cut -d: -f3"))
	expect.NoError(t, err)
	return gid
}
