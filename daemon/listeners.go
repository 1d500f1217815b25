package daemon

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

	"langbox/daemon/configfile"
	"langbox/daemon/service"
	"langbox/rpc"
	"langbox/systemd"
)

// listeners are the sockets of a daemon. They come from systemd, or else from the options.
type listeners struct {
	options     *Options
	credentials rpc.Credentials // from the environment, or else with the operator's token

	unix, tcp []net.Listener
	tls       *tls.Config // for the TCP listeners; may be nil
	disabled  bool        // The TCP settings are unsafe, so TCP requests get an error.

	mu       sync.Mutex // guards tcp and relayErr once requests are served
	relayErr error      // why a daemon on standard input has no relay port
}

func (l *listeners) open(operator *configfile.Operator) (err error) {
	if l.options.Stdin != nil {
		// This port is for LangBot's relay client, which knows neither the operator's token nor TLS.
		if l.relayErr = l.bind(); l.relayErr != nil {
			l.options.Log.Warn(service.NoRelayPort, "error", l.relayErr)
		}
		return nil
	}

	l.unix, l.tcp, err = systemd.Sockets()
	if len(l.tcp) > 0 {
		// A mistake in the TCP settings must not stop the service for the clients of the unix socket.
		if err := l.checkActivatedTCP(operator); err != nil {
			l.options.Log.Error("control over TCP is refused", "error", err)
			l.disabled = true
		}
	}
	if err != nil || len(l.unix)+len(l.tcp) > 0 {
		return err
	}

	if err := l.loadTCPSettings(&operator.TCP); err != nil {
		return err
	}
	if err := l.bind(); err != nil || l.options.Socket == "" {
		return err
	}
	listener, err := service.Listen(l.options.Socket)
	if err == nil {
		l.unix = append(l.unix, listener)
	}
	return err
}

func (l *listeners) loadTCPSettings(settings *rpc.TCP) (err error) {
	if l.credentials.Token == "" {
		if l.credentials.Token, err = settings.Token(); err != nil {
			return err
		}
	}
	l.tls, err = settings.TLS()
	return errors.Join(err, l.credentials.Validate())
}

func (l *listeners) checkActivatedTCP(operator *configfile.Operator) error {
	errs := []error{l.loadTCPSettings(&operator.TCP)}
	if l.credentials.Token == "" {
		errs = append(errs, errors.New("control over TCP needs a token: "+
			"set tcp.token_file in the operator's file, or give the service the credential `token`"))
	}
	if os.Geteuid() == 0 && operator.User == "" {
		errs = append(errs, errors.New("control over TCP needs a user to run commands as: set `user` in the operator's file"))
	}
	return errors.Join(errs...)
}

func (l *listeners) bind() error {
	address, err := net.ResolveTCPAddr("tcp", net.JoinHostPort(l.options.Host, strconv.Itoa(int(l.options.Port))))
	if err != nil {
		return fmt.Errorf("--host: %w", err)
	}
	if err := l.checkToken(address); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address.String())
	if err == nil {
		l.tcp = append(l.tcp, listener)
	}
	return err
}

// checkToken returns why the daemon may not listen on an address without a token.
func (l *listeners) checkToken(address *net.TCPAddr) error {
	const fix = "set LANGBOT_BOX_CONTROL_TOKEN here and in LangBot"
	switch {
	case l.credentials.Token != "":
	case goruntime.GOOS != "linux":
		return errors.New("only on Linux can langbox keep other users out without a token: " + fix)
	case l.options.AllowNoToken:
	case !address.IP.IsLoopback():
		return fmt.Errorf("other machines could run commands on %s: %s, or pass --allow-no-token", address, fix)
	case os.Geteuid() == 0:
		return fmt.Errorf("a daemon that runs as root needs a token: %s, or pass --allow-no-token", fix)
	}
	return nil
}

// holdRelayPort tries again to open the relay port if it is not open, and passes a new listener to serve.
func (l *listeners) holdRelayPort(serve func(net.Listener)) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Without a token, a new port would give its clients a principal that was not created as anonymous.
	if l.relayErr == nil || l.credentials.Token == "" {
		return l.relayErr
	}
	if l.relayErr = l.bind(); l.relayErr == nil {
		serve(l.tcp[0])
	}
	return l.relayErr
}

// prepareTCP adds TLS to a TCP listener if TLS is configured, and returns the listener's handler.
func (l *listeners) prepareTCP(
	listener net.Listener, server *rpc.Server, registry *service.Registry,
) (net.Listener, http.Handler) {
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
