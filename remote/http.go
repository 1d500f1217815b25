package remote

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"langbox/internal/jsonscan"
	"langbox/internal/proc"
)

const (
	maxReply        = 4 << 20
	maxReplyEntries = 1 << 17
	maxAttempts     = 8
	firstBackoff    = 50 * time.Millisecond
	maxBackoff      = 5 * time.Second
)

func newClient() *http.Client {
	return &http.Client{
		// A redirect would send the key or the token to another address.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			Proxy:                  http.ProxyFromEnvironment,
			DialContext:            (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
			TLSHandshakeTimeout:    10 * time.Second,
			IdleConnTimeout:        time.Minute,
			MaxIdleConnsPerHost:    8,
			MaxResponseHeaderBytes: 64 << 10,
		},
	}
}

// An endpoint is the control plane or one envd.
type endpoint struct {
	client *http.Client
	base   string
	header http.Header
	secret string // removed from errors, in case a server repeats it
}

// A statusError is a reply whose status is not 2xx.
type statusError struct {
	status     int
	message    string
	retryAfter time.Duration // 0 if the server sent no Retry-After
}

func (r *statusError) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("HTTP %d: %s", r.status, r.message), ": ")
}

// statusOf returns 0 unless err is a statusError.
func statusOf(err error) int {
	if r, ok := errors.AsType[*statusError](err); ok {
		return r.status
	}
	return 0
}

// errBroken marks a request whose connection failed. The server may have acted on it.
var errBroken = errors.New("the connection to E2B failed")

func broken(err error) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	return fmt.Errorf("%w: %w", errBroken, err)
}

// send returns a reply of status 2xx. The header is given as names and values.
func (e *endpoint) send(ctx context.Context, method, path string, body io.Reader, header ...string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, e.base+path, body)
	if err != nil {
		return nil, err
	}
	request.Header = e.header.Clone()
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	reply, err := e.client.Do(request)
	if err != nil {
		return nil, broken(err)
	}
	if reply.StatusCode/100 == 2 {
		return reply, nil
	}
	defer reply.Body.Close()
	var parsed struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(reply.Body, maxReply)).Decode(&parsed) // A load balancer may answer in HTML.
	if e.secret != "" {
		parsed.Message = strings.ReplaceAll(parsed.Message, e.secret, "***")
	}
	failure := &statusError{status: reply.StatusCode, message: printable(parsed.Message)}
	if after := reply.Header.Get("Retry-After"); after != "" {
		seconds, _ := strconv.ParseUint(after, 10, 16)
		failure.retryAfter = time.Duration(max(seconds, 1)) * time.Second
	}
	return nil, failure
}

// call exchanges JSON once. Either of in and out may be nil.
func (e *endpoint) call(ctx context.Context, method, path string, in, out any) (http.Header, error) {
	var body []byte
	if in != nil {
		body, _ = json.Marshal(in) // Our own types always marshal.
	}
	reply, err := e.send(ctx, method, path, bytes.NewReader(body), "Content-Type", "application/json")
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	if body, err = io.ReadAll(io.LimitReader(reply.Body, maxReply)); err != nil {
		return nil, broken(err)
	}
	if out != nil && (jsonscan.CheckEntries(body, maxReplyEntries) != nil || json.Unmarshal(body, out) != nil) {
		return nil, errors.New("the server does not answer as E2B does: check api_url and sandbox_url")
	}
	return reply.Header, nil
}

// printable turns text from a server or a sandbox into one short, escaped line.
func printable(text string) string {
	quoted := fmt.Sprintf("%.300q", strings.Join(strings.Fields(text), " "))
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// isTemporaryError reports whether the same request may succeed later.
func isTemporaryError(err error) bool {
	r, failure := errors.AsType[*statusError](err)
	if !failure {
		return errors.Is(err, errBroken)
	}
	switch r.status {
	case http.StatusTooManyRequests:
		return r.retryAfter > 0 // Without Retry-After, the team is full.
	case http.StatusNotImplemented, http.StatusInsufficientStorage:
		return false
	}
	return r.status == http.StatusConflict || r.status >= http.StatusInternalServerError
}

// notDelivered reports whether a request certainly failed before the server acted on it.
func notDelivered(err error) bool {
	if r, ok := errors.AsType[*statusError](err); ok {
		return r.status < 500 || r.status == http.StatusBadGateway && strings.Contains(r.message, "not found")
	}
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial"
}

// retry repeats try while the error is retryable and the wait ends before ctx's deadline.
func retry(ctx context.Context, retryable func(error) bool, try func() error) error {
	for attempt, backoff := 1, firstBackoff; ; attempt, backoff = attempt+1, min(2*backoff, maxBackoff) {
		err := try()
		if err == nil || attempt == maxAttempts || !retryable(err) {
			return err
		}
		wait := backoff/2 + rand.N(backoff)
		if r, ok := errors.AsType[*statusError](err); ok {
			wait = cmp.Or(r.retryAfter, wait)
		}
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < wait || !proc.Sleep(ctx, wait) {
			return err
		}
	}
}
