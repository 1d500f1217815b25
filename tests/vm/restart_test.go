//go:build linux && guest

package vm

import (
	"cmp"
	"os"
	"strconv"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// crash returns once the daemon has gone.
const crash = `pid=$(systemctl show --value -p MainPID langbox); kill -9 "$pid"
	while [ -e "/proc/$pid" ]; do sleep 0.1; done`

// disturb takes the service through restarts, reloads and crashes, and installs the package again.
func disturb(t *testing.T, orderly func(what string, times int, do func()), crashes func(times int, crash func())) {
	times, _ := strconv.Atoi(cmp.Or(os.Getenv("LANGBOX_TEST_ROUNDS"), "1"))
	orderly("a restart", times, func() { Shell(t, "systemctl restart langbox") })
	orderly("a reload", times, func() { Shell(t, "systemctl reload langbox") })
	if times > 1 {
		orderly("an upgrade", 1, func() { Shell(t, `dpkg -i "$1"/langbox_2-1_*.deb`, Kit("packages")) })
	}
	crashes(times, func() { Shell(t, crash) })
}

func (p *packaged) testRestarts(t *testing.T) {
	WriteFile(t, "/run/token", Token)
	p.configure(t, "user: tester")
	Shell(t, "systemctl start langbox-tcp.socket")
	defer Shell(t, "systemctl stop langbox-tcp.socket langbox.service")

	b := p.StartBot(t, p.member, "local")
	d := clientOverTCP(t)
	control := d.ConnectAs(LangBotsAgent)
	d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir}}, nil)
	for _, client := range []*Daemon{b.Daemon, d} {
		client.Create()
		client.StartProcess("p", TrafficServer)
	}

	bridged, direct := b.StartTraffic(b.Relay()), d.StartTraffic(d.AttachAs(LangBotsAgent, "p"))
	disturb(t, func(what string, times int, do func()) {
		bridged.ExpectNoFailureThrough(what, times, func() { direct.ExpectNoFailureThrough(what, 1, do) })
	}, func(times int, crash func()) {
		bridged.ExpectOnlyCallsInFlightToFail(times, func() { direct.ExpectOnlyCallsInFlightToFail(1, crash) })
	})
	bridged.Stop()
	direct.Stop()

	WriteFile(t, operatorFile, "user: tester\nmax: {sesions: 1}")
	refusal := Shell(t, "! systemctl reload langbox; journalctl --sync; journalctl -o cat -n 10 -u langbox")
	expect.Mentions(t, refusal, "the old settings stay", "line 2")
	d.Must("box_shutdown", Fields{}, nil)
	expect.NoError(t, control.CloseNow())
	b.Quit()
}

// clientOverTCP returns a client with directories that tester may write to. Dir is for its host_root.
func clientOverTCP(t *testing.T) *Daemon {
	d := &Daemon{TB: t, Address: RelayAddress, Workspace: Scratch(t), Setting: Setting{Dir: Scratch(t)}}
	for _, dir := range []string{d.Workspace, d.Dir} {
		expect.NoError(t, os.Chown(dir, tester.UID, tester.GID))
	}
	return d
}
