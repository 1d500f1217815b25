package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"langbox/internal/jsonscan"
	"langbox/remote/internal/rest"
)

const (
	maxReply        = 4 << 20
	maxReplyEntries = 1 << 17
)

func newClient() *http.Client {
	return rest.NewClient(&http.Transport{
		DialContext:            (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSHandshakeTimeout:    10 * time.Second,
		IdleConnTimeout:        time.Minute,
		MaxIdleConnsPerHost:    8,
		MaxResponseHeaderBytes: 64 << 10,
	})
}

// An endpoint is the control plane or one envd.
type endpoint struct{ rest.Endpoint }

// call exchanges JSON once. Either of in and out may be nil.
func (e *endpoint) call(ctx context.Context, method, path string, in, out any) (http.Header, error) {
	var body []byte
	if in != nil {
		body, _ = json.Marshal(in) // Our own types always marshal.
	}
	reply, err := e.Send(ctx, method, path, bytes.NewReader(body), "Content-Type", "application/json")
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	if body, err = io.ReadAll(io.LimitReader(reply.Body, maxReply)); err != nil {
		return nil, truncated(err)
	}
	if out != nil && (jsonscan.CheckEntries(body, maxReplyEntries) != nil || json.Unmarshal(body, out) != nil) {
		return nil, errors.New("the server does not answer as E2B does: check api_url and sandbox_url")
	}
	return reply.Header, nil
}

// isTemporary reports whether the same request may succeed later.
func isTemporary(err error) bool {
	switch r := rest.Refused(err); r.Code {
	case 0:
		return errors.Is(err, rest.ErrBroken)
	case http.StatusTooManyRequests:
		return r.RetryAfter > 0 // Without Retry-After, the team is full.
	case http.StatusNotImplemented, http.StatusInsufficientStorage:
		return false
	default:
		return r.Code == http.StatusConflict || r.Code >= http.StatusInternalServerError
	}
}

// isCrowded reports whether E2B's proxy has too many connections to a sandbox, which passes.
func isCrowded(err error) bool { return rest.Refused(err).Code == http.StatusTooManyRequests }

// notDelivered reports whether a request certainly failed before the server acted on it.
func notDelivered(err error) bool {
	if r := rest.Refused(err); r.Code != 0 {
		return r.Code < 500 || r.Code == http.StatusBadGateway && strings.Contains(r.Message, "not found")
	}
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial"
}
