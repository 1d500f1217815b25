//go:build linux

package kubernetes

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/remote/internal/rest"
)

const (
	requestTimeout = time.Minute // with all retries
	createGrace    = 5 * time.Second
)

// An api is the API server, within one namespace.
type api struct {
	*credentials
	client *http.Client
}

func newAPI(c *credentials) *api {
	return &api{c, rest.NewClient(&http.Transport{
		Proxy: c.proxy, TLSClientConfig: c.tls, TLSHandshakeTimeout: requestTimeout / 2, ForceAttemptHTTP2: true,
		HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second}, // finds a dead connection under a quiet watch
	})}
}

// path returns the path of a resource of the core group.
func (a *api) path(resource string) string {
	return "/api/v1/namespaces/" + a.namespace + "/" + resource
}

// endpoint is valid for one attempt, because the token can change.
func (a *api) endpoint() (*rest.Endpoint, error) {
	token, err := a.bearer()
	e := &rest.Endpoint{Client: a.client, Base: a.server, Header: http.Header{"User-Agent": {"langbox"}}, Secret: token}
	if token != "" {
		e.Header.Set("Authorization", "Bearer "+token)
	}
	return e, err
}

// open makes one attempt, and returns the body of a successful reply.
func (a *api) open(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	server, err := a.endpoint()
	if err != nil {
		return nil, err
	}
	contentType := "application/json"
	if method == http.MethodPatch {
		contentType = "application/apply-patch+yaml"
	}
	reply, err := server.Send(ctx, method, path, bytes.NewReader(body), "Content-Type", contentType)
	if err != nil {
		return nil, err
	}
	return reply.Body, nil
}

// call makes a request that is safe to repeat. in and out may be nil.
func (a *api) call(ctx context.Context, method, path string, in, out any) error {
	var body []byte
	if in != nil {
		body, _ = json.Marshal(in) // Our own types always marshal.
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

// retry repeats try while it fails in a way that may pass, and gives the last error its class.
func retry(ctx context.Context, try func(context.Context) error) error {
	err := rest.Retry(ctx, requestTimeout, isTemporary, try)
	class := box.ErrUnavailable
	switch r := rest.Refused(err); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case r.Code == http.StatusForbidden && strings.Contains(r.Message, "exceeded quota"):
		class = box.ErrCapacity
	case r.Code == http.StatusUnprocessableEntity:
		class = box.ErrInvalid
	}
	return class.Errorf("the API server: %w", err)
}

func isTemporary(err error) bool {
	r := rest.Refused(err)
	return r.Code == 0 || r.Code == http.StatusTooManyRequests || r.Code >= 500 || r.Reason == "Conflict"
}

// createPod waits a little longer than ctx. The API server may finish a cancelled request, and leave a pod behind.
func (a *api) createPod(ctx context.Context, pod object[podSpec]) error {
	creating, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	stop := context.AfterFunc(ctx, func() {
		proc.Sleep(creating, createGrace)
		cancel(context.Cause(ctx))
	})
	defer stop()
	return a.call(creating, http.MethodPost, a.path("pods"), pod, nil)
}

func (a *api) deletePod(ctx context.Context, name string) error {
	err := a.call(ctx, http.MethodDelete, a.path("pods/"+name), nil, nil)
	if rest.Refused(err).Code == http.StatusNotFound {
		return nil
	}
	return err
}
