//go:build linux

package kubernetes

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/proc"
)

const (
	requestTimeout = time.Minute // with all retries
	maxAttempts    = 5           // after failures; a 429 does not count
	firstBackoff   = 200 * time.Millisecond
	maxBackoff     = 10 * time.Second
	maxErrorSize   = 64 << 10
)

// An api is the API server, within one namespace.
type api struct {
	*credentials
	client *http.Client
}

func newAPI(c *credentials) *api {
	return &api{c, &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: c.tls, TLSHandshakeTimeout: requestTimeout / 2, ForceAttemptHTTP2: true,
			HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second}, // finds a dead connection under a quiet watch
		},
	}}
}

// path returns the path of a resource of the core group.
func (a *api) path(resource string) string {
	return "/api/v1/namespaces/" + a.namespace + "/" + resource
}

// A refusal is the API's Status object for a failure.
type refusal struct {
	Code    int    `json:"code"`
	Reason  string `json:"reason"`
	Message string `json:"message"`

	retryAfter time.Duration
}

func (r *refusal) Error() string {
	return fmt.Sprintf("the API server says %d: %.1000s", r.Code, cmp.Or(r.Message, http.StatusText(r.Code)))
}

func refusalOf(reply *http.Response) *refusal {
	r := &refusal{}
	if body, _ := io.ReadAll(io.LimitReader(reply.Body, maxErrorSize)); json.Unmarshal(body, r) != nil {
		r.Message = strings.TrimSpace(string(body))
	}
	seconds, _ := strconv.Atoi(reply.Header.Get("Retry-After"))
	r.Code, r.retryAfter = reply.StatusCode, time.Duration(seconds)*time.Second
	return r
}

// refused returns the refusal in err. For any other error, its fields are zero.
func refused(err error) refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return *r
	}
	return refusal{}
}

func (a *api) header() (http.Header, error) {
	header := http.Header{"User-Agent": {"langbox"}}
	token, err := a.bearer()
	if token != "" {
		header.Set("Authorization", "Bearer "+token)
	}
	return header, err
}

// open makes one attempt, and returns the body of a successful reply.
func (a *api) open(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, a.server+path, bytes.NewReader(body))
	if err == nil {
		request.Header, err = a.header()
	}
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/apply-patch+yaml")
	}
	reply, err := a.client.Do(request)
	if err != nil {
		return nil, err
	}
	if reply.StatusCode >= http.StatusMultipleChoices {
		defer reply.Body.Close()
		return nil, refusalOf(reply)
	}
	return reply.Body, nil
}

// call makes a request that is safe to repeat. in and out may be nil.
func (a *api) call(ctx context.Context, method, path string, in, out any) (err error) {
	var body []byte
	if in != nil {
		if body, err = json.Marshal(in); err != nil {
			return err
		}
	}
	return retry(ctx, func(ctx context.Context) error {
		reply, err := a.open(ctx, method, path, body)
		if err != nil {
			return err
		}
		defer reply.Close()
		return json.NewDecoder(reply).Decode(cmp.Or[any](out, &struct{}{}))
	})
}

// retry repeats try while it fails in a way that may pass, and waits at least as long as the server asks.
func retry(ctx context.Context, try func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for failures, backoff := 0, firstBackoff; ; backoff = min(2*backoff, maxBackoff) {
		err := try(limited)
		r := refused(err)
		switch {
		case err == nil:
			return nil
		case r.Code == http.StatusTooManyRequests:
		case r.Code == 0 || r.Code >= http.StatusInternalServerError || r.Reason == "Conflict":
			failures++
		case r.Code == http.StatusForbidden && strings.Contains(r.Message, "exceeded quota"):
			return box.ErrCapacity.Errorf("%w", err)
		case r.Code == http.StatusUnprocessableEntity:
			return box.ErrInvalid.Errorf("%w", err)
		default:
			failures = maxAttempts
		}
		if failures >= maxAttempts || !proc.Sleep(limited, max(backoff, r.retryAfter)) {
			return cmp.Or(context.Cause(ctx), box.ErrUnavailable.Errorf("%w", err))
		}
	}
}
