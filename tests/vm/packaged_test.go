//go:build linux && guest

package vm

import (
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const operatorFile = "/etc/langbox/config.yaml"

// packaged is the machine with a package installed.
type packaged struct {
	Site
	member box.User // tester, in the group
}

// configure replaces the operator's file, which the next connection starts the service with.
func (p *packaged) configure(t *testing.T, operator string) {
	WriteFile(t, operatorFile, operator)
	Shell(t, "systemctl stop langbox.service; systemctl reset-failed")
}

func unitState(t *testing.T, units ...string) string {
	return strings.Join(strings.Fields(Shell(t, `systemctl show --value -p ActiveState "$@"`, units...)), " ")
}

// TestPackaged follows the deb from its installation to its purge, and then the rpm. To test more, add a step.
func TestPackaged(t *testing.T) {
	needGuest(t)
	// The drop-in shortens the watchdog's period, and loads the token that the TCP step writes.
	WriteFile(t, "/run/token", "")
	WriteFile(t, "/run/systemd/system/langbox.service.d/test.conf", "[Service]\nWatchdogSec=30\nLoadCredential=token:/run/token")
	Shell(t, `dpkg -i "$1"/packages/langbox_1-1_*.deb`, Kit(""))
	p := &packaged{Site{Binary: "/usr/bin/langbox"}, box.User{UID: tester.UID, GID: tester.GID, Groups: []int{packageGroup(t)}}}
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"units", p.testUnits},
		{"a member", p.testAMember},
		{"containerd", p.testContainerd},
		{"a quota", p.testAQuota},
		{"TCP", p.testTCP},
		{"restarts", p.testRestarts},
		{"user units", p.testUserUnits},
		{"a shutdown", p.testAShutdown},
		{"upgrade, remove and purge", p.testTheEnd},
		{"rpm", p.testTheRPM},
	} {
		if !t.Run(step.name, step.run) {
			t.Log(Shell(t, "journalctl --no-pager -n 40 -u 'langbox*'"))
		}
	}
}

func (p *packaged) testUnits(t *testing.T) {
	expect.Equal(t, "systemd-analyze", Shell(t, `systemd-analyze verify --man=no /usr/lib/systemd/system/langbox*`), "")
	expect.Equal(t, "what is enabled", Shell(t, "systemctl is-enabled langbox.socket langbox-quota.service langbox-tcp.socket"), "enabled\nenabled\ndisabled")
	expect.Equal(t, "the socket and the service", unitState(t, "langbox.socket", "langbox.service"), "active inactive")
	expect.Mentions(t, Shell(t, "systemctl show --value -p After langbox.service"), "containerd.service", "docker.service")
	Shell(t, "systemctl start langbox-quota.service")
	expect.Equal(t, "who can read the operator's file", Shell(t, "stat -c '%a %U:%G' "+operatorFile), "640 root:root")
}

func (p *packaged) testAMember(t *testing.T) {
	expect.Mentions(t, p.Says(tester, "ps"), "usermod -aG langbox")
	b := p.StartBot(t, p.member, "local")
	b.ExpectToActAsItsUser()
	expect.Equal(t, "what enforces limits", b.Status().Backend.Cgroups, "systemd scopes")
	expect.Equal(t, "the limit that a hog hit", b.Exec(shellHog, small, Fields{"session_id": "hog", "network": "on"}).LimitHit, "memory")

	session := p.PS(t, p.member)[0]
	if session.MemoryBytes == 0 || session.CPUTimeMS == 0 || session.Processes[0].PIDs == 0 {
		t.Errorf("ps gave %+v", session)
	}
	expect.Equal(t, "what ties the scope to other units", Shell(t, `systemctl show --value -p Slice -p BindsTo -p PartOf "langbox-$1.scope"`, session.Sandbox), "langbox.slice")
	expect.Mentions(t, Shell(t, "journalctl --sync; journalctl -o cat -u langbox LANGBOX_EVENT=command LANGBOX_UID=1000 LANGBOX_LIMIT_HIT=memory"), "program=dd")
	expect.Equal(t, "the service's filter, and whether it has the host's mounts", Shell(t, `pid=$(systemctl show --value -p MainPID langbox)
		awk '/^Seccomp:/ { print $2 }' /proc/$pid/status; readlink /proc/$pid/ns/mnt /proc/1/ns/mnt | uniq | wc -l`), "0\n1")
	fed := func() string { return Shell(t, "systemctl show --value -p WatchdogTimestampMonotonic langbox") }
	before := fed()
	expect.Eventually(t, "the watchdog is fed", func() bool { return fed() != before })
	expect.Equal(t, "the restarts", Shell(t, "systemctl show --value -p NRestarts langbox"), "0")

	b.Kill()
	b.Launch()
	expect.Equal(t, "the process after the bridge was killed", b.ProcessState("p").Status, "running")
	b.Quit()
	Shell(t, "systemctl restart langbox.socket langbox.service")
	expect.Equal(t, "the sessions after both were restarted", len(p.PS(t, p.member)), 0)
}

func (p *packaged) testContainerd(t *testing.T) {
	p.configure(t, "containerd: {address: "+SharedContainerd(t).Socket+"}")
	b := p.StartBot(t, p.member, "docker")
	expect.Equal(t, "the engine", b.Exec("touch file").Engine, "containerd")
	expect.Equal(t, "the file's owner", Shell(t, `stat -c %u "$1/file"`, b.Workspace), "1000")
}

func (p *packaged) testAQuota(t *testing.T) {
	p.configure(t, WithImages)
	b := p.StartBot(t, p.member, "local")
	b.Prints("echo kept >file; "+Fills("big")+"; rm big", "16", Fields{"workspace_quota_mb": 16})
	b.Quit()
	Shell(t, `umount "$1" /var/lib/langbox/volumes/*/mnt; systemctl restart langbox-quota.service`, b.Workspace) // as a boot does
	expect.Equal(t, "the file, mounted and then released", Shell(t, `cat "$1/file"; langbox quota release --all; rmdir /var/lib/langbox/volumes; cat "$1/file"`, b.Workspace), "kept\nkept")
}

func (p *packaged) testTCP(t *testing.T) {
	p.configure(t, "")
	Shell(t, "systemctl start langbox-tcp.socket")
	defer Shell(t, "systemctl stop langbox-tcp.socket langbox.service")
	expect.Mentions(t, Get(t, http.DefaultClient, "http://"+RelayAddress+"/rpc/ws", nil), "503")
	expect.Mentions(t, Shell(t, "journalctl --sync; journalctl -o cat -u langbox -p err"), "needs a token", "needs a user")

	d := clientOverTCP(t)
	WriteFile(t, "/run/token", Token)
	p.configure(t, "user: tester")
	expect.Mentions(t, Get(t, http.DefaultClient, "http://"+RelayAddress+"/rpc/ws", http.Header{"X-Langbot-Instance-Id": {Instance}}), "401")
	d.Connect()
	d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir}}, nil)
	d.Prints("touch file", "")
	expect.Equal(t, "the file's owner", Shell(t, `stat -c %u "$1/file"`, d.Workspace), "1000")
	d.Must("box_shutdown", Fields{}, nil) // The session would otherwise outlive the service.
}

func (p *packaged) testUserUnits(t *testing.T) {
	p.configure(t, "")
	own := Setting{Daemon: &tester}
	expect.Mentions(t, p.Says(tester, "serve"), "cannot read the operator's rules", "chgrp")
	expect.NoError(t, os.Chown(operatorFile, 0, tester.GID))
	defer Shell(t, "chgrp root "+operatorFile)
	own.Systemctl(t, "start", "langbox.socket")
	b := p.StartBot(t, tester, "local")
	b.Prints("echo mine", "mine")
	expect.Equal(t, "what enforces limits", b.Status().Backend.Cgroups, "systemd scopes")
	expect.Equal(t, "the system's service", unitState(t, "langbox.service"), "inactive")
	b.Quit()
	own.Systemctl(t, "stop", "langbox.socket")
}

// testAShutdown stops the daemon and the scopes in one transaction, as a reboot does.
func (p *packaged) testAShutdown(t *testing.T) {
	p.configure(t, "")
	b := p.StartBot(t, p.member, "local")
	scope := "langbox-" + b.Create() + ".scope"
	b.StartProcess("p", "trap 'echo >told' TERM; touch ready; while :; do sleep 300 & wait; done", Fields{"cwd": "/workspace"})
	expect.Eventually(t, "the process is ready", func() bool { return Exists(b.Workspace + "/ready") })
	expect.Equal(t, "how long systemd waits for the scope", Shell(t, `systemctl show --value -p TimeoutStopUSec "$1"`, scope), "2s")
	b.Kill() // The bridge would start the service again.
	Shell(t, "systemctl stop langbox.service langbox.slice")
	expect.Equal(t, "whether the process got SIGTERM", Exists(b.Workspace+"/told"), true)
	expect.Equal(t, "the scopes left", Shell(t, "systemctl list-units --all --no-legend 'langbox-*.scope'"), "")
	expect.Equal(t, "the sessions of the next daemon", len(p.PS(t, p.member)), 0)
}

// upgradeAndRemove expects that a session outlives the upgrade, and that nothing runs after the removal. It returns the workspace.
func (p *packaged) upgradeAndRemove(t *testing.T, upgrade, remove string) string {
	p.configure(t, "max: {sessions: 7}")
	b := p.StartBot(t, p.member, "local")
	b.Prints("echo kept | tee file >/tmp/mark", "")
	b.StartProcess("p", "cat", Fields{"memory_mb": 100})
	relay, sandbox, before := b.Relay(), b.Create(), Shell(t, "systemctl show --value -p MainPID langbox")
	echoes := readAll(t, relay)
	expect.NoError(t, os.Chmod(operatorFile, 0o644)) // as earlier packages installed it
	Shell(t, upgrade, Kit("packages"))
	expect.Equal(t, "the mode of the operator's file after an upgrade", Shell(t, "stat -c %a "+operatorFile), "640")
	expect.Equal(t, "whether the daemon is the same", Shell(t, "systemctl show --value -p MainPID langbox") == before, false)
	expect.Equal(t, "the operator's file after an upgrade", Shell(t, "cat "+operatorFile), "max: {sessions: 7}")
	for _, next := range []string{crash, ":"} {
		b.Prints("cat file /tmp/mark", "kept\nkept")
		expect.Equal(t, "the sandbox", b.Create(), sandbox)
		expect.NoError(t, relay.Write(t.Context(), websocket.MessageText, []byte("1")))
		expect.Equal(t, "the echo", <-echoes, "1")
		expect.Equal(t, "the scope's memory", Shell(t, `systemctl show --value -p MemoryMax "langbox-$1.scope"`, sandbox), strconv.Itoa((64+512+100)<<20))
		Shell(t, next)
	}

	Shell(t, remove)
	b.Kill() // The keepers would wait a minute for another daemon.
	_ = relay.CloseNow()
	expect.Eventually(t, "no unit is left running", func() bool {
		return Shell(t, "systemctl list-units --no-legend --state=running,listening 'langbox*'") == ""
	})
	expect.Equal(t, "whether the socket is there", Exists("/run/langbox.sock"), false)
	return b.Workspace
}

// readAll passes on each message, and then the error. Only a client that reads answers the daemon's pings, and an
// emulated upgrade can take longer than the daemon waits for an answer.
func readAll(t *testing.T, relay *websocket.Conn) <-chan string {
	messages := make(chan string, 8)
	go func() {
		defer close(messages)
		for {
			_, message, err := relay.Read(t.Context())
			if err != nil {
				messages <- err.Error()
				return
			}
			messages <- string(message)
		}
	}()
	return messages
}

func (p *packaged) testTheEnd(t *testing.T) {
	workspace := p.upgradeAndRemove(t, `dpkg -i "$1"/langbox_2-1_*.deb`, "dpkg --remove langbox")
	expect.Equal(t, "whether the operator's file is there", Exists(operatorFile), true)
	WriteFile(t, "/var/lib/langbox/kept", "")
	Shell(t, "dpkg --purge langbox")
	expect.Equal(t, "what is left", Shell(t, "ls /var/lib/langbox; find /etc -name 'langbox*'"), "kept\nwritable-1000")
	expect.Equal(t, "the workspace", Shell(t, `cat "$1/file"`, workspace), "kept")
}

func (p *packaged) testTheRPM(t *testing.T) {
	Shell(t, `groupdel langbox; rpm -i "$1"/langbox-1-1.*.rpm; rpm --verify langbox`, Kit("packages"))
	p.member.Groups = []int{packageGroup(t)}
	p.testUnits(t)
	workspace := p.upgradeAndRemove(t, `rpm -U "$1"/langbox-2-1.*.rpm; systemctl is-enabled langbox.socket`, "rpm -e langbox")
	expect.Equal(t, "what is left", Shell(t, "find /etc /usr -ipath '*langbox*' | sort; ls /var/lib/langbox/runs"), "/etc/langbox\n/etc/langbox/config.yaml.rpmsave")
	expect.Equal(t, "the workspace", Shell(t, `cat "$1/file"`, workspace), "kept")
}

func packageGroup(t *testing.T) int {
	gid, err := strconv.Atoi(Shell(t, "getent group langbox | cut -d: -f3"))
	expect.NoError(t, err)
	return gid
}
