package remote

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"langbox/box"
)

const (
	createTimeout = 3 * time.Minute // the server allows each attempt 70 s
	callTimeout   = 20 * time.Second
	undoTimeout   = 3 * time.Second
	maxPages      = 100
)

// control is E2B's control plane.
type control struct{ endpoint }

// A machine is a sandbox as the control plane describes it.
type machine struct {
	ID       string            `json:"sandboxID"`
	Domain   string            `json:"domain"`
	Token    string            `json:"envdAccessToken"`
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
		Public bool `json:"allowPublicTraffic"` // or every port opened inside would have a public URL
	} `json:"network"`
}

func machinePath(id string) string { return "/sandboxes/" + url.PathEscape(id) }

// ask makes a call that is safe to repeat.
func (c *control) ask(ctx context.Context, method, path string, in, out any) (header http.Header, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = retry(ctx, passing, func() error {
		header, err = c.call(ctx, method, path, in, out)
		return err
	})
	return header, err
}

// create makes one sandbox. The service has no idempotency key, so after an
// attempt of unknown outcome it is first looked for by its mark.
func (c *control) create(ctx context.Context, request *createRequest) (made machine, err error) {
	ctx, cancel := context.WithTimeout(ctx, createTimeout)
	defer cancel()
	mark, inDoubt := request.Metadata[sandboxMark], false
	err = retry(ctx, passing, func() error {
		if inDoubt {
			found, err := c.list(ctx, sandboxMark, mark)
			if err != nil {
				return err
			}
			if len(found) > 0 {
				_, err := c.call(ctx, http.MethodGet, machinePath(found[0].ID), nil, &made) // a list holds no token
				return err
			}
		}
		_, err := c.call(ctx, http.MethodPost, "/sandboxes", request, &made)
		inDoubt = inDoubt || err != nil && !unheard(err)
		return err
	})
	if inDoubt {
		// An attempt may have come through late. One that is missed here too expires, as nobody renews it.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer cancel()
		_ = c.killAll(ctx, sandboxMark, mark, func(m machine) bool { return err != nil || m.ID != made.ID })
	}
	return made, explainCreate(err, request.Template)
}

func explainCreate(err error, template string) error {
	r, refused := errors.AsType[*refusal](err)
	switch {
	case refused && (r.status == http.StatusNotFound || r.status == http.StatusBadRequest && strings.Contains(strings.ToLower(r.message), "template")):
		return box.ErrInvalid.Errorf("E2B has no usable template %.100q (%w): box.e2b.template, or an image other than the default, must name one", template, err)
	case refused && r.status == http.StatusTooManyRequests && r.retryAfter == 0:
		return box.ErrCapacity.Errorf("the E2B team is full: it runs as many sandboxes as it may (%w)", err)
	}
	return explain(err)
}

func explain(err error) error {
	switch status := statusOf(err); {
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
		return box.ErrUnavailable.Errorf("api_url redirects (HTTP %d), and the key is not sent on: give the final address", status)
	default:
		return box.ErrUnavailable.Errorf("E2B's control plane: %w", err)
	}
}

// list returns the sandboxes that bear a mark. Neither key nor value may need escaping.
func (c *control) list(ctx context.Context, key, value string) (found []machine, err error) {
	query := url.Values{"metadata": {key + "=" + value}}
	for range maxPages {
		var page []machine
		header, err := c.ask(ctx, http.MethodGet, "/v2/sandboxes?"+query.Encode(), nil, &page)
		if err != nil {
			return nil, err
		}
		for _, m := range page {
			if m.Metadata[key] == value { // a server that ignored the filter would list the whole team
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

func (c *control) killAll(ctx context.Context, key, value string, doomed func(machine) bool) error {
	found, err := c.list(ctx, key, value)
	for _, m := range found {
		if doomed(m) {
			err = errors.Join(err, c.kill(ctx, m.ID))
		}
	}
	return err
}

func (c *control) kill(ctx context.Context, id string) error {
	if _, err := c.ask(ctx, http.MethodDelete, machinePath(id), nil, nil); statusOf(err) != http.StatusNotFound {
		return err
	}
	return nil
}

func (c *control) renew(ctx context.Context, id string, lifetime time.Duration) error {
	_, err := c.ask(ctx, http.MethodPost, machinePath(id)+"/timeout", map[string]int{"timeout": int(lifetime.Seconds())}, nil)
	return err
}

// gone reports whether the control plane says that a sandbox no longer runs. No answer is not that.
func (c *control) gone(ctx context.Context, id string) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var m machine
	_, err := c.call(ctx, http.MethodGet, machinePath(id), nil, &m)
	return statusOf(err) == http.StatusNotFound || m.State == "paused"
}
