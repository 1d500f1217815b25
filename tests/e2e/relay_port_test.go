//go:build linux

package e2e

import (
	"net"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// occupyRelayPort stands for another program that listens where LangBot dials.
func occupyRelayPort(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", RelayAddress)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func expectNoProcessWithoutThePort(b *Bot) {
	b.Helper()
	b.Prints("echo works", "works")
	start := Fields{"session_id": "s", "spec": Fields{"process_id": "new", "command": "cat"}}
	expect.Mentions(b, b.Call("box_start_managed_process", start, nil), "relay port", RelayAddress, "already in use")
	err := b.Call("box_get_managed_process", Fields{"session_id": "s", "process_id": "new"}, nil)
	expect.Mentions(b, err, "BoxManagedProcessNotFoundError")
}

func TestNoProcessStartsWhileAnotherProgramHasTheRelayPort(t *testing.T) {
	for name, prepare := range map[string]func(*testing.T) Site{
		"with the service": func(t *testing.T) Site {
			_, site := startService(t, Setting{})
			return site
		},
		"with a service that has the same port on another address": func(t *testing.T) Site {
			socket := Scratch(t) + "/s"
			LaunchDaemon(t, Setting{Engine: "builtin"}, "--socket", socket, "--host", "127.0.0.2", "--ws-control-port", "5410")
			return Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + socket}}
		},
		"without the service": func(t *testing.T) Site {
			dir := Scratch(t)
			return Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + dir + "/absent", "LANGBOX_STATE_DIR=" + dir + "/state"}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			other := occupyRelayPort(t)
			b := prepare(t).StartBot(t, Superuser, "nsjail")
			expectNoProcessWithoutThePort(b)

			expect.NoError(t, other.Close())
			b.StartProcess("p", "cat")
			expect.Equal(t, "the echo once the port is free", Exchange(t, b.Relay(), "{}"), "{}")
		})
	}
}

func TestABridgeSharesAControlPortOnEveryAddress(t *testing.T) {
	socket := Scratch(t) + "/s"
	LaunchDaemon(t, Setting{Engine: "builtin"}, "--socket", socket, "--host", "0.0.0.0", "--ws-control-port", "5410")
	b := Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + socket}}.StartBot(t, Superuser, "nsjail")
	b.Create()
	b.StartProcess("p", "cat")
	expect.Equal(t, "the echo", Exchange(t, b.Relay(), "{}"), "{}")
}

func TestNoProcessIsReportedAsRunningAfterTheRelayPortWasLost(t *testing.T) {
	socket := Scratch(t) + "/s"
	d := LaunchDaemon(t, Setting{Engine: "builtin"}, "--socket", socket)
	b := Site{Binary: Kit("langbox"), Env: []string{"LANGBOX_SOCKET=" + socket}}.StartBot(t, Superuser, "nsjail")
	b.Create()
	b.StartProcess("p", "cat")
	b.StartProcess("ended", "exit 3")
	b.AwaitExit("ended")
	expect.NoError(t, d.Process.Process.Signal(syscall.SIGTERM))
	expect.NoError(t, d.Process.Wait())

	other := occupyRelayPort(t)
	LaunchDaemon(t, d.Setting, "--socket", socket)
	t.Cleanup(b.Quit)
	expectNoProcessWithoutThePort(b)
	err := b.Call("box_get_managed_process", Fields{"session_id": "s", "process_id": "p"}, nil)
	expect.Mentions(t, err, "relay port", "already in use")
	expect.Equal(t, "the code of a process that has ended", b.ProcessState("ended").ExitCode, 3)

	expect.NoError(t, other.Close())
	expect.Equal(t, "the process once the port is free", b.ProcessState("p").Status, "running")
	expect.Equal(t, "the echo", Exchange(t, b.Relay(), "{}"), "{}")
}
