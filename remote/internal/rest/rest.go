// Package rest calls the HTTP APIs of remote services, and repeats the calls that fail.
package rest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"langbox/internal/proc"
)

const (
	maxErrorSize = 64 << 10
	maxFailures  = 9
	firstPause   = 50 * time.Millisecond
	maxPause     = 5 * time.Second
)

// ErrBroken marks a request whose connection failed. The server may have acted on it.
var ErrBroken = errors.New("the connection failed")

// NewClient returns a client that follows no redirect, because that would send the credentials to another address.
func NewClient(transport *http.Transport) *http.Client {
	if transport.Proxy == nil {
		transport.Proxy = http.ProxyFromEnvironment
	}
	stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &http.Client{Transport: transport, CheckRedirect: stay}
}

// An Endpoint is a server, and the credentials for it.
type Endpoint struct {
	Client *http.Client
	Base   string
	Header http.Header
	Secret string // removed from errors, in case the server repeats it
}

// Send makes one attempt, and returns a reply of status 2xx. The header is given as names and values.
func (e *Endpoint) Send(
	ctx context.Context, method, path string, body io.Reader, header ...string,
) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, e.Base+path, body)
	if err != nil {
		return nil, err
	}
	request.Header = e.Header.Clone()
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}

	reply, err := e.Client.Do(request)
	if failed, ok := errors.AsType[*url.Error](err); ok { // Every error is of that type.
		return nil, fmt.Errorf("%w: %w", ErrBroken, failed.Err)
	}
	if reply.StatusCode/100 != 2 {
		defer reply.Body.Close()
		return nil, e.ReadRefusal(reply)
	}
	return reply, nil
}

// A Refusal is a reply whose status is not 2xx. E2B and Kubernetes both describe a failure with these fields.
type Refusal struct {
	Code       int           `json:"code"`
	Reason     string        `json:"reason"`
	Message    string        `json:"message"`
	RetryAfter time.Duration `json:"-"` // 0 if the server sent no Retry-After
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("HTTP %d: %s", r.Code, Printable(cmp.Or(r.Message, http.StatusText(r.Code))))
}

// ReadRefusal returns the error for a reply that reports a failure.
func (e *Endpoint) ReadRefusal(reply *http.Response) *Refusal {
	r := &Refusal{}
	body, _ := io.ReadAll(io.LimitReader(reply.Body, maxErrorSize))
	isHTML := strings.HasPrefix(reply.Header.Get("Content-Type"), "text/html") // from a load balancer
	if json.Unmarshal(body, r) != nil && r.Message == "" && !isHTML {
		r.Message = string(body)
	}
	r.Code = reply.StatusCode
	if e.Secret != "" {
		r.Message = strings.ReplaceAll(r.Message, e.Secret, "***")
	}
	if after := reply.Header.Get("Retry-After"); after != "" {
		seconds, _ := strconv.ParseUint(after, 10, 16)
		r.RetryAfter = time.Duration(max(seconds, 1)) * time.Second
	}
	return r
}

// Refused returns the refusal in err. For any other error, its fields are zero.
func Refused(err error) Refusal {
	if r, ok := errors.AsType[*Refusal](err); ok {
		return *r
	}
	return Refusal{}
}

// Printable turns text from a server or a sandbox into one short, escaped line.
func Printable(text string) string {
	quoted := fmt.Sprintf("%.1000q", strings.Join(strings.Fields(text), " "))
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// A Backoff spaces attempts. The first pause is zero, and so is the pause after an attempt that has lasted long.
type Backoff struct {
	pause time.Duration
	began time.Time // of the last attempt
}

// Wait pauses after an attempt, at least as long as a refusal in err asks.
// It reports false if ctx has ended, or would end first.
func (b *Backoff) Wait(ctx context.Context, err error) bool {
	if time.Since(b.began) > maxPause {
		b.pause = 0
	}
	wait := max(b.pause/2+rand.N(b.pause/2+1), Refused(err).RetryAfter)
	b.pause, b.began = min(max(2*b.pause, firstPause), maxPause), time.Now().Add(wait)

	if deadline, ok := ctx.Deadline(); ok && deadline.Before(b.began) {
		return false
	}
	return proc.Sleep(ctx, wait) && ctx.Err() == nil
}

// Retry repeats try for up to timeout, while its error is retryable. A server's rate limit counts as no failure.
func Retry(
	ctx context.Context, timeout time.Duration, retryable func(error) bool, try func(context.Context) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var backoff Backoff
	for failures := 0; ; {
		err := try(ctx)
		if Refused(err).Code != http.StatusTooManyRequests {
			failures++
		}
		if err == nil || failures == maxFailures || !retryable(err) || !backoff.Wait(ctx, err) {
			return err
		}
	}
}
