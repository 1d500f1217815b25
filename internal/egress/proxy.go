//go:build linux

package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/net/proxy"
)

const maxProxyReply = 16 << 10

// dialThrough opens a tunnel to target, a host and port, through an upstream proxy.
func dialThrough(ctx context.Context, upstream *url.URL, target string) (net.Conn, error) {
	var dialer proxy.ContextDialer = new(net.Dialer)
	if upstream.Scheme == "https" {
		dialer = new(tls.Dialer)
	}
	conn, err := dialer.DialContext(ctx, "tcp", upstream.Host)
	if err != nil {
		return nil, fmt.Errorf("reach the proxy: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if strings.HasPrefix(upstream.Scheme, "socks") {
		err = askSOCKS(conn, upstream, target)
	} else {
		err = askHTTP(conn, upstream, target)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("the proxy: %w", err), conn.Close())
	}
	return conn, nil
}

// dialled lets the SOCKS client use a connection that stays ours, for half-close.
type dialled struct{ net.Conn }

func (d dialled) Dial(string, string) (net.Conn, error) { return d.Conn, nil }

func askSOCKS(conn net.Conn, upstream *url.URL, target string) error {
	socks, err := proxy.FromURL(upstream, dialled{conn})
	if err == nil {
		_, err = socks.Dial("tcp", target)
	}
	return err
}

func askHTTP(conn net.Conn, upstream *url.URL, target string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{}}
	if user := upstream.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// A byte at a time, as what follows the header belongs to the tunnel.
	reply, err := http.ReadResponse(bufio.NewReader(oneByte{io.LimitReader(conn, maxProxyReply)}), request) //nolint:bodyclose // the body is the tunnel
	if err != nil {
		return err
	}
	if reply.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d", reply.StatusCode)
	}
	return nil
}

type oneByte struct{ io.Reader }

func (r oneByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
