//go:build linux

package tests

import (
	"net"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

// occupyRelayPort stands for another program that listens where LangBot dials.
func occupyRelayPort(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", relayAddress)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (b *bot) expectNoProcessWithoutThePort() {
	b.Helper()
	b.prints("echo works", "works")
	start := fields{"session_id": "s", "spec": fields{"process_id": "new", "command": "cat"}}
	expect.Mentions(b, b.call("box_start_managed_process", start, nil), "relay port", relayAddress, "already in use")
	err := b.call("box_get_managed_process", fields{"session_id": "s", "process_id": "new"}, nil)
	expect.Mentions(b, err, "BoxManagedProcessNotFoundError")
}

func TestNoProcessStartsWhileAnotherProgramHasTheRelayPort(t *testing.T) {
	for name, prepare := range map[string]func(*testing.T) site{
		"with the service": func(t *testing.T) site {
			_, site := startService(t, setting{})
			return site
		},
		"with a service that has the same port on another address": func(t *testing.T) site {
			socket := scratch(t) + "/s"
			launchDaemon(t, setting{engine: "builtin"}, "--socket", socket, "--host", "127.0.0.2", "--ws-control-port", "5410")
			return site{kit("langbox"), []string{"LANGBOX_SOCKET=" + socket}}
		},
		"without the service": func(t *testing.T) site {
			dir := scratch(t)
			return site{kit("langbox"), []string{"LANGBOX_SOCKET=" + dir + "/absent", "LANGBOX_STATE_DIR=" + dir + "/state"}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			other := occupyRelayPort(t)
			b := prepare(t).startBot(t, superuser, "nsjail")
			b.expectNoProcessWithoutThePort()

			expect.NoError(t, other.Close())
			b.startProcess("p", "cat")
			expect.Equal(t, "the echo once the port is free", exchange(t, b.relay(), "{}"), "{}")
		})
	}
}

func TestABridgeSharesAControlPortOnEveryAddress(t *testing.T) {
	socket := scratch(t) + "/s"
	launchDaemon(t, setting{engine: "builtin"}, "--socket", socket, "--host", "0.0.0.0", "--ws-control-port", "5410")
	b := site{kit("langbox"), []string{"LANGBOX_SOCKET=" + socket}}.startBot(t, superuser, "nsjail")
	b.create()
	b.startProcess("p", "cat")
	expect.Equal(t, "the echo", exchange(t, b.relay(), "{}"), "{}")
}

func TestNoProcessIsReportedAsRunningAfterTheRelayPortWasLost(t *testing.T) {
	socket := scratch(t) + "/s"
	d := launchDaemon(t, setting{engine: "builtin"}, "--socket", socket)
	b := site{kit("langbox"), []string{"LANGBOX_SOCKET=" + socket}}.startBot(t, superuser, "nsjail")
	b.create()
	b.startProcess("p", "cat")
	b.startProcess("ended", "exit 3")
	b.awaitExit("ended")
	expect.NoError(t, d.process.Process.Signal(syscall.SIGTERM))
	expect.NoError(t, d.process.Wait())
	_ = b.process.Wait() // The bridge ends with the daemon.

	other := occupyRelayPort(t)
	launchDaemon(t, d.setting, "--socket", socket)
	b.launch()
	t.Cleanup(b.quit)
	b.expectNoProcessWithoutThePort()
	err := b.call("box_get_managed_process", fields{"session_id": "s", "process_id": "p"}, nil)
	expect.Mentions(t, err, "relay port", "already in use")
	expect.Equal(t, "the code of a process that has ended", b.processState("ended").ExitCode, 3)

	expect.NoError(t, other.Close())
	expect.Equal(t, "the process once the port is free", b.processState("p").Status, "running")
	expect.Equal(t, "the echo", exchange(t, b.relay(), "{}"), "{}")
}
