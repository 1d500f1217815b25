package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"

	"github.com/urfave/cli/v3"

	"langbox/rpc"
	"langbox/service"
	"langbox/systemd"
)

// doors are the sockets of a daemon: those that systemd has passed, or else those that its flags name.
type doors struct {
	unix, tcp []net.Listener
	tls       *tls.Config // of tcp; may be nil
	shut      bool        // tcp is not safe to serve
}

// openDoors also fills in a token that the environment has not given.
func (e *engine) openDoors(cmd *cli.Command, credentials *rpc.Credentials, stdio bool) (d *doors, err error) {
	d = &doors{}
	if stdio {
		// This port is for LangBot's relay client, which knows neither the operator's token nor TLS.
		if err := d.bind(cmd, credentials.Token); err != nil {
			e.Log.Warn("no port, so stdio MCP servers cannot be relayed", "error", err)
		}
		return d, nil
	}
	if d.unix, d.tcp, err = systemd.Sockets(); err != nil {
		return nil, err
	}
	if len(d.unix)+len(d.tcp) > 0 {
		if len(d.tcp) == 0 {
			return d, nil
		}
		// A mistake here must not take the unix socket's clients down with it.
		if err = e.secure(d, credentials); err == nil {
			err = e.checkActivatedTCP(credentials.Token)
		}
		if err != nil {
			e.Log.Error("control over TCP is refused", "error", err)
			d.shut = true
		}
		return d, nil
	}
	if err := e.secure(d, credentials); err != nil {
		return nil, err
	}
	if err := d.bind(cmd, credentials.Token); err != nil {
		return nil, err
	}
	if path := cmd.String("socket"); path != "" {
		listener, err := service.Listen(path)
		if err != nil {
			d.close()
			return nil, err
		}
		d.unix = append(d.unix, listener)
	}
	return d, nil
}

func (e *engine) secure(d *doors, credentials *rpc.Credentials) (err error) {
	if credentials.Token == "" {
		if credentials.Token, err = e.Operator.TCP.Token(); err != nil {
			return err
		}
	}
	d.tls, err = e.Operator.TCP.TLS()
	return errors.Join(err, credentials.Validate())
}

func (e *engine) checkActivatedTCP(token string) error {
	var errs []error
	if token == "" {
		errs = append(errs, errors.New("it needs a token: set tcp.token_file in the operator's file, or give the service the credential `token`"))
	}
	if os.Geteuid() == 0 && e.Operator.User == "" {
		errs = append(errs, errors.New("it needs a user to act as: set `user` in the operator's file"))
	}
	return errors.Join(errs...)
}

func (d *doors) bind(cmd *cli.Command, token string) error {
	address, err := net.ResolveTCPAddr("tcp", net.JoinHostPort(cmd.String("host"), strconv.Itoa(int(cmd.Uint16("ws-control-port")))))
	if err != nil {
		return fmt.Errorf("--host: %w", err)
	}
	if token == "" && !cmd.Bool("allow-no-token") && (!address.IP.IsLoopback() || os.Geteuid() == 0) {
		return fmt.Errorf("anyone who can reach %s could run commands as this user: "+
			"set LANGBOT_BOX_CONTROL_TOKEN here and in LangBot, or pass --allow-no-token", address)
	}
	listener, err := net.Listen("tcp", address.String())
	if err == nil {
		d.tcp = append(d.tcp, listener)
	}
	return err
}

// dress returns one of the TCP listeners as it is to be served, and its handler.
func (d *doors) dress(listener net.Listener, server *rpc.Server, registry *service.Registry) (net.Listener, http.Handler) {
	handler := server.Handler()
	if d.shut {
		handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "control over TCP is not set up: see `journalctl -u langbox`", http.StatusServiceUnavailable)
		})
	}
	if d.tls != nil {
		return tls.NewListener(listener, d.tls), handler
	}
	return listener, registry.Share(listener, handler)
}

func (d *doors) close() {
	for _, listener := range slices.Concat(d.unix, d.tcp) {
		_ = listener.Close() // perhaps for the second time
	}
}
