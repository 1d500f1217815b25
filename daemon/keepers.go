package daemon

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"langbox/daemon/service"
)

// KeepersCommand is the argument with which this program calls [keeper.ServeProcess].
const KeepersCommand = "keepers"

// listenForKeepers opens the socket at which keepers find each daemon of a role. Only the daemon's user can reach it.
func listenForKeepers(stateDir, role string) (net.Listener, error) {
	dir := filepath.Join(stateDir, "keepers")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return service.Listen(fmt.Sprintf("%s/%.4x", dir, sha256.Sum256([]byte(role))))
}

// startKeepers starts the process that holds LangBot's WebSockets.
func (d *Daemon) startKeepers(stdin *os.File) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	if d.placeDaemon != nil {
		d.placeDaemon(context.Background())
	}
	cmd := exec.Command(program, KeepersCommand) //nolint:noctx // the process outlives the daemon
	cmd.Stdin, cmd.Dir, cmd.Env = stdin, "/", []string{}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	go cmd.Wait() //nolint:errcheck // the next connection starts another process

	if err := leaveService(cmd.Process.Pid); err != nil {
		d.Log.Warn("LangBot's connections will end if langbox restarts", "error", err)
	}
	return nil
}
