// Package systemd is langbox as a service: its sockets, notifications and journal,
// and the transient scopes that hold sandboxes. The unit files are in units.
package systemd

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/coreos/go-systemd/v22/daemon"
)

// Sockets returns the listeners that the service manager has passed to this process.
func Sockets() (unix, tcp []net.Listener, err error) {
	for _, file := range activation.Files(true) {
		listener, err := net.FileListener(file)
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, nil, fmt.Errorf("the socket of %s: %w", file.Name(), err)
		}
		if _, ok := listener.(*net.UnixListener); ok {
			unix = append(unix, listener)
		} else {
			tcp = append(tcp, listener)
		}
	}
	return unix, tcp, nil
}

// Supervise tells the service manager, if there is one, that the daemon is ready, and returns
// when ctx ends. Meanwhile it feeds the watchdog, each time after pulse has returned.
func Supervise(ctx context.Context, pulse func()) {
	notify := func(state string) { _, _ = daemon.SdNotify(false, state) } // a manager that hears nothing acts on that
	notify(daemon.SdNotifyReady)
	defer notify(daemon.SdNotifyStopping)
	timeout, _ := daemon.SdWatchdogEnabled(false)
	for ticks := time.Tick(timeout / 4); ; { // nil without a watchdog
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			pulse()
			notify(daemon.SdNotifyWatchdog)
		}
	}
}
