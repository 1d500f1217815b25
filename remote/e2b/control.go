package e2b

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"langbox/remote/internal/rest"

	"langbox/box"
)

const (
	createTimeout = 3 * time.Minute // The server allows 70 s for each attempt.
	callTimeout   = 20 * time.Second
	undoTimeout   = 3 * time.Second
	maxPages      = 100
)

// control is E2B's control plane.
type control struct{ endpoint }

// An instance is a sandbox as the control plane describes it.
type instance struct {
	ID       string            `json:"sandboxID"`
	Domain   string            `json:"domain"`
	Token    string            `json:"envdAccessToken"`
	Traffic  string            `json:"trafficAccessToken"`
	State    string            `json:"state"`
	Metadata map[string]string `json:"metadata"`
}

type createRequest struct {
	Template string            `json:"templateID"`
	Timeout  int               `json:"timeout"`
	Secure   bool              `json:"secure"`
	Internet bool              `json:"allow_internet_access"`
	Metadata map[string]string `json:"metadata"`
	Network  struct {
		Public bool `json:"allowPublicTraffic"` // If true, every port in the sandbox has a public URL.
	} `json:"network"`
}

func instancePath(id string) string { return "/sandboxes/" + url.PathEscape(id) }

// callWithRetry makes a call that is safe to repeat.
func (c *control) callWithRetry(ctx context.Context, method, path string, in, out any) (header http.Header, err error) {
	err = rest.Retry(ctx, callTimeout, isTemporary, func(ctx context.Context) error {
		header, err = c.call(ctx, method, path, in, out)
		return err
	})
	return header, err
}

// create creates one sandbox. The service has no idempotency key. After an attempt
// with an unknown result, create first looks for the sandbox by its label.
func (c *control) create(ctx context.Context, request *createRequest) (created instance, err error) {
	label, uncertain := request.Metadata[sandboxLabel], false
	err = rest.Retry(ctx, createTimeout, isTemporary, func(ctx context.Context) error {
		if uncertain {
			found, err := c.list(ctx, sandboxLabel, label)
			if err != nil {
				return err
			}
			if len(found) > 0 { // The list does not include the token.
				_, err := c.call(ctx, http.MethodGet, instancePath(found[0].ID), nil, &created)
				return err
			}
		}
		_, err := c.call(ctx, http.MethodPost, "/sandboxes", request, &created)
		uncertain = uncertain || err != nil && !notDelivered(err)
		return err
	})
	if uncertain {
		// An earlier attempt may have succeeded late. If this misses its sandbox, the sandbox expires.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer cancel()
		found, _ := c.list(ctx, sandboxLabel, label)
		for _, other := range found {
			if err != nil || other.ID != created.ID {
				_ = c.kill(ctx, other.ID)
			}
		}
	}
	return created, explainCreate(err, request.Template)
}

func explainCreate(err error, template string) error {
	r := rest.Refused(err)
	namesTemplate := strings.Contains(strings.ToLower(r.Message), "template")
	switch {
	case r.Code == http.StatusNotFound, r.Code == http.StatusBadRequest && namesTemplate:
		return box.ErrInvalid.Errorf("E2B has no usable template %.100q (%w): "+
			"set box.e2b.template, or the image, to the name of a template", template, err)
	case r.Code == http.StatusTooManyRequests && r.RetryAfter == 0:
		return box.ErrCapacity.Errorf("the E2B team is full: it has reached its limit of running sandboxes (%w)", err)
	}
	return explain(err)
}

func explain(err error) error {
	switch status := rest.Refused(err).Code; {
	case err == nil:
		return nil
	case status == http.StatusUnauthorized:
		// The server's own message may show a part of the key.
		return box.ErrUnavailable.Errorf("%w (HTTP 401): check box.e2b.api_key and E2B_API_KEY", box.ErrBadKey)
	case status == http.StatusForbidden:
		return box.ErrUnavailable.Errorf("E2B denies this team access (%w)", err)
	case status == http.StatusTooManyRequests:
		return box.ErrCapacity.Errorf("E2B's rate limit is reached (%w)", err)
	case status/100 == 3:
		return box.ErrUnavailable.Errorf("api_url redirects (HTTP %d), and langbox does not send the key "+
			"to a redirect: set api_url to the final address", status)
	default:
		return box.ErrUnavailable.Errorf("E2B's control plane: %w", err)
	}
}

// list returns the sandboxes that have a label. The key and the value must not need escaping.
func (c *control) list(ctx context.Context, key, value string) (found []instance, err error) {
	query := url.Values{"metadata": {key + "=" + value}}
	for range maxPages {
		var page []instance
		header, err := c.callWithRetry(ctx, http.MethodGet, "/v2/sandboxes?"+query.Encode(), nil, &page)
		if err != nil {
			return nil, err
		}
		for _, m := range page {
			if m.Metadata[key] == value { // A server that ignores the filter lists the whole team.
				found = append(found, m)
			}
		}
		next := header.Get("X-Next-Token")
		if next == "" {
			return found, nil
		}
		if len(found) > maxPages*100 {
			break
		}
		query.Set("nextToken", next)
	}
	return nil, fmt.Errorf("the list of sandboxes has more than %d pages", maxPages)
}

func (c *control) kill(ctx context.Context, id string) error {
	_, err := c.callWithRetry(ctx, http.MethodDelete, instancePath(id), nil, nil)
	if rest.Refused(err).Code == http.StatusNotFound {
		return nil
	}
	return err
}

func (c *control) renew(ctx context.Context, id string, lifetime time.Duration) error {
	request := map[string]int{"timeout": int(lifetime.Seconds())}
	_, err := c.callWithRetry(ctx, http.MethodPost, instancePath(id)+"/timeout", request, nil)
	return err
}

// gone reports whether the control plane says that a sandbox no longer runs. It returns false if there is no answer.
func (c *control) gone(ctx context.Context, id string) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var m instance
	_, err := c.call(ctx, http.MethodGet, instancePath(id), nil, &m)
	return rest.Refused(err).Code == http.StatusNotFound || m.State == "paused"
}
