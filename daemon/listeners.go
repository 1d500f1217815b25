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

// listeners are the sockets of a daemon. They come from systemd, or else from the options, and last through reloads.
type listeners struct {
	options *Options
	given   rpc.Credentials // from the environment

	unix, tcp []net.Listener
	keepers   net.Listener // may be nil
	activated bool
	access

	mu       sync.Mutex // guards tcp and relayErr once requests are served
	relayErr error      // why a daemon on standard input has no relay port
}

// access is who may use the TCP listeners.
type access struct {
	credentials rpc.Credentials // the given ones, or else with the operator's token
	tls         *tls.Config     // may be nil
	disabled    bool            // The TCP settings are unsafe, so TCP requests get an error.
}

func (l *listeners) open(operator *configfile.Operator) (err error) {
	if l.credentials = l.given; l.options.Stdin != nil {
		// This port is for LangBot's relay client, which knows neither the operator's token nor TLS.
		if l.relayErr = l.bind(); l.relayErr != nil {
			l.options.Log.Warn(service.NoRelayPort, "error", l.relayErr)
		}
		return nil
	}

	if l.unix, l.tcp, err = systemd.Sockets(); err != nil {
		return err
	}
	l.activated = len(l.unix)+len(l.tcp) > 0
	// A mistake in the TCP settings must not stop the service for the clients of the unix socket.
	l.disabled = l.activated
	if l.access, err = l.accessFor(operator); err != nil || l.activated {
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

// accessFor reads the token and the certificate. A mistake is not an error while TCP is disabled.
func (l *listeners) accessFor(operator *configfile.Operator) (access, error) {
	a := access{credentials: l.given}
	if l.activated && len(l.tcp) == 0 {
		return a, nil
	}
	var tokenErr, tlsErr error
	if a.credentials.Token == "" {
		a.credentials.Token, tokenErr = operator.TCP.Token()
	}
	a.tls, tlsErr = operator.TCP.TLS()

	err := errors.Join(tokenErr, tlsErr, a.credentials.Validate())
	switch {
	case l.activated:
		err = errors.Join(err, checkActivatedTCP(a.credentials.Token, operator))
	case err == nil && len(l.tcp) > 0:
		err = l.checkToken(a.credentials.Token, l.tcp[0].Addr().(*net.TCPAddr))
	}
	if err != nil && l.disabled {
		l.options.Log.Error("control over TCP is refused", "error", err)
		a.disabled, err = true, nil
	}
	return a, err
}

func checkActivatedTCP(token string, operator *configfile.Operator) error {
	var errs []error
	if token == "" {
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
	if err := l.checkToken(l.credentials.Token, address); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address.String())
	if err == nil {
		l.tcp = append(l.tcp, listener)
	}
	return err
}

// checkToken returns why the daemon may not listen on an address without a token.
func (l *listeners) checkToken(token string, address *net.TCPAddr) error {
	const fix = "set LANGBOT_BOX_CONTROL_TOKEN here and in LangBot"
	switch {
	case token != "":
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
	for _, listener := range slices.Concat(l.unix, l.tcp, []net.Listener{l.keepers}) {
		if listener != nil {
			_ = listener.Close() // A listener has no data to lose.
		}
	}
}

// borrow returns a copy for a server to close. The socket stays open, so new clients wait during a reload.
// If no descriptor is left, it returns the listener itself, and the next reload stops the daemon.
func borrow(listener net.Listener) net.Listener {
	file, err := listener.(interface{ File() (*os.File, error) }).File()
	if err != nil {
		return listener
	}
	defer file.Close()
	if copied, err := net.FileListener(file); err == nil {
		return copied
	}
	return listener
}
