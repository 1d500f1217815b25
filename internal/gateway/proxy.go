//go:build linux

package gateway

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

// dialProxy opens a tunnel to target, a host and port, through an upstream proxy.
func dialProxy(ctx context.Context, upstream *url.URL, target string) (net.Conn, error) {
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
		err = connectSOCKS(conn, upstream, target)
	} else {
		err = connectHTTP(conn, upstream, target)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("the proxy: %w", err), conn.Close())
	}
	return conn, nil
}

// existingConn lets the SOCKS client use our own connection, which supports half-close.
type existingConn struct{ net.Conn }

func (d existingConn) Dial(string, string) (net.Conn, error) { return d.Conn, nil }

func connectSOCKS(conn net.Conn, upstream *url.URL, target string) error {
	socks, err := proxy.FromURL(upstream, existingConn{conn})
	if err == nil {
		_, err = socks.Dial("tcp", target)
	}
	return err
}

func connectHTTP(conn net.Conn, upstream *url.URL, target string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Host: target}, Header: http.Header{}}
	if user := upstream.User; user != nil {
		password, _ := user.Password()
		pair := base64.StdEncoding.EncodeToString([]byte(user.Username() + ":" + password))
		request.Header.Set("Proxy-Authorization", "Basic "+pair)
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// The bytes after the header belong to the tunnel, so the reader must not read ahead.
	header := bufio.NewReader(oneByteReader{io.LimitReader(conn, maxProxyReply)})
	reply, err := http.ReadResponse(header, request) //nolint:bodyclose // the body is the tunnel
	if err != nil {
		return err
	}
	if reply.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d", reply.StatusCode)
	}
	return nil
}

type oneByteReader struct{ io.Reader }

func (r oneByteReader) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
