package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	goruntime "runtime"
	"slices"
	"strconv"
	"sync"

	"github.com/urfave/cli/v3"

	"langbox/daemon/service"
	"langbox/rpc"
	"langbox/systemd"
)

// listeners are the sockets of a daemon. They come from systemd, or else from the flags.
type listeners struct {
	unix, tcp []net.Listener
	tls       *tls.Config // for the TCP listeners; may be nil
	disabled  bool        // The TCP settings are unsafe, so TCP requests get an error.

	mu       sync.Mutex // guards tcp and relayErr once requests are served
	relayErr error      // why a daemon on standard input has no relay port
}

// openListeners also reads the operator's token into credentials, if the environment has no token.
func (e *engine) openListeners(cmd *cli.Command, credentials *rpc.Credentials, stdio bool) (l *listeners, err error) {
	l = &listeners{}
	if stdio {
		// This port is for LangBot's relay client, which knows neither the operator's token nor TLS.
		if l.relayErr = l.bind(cmd, credentials.Token); l.relayErr != nil {
			e.Log.Warn("cannot open the relay port, so stdio MCP servers will not work", "error", l.relayErr)
		}
		return l, nil
	}
	if l.unix, l.tcp, err = systemd.Sockets(); err != nil {
		return nil, err
	}
	if len(l.unix)+len(l.tcp) > 0 {
		if len(l.tcp) == 0 {
			return l, nil
		}
		// A mistake in the TCP settings must not stop the service for the clients of the unix socket.
		loadErr := e.loadTCPSettings(l, credentials)
		if err := errors.Join(loadErr, e.checkActivatedTCP(credentials.Token)); err != nil {
			e.Log.Error("control over TCP is refused", "error", err)
			l.disabled = true
		}
		return l, nil
	}
	if err := e.loadTCPSettings(l, credentials); err != nil {
		return nil, err
	}
	if err := l.bind(cmd, credentials.Token); err != nil {
		return nil, err
	}
	if path := cmd.String("socket"); path != "" {
		listener, err := service.Listen(path)
		if err != nil {
			l.close()
			return nil, err
		}
		l.unix = append(l.unix, listener)
	}
	return l, nil
}

func (e *engine) loadTCPSettings(l *listeners, credentials *rpc.Credentials) (err error) {
	if credentials.Token == "" {
		if credentials.Token, err = e.operator.TCP.Token(); err != nil {
			return err
		}
	}
	l.tls, err = e.operator.TCP.TLS()
	return errors.Join(err, credentials.Validate())
}

func (e *engine) checkActivatedTCP(token string) error {
	var errs []error
	if token == "" {
		errs = append(errs, errors.New("control over TCP needs a token: set tcp.token_file in the operator's file, or give the service the credential `token`"))
	}
	if os.Geteuid() == 0 && e.operator.User == "" {
		errs = append(errs, errors.New("control over TCP needs a user to run commands as: set `user` in the operator's file"))
	}
	return errors.Join(errs...)
}

func (l *listeners) bind(cmd *cli.Command, token string) error {
	address, err := net.ResolveTCPAddr("tcp", net.JoinHostPort(cmd.String("host"), strconv.Itoa(int(cmd.Uint16("ws-control-port")))))
	if err != nil {
		return fmt.Errorf("--host: %w", err)
	}
	if token == "" {
		if err := checkNoToken(address, cmd.Bool("allow-no-token")); err != nil {
			return err
		}
	}
	listener, err := net.Listen("tcp", address.String())
	if err == nil {
		l.tcp = append(l.tcp, listener)
	}
	return err
}

// checkNoToken returns why the daemon may not listen on an address without a token.
func checkNoToken(address *net.TCPAddr, allowed bool) error {
	const fix = "set LANGBOT_BOX_CONTROL_TOKEN here and in LangBot"
	switch {
	case goruntime.GOOS != "linux":
		return errors.New("only on Linux can langbox keep other users out without a token: " + fix)
	case allowed:
		return nil
	case !address.IP.IsLoopback():
		return fmt.Errorf("other machines could run commands on %s: %s, or pass --allow-no-token", address, fix)
	case os.Geteuid() == 0:
		return fmt.Errorf("a daemon that runs as root needs a token: %s, or pass --allow-no-token", fix)
	}
	return nil
}

// holdRelayPort tries again to open the relay port if it is not open, and passes a new listener to serve.
func (l *listeners) holdRelayPort(cmd *cli.Command, token string, serve func(net.Listener)) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Without a token, a new port would give its clients a principal that was not created as anonymous.
	if l.relayErr == nil || token == "" {
		return l.relayErr
	}
	if l.relayErr = l.bind(cmd, token); l.relayErr == nil {
		serve(l.tcp[0])
	}
	return l.relayErr
}

// prepareTCP adds TLS to a TCP listener if TLS is configured, and returns the listener's handler.
func (l *listeners) prepareTCP(listener net.Listener, server *rpc.Server, registry *service.Registry) (net.Listener, http.Handler) {
	handler := server.Handler()
	if l.disabled {
		handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "control over TCP is not set up: see `journalctl -u langbox`", http.StatusServiceUnavailable)
		})
	}
	if l.tls != nil {
		return tls.NewListener(listener, l.tls), handler
	}
	return listener, registry.Share(listener, handler)
}

func (l *listeners) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, listener := range slices.Concat(l.unix, l.tcp) {
		_ = listener.Close() // The server may have closed the listener already.
	}
}
