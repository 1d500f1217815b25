//go:build linux

package gateway

import (
	"crypto/tls"
	"errors"
	"maps"
	"net"
	"slices"
	"sync/atomic"

	"langbox/box"
)

// distrust tells whether a sandbox has a program that does not trust the gateway's authority.
// From then on, the gateway only copies the connections to optional sites.
type distrust struct {
	seen   atomic.Bool
	open   atomic.Int64 // counts the TLS connections to optional sites
	unused atomic.Int64 // counts how often in a row all of those have closed without a request
}

// Expect notices a command that seems to choose its certificates. A wrong guess costs only the cache.
// It is for npm, which overwrites its arguments, and for a process that cannot be found.
func (g *Gateway) Expect(cmd *box.Command) {
	texts := slices.Concat([]string{cmd.Script}, cmd.Args, slices.Collect(maps.Keys(cmd.Env)))
	if slices.ContainsFunc(texts, ownTrust.MatchString) {
		g.distrust.seen.Store(true)
	}
}

// watchTrust returns a function to call at the end of a connection, whose handshake must have ended.
func (g *Gateway) watchTrust(site *Site, conn *tls.Conn) (ended func()) {
	if site.Optional {
		g.distrust.open.Add(1)
	}
	return func() {
		// Most programs send an alert. OpenSSL does not encrypt that alert, which makes it a local error.
		op, _ := errors.AsType[*net.OpError](conn.Handshake())
		alert := op != nil && (op.Op == "remote error" || op.Op == "local error")
		if !site.Optional {
			if alert && g.logLimit.Allow() {
				g.Log.Info("a program does not trust the gateway's certificate: it must use $SSL_CERT_FILE", "host", site.Host)
			}
			return
		}
		// Node only closes the connection. But uv closes spare connections, and any program may end early once.
		silent := g.distrust.open.Add(-1) == 0 && g.distrust.unused.Add(1) > 1
		if (alert || silent) && !g.distrust.seen.Swap(true) {
			g.Log.Info("a program does not trust the gateway's certificate, "+
				"so the session no longer uses the package cache", "host", site.Host)
		}
	}
}
