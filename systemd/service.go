// Package systemd connects langbox to systemd: socket activation, notifications, the journal, and the
// transient scopes that hold sandboxes. The unit files are in the directory units.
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

// Supervise tells the service manager, if there is one, that the daemon is ready, and returns when ctx ends.
// Until then it calls checkLiveness regularly, and notifies the watchdog after each call.
func Supervise(ctx context.Context, checkLiveness func()) {
	// systemd handles a missing notification with its own timeouts.
	notify := func(state string) { _, _ = daemon.SdNotify(false, state) }
	notify(daemon.SdNotifyReady)
	defer notify(daemon.SdNotifyStopping)
	timeout, _ := daemon.SdWatchdogEnabled(false)
	for ticks := time.Tick(timeout / 4); ; { // nil without a watchdog
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			checkLiveness()
			notify(daemon.SdNotifyWatchdog)
		}
	}
}
