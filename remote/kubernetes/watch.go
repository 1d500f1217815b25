//go:build linux

package kubernetes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"sync"

	"langbox/remote/internal/rest"
)

var errDeleted = errors.New("the pod was deleted")

// A watcher knows the pods of one state directory, from one watch however many there are.
type watcher struct {
	api  *api
	path string // selects the pods

	mu      sync.Mutex
	pods    map[string]pod         // guarded by mu
	claims  map[string]func(error) // guarded by mu; each is told why its pod no longer runs
	changed chan struct{}          // guarded by mu; closed and replaced with each change
}

func newWatcher(api *api, stateID string) *watcher {
	return &watcher{
		api: api, path: api.path("pods?labelSelector=" + url.QueryEscape(stateLabel+"="+stateID)),
		pods: map[string]pod{}, claims: map[string]func(error){}, changed: make(chan struct{}),
	}
}

// claim keeps a pod, which need not exist yet, out of the result of unclaimed. ended may be called more than once.
func (w *watcher) claim(name string, ended func(why error)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.claims[name] = ended
	if p, exists := w.pods[name]; exists {
		w.updateLocked(p, false)
	}
}

func (w *watcher) release(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.claims, name)
}

func (w *watcher) unclaimed() (pods []metadata) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for name, p := range w.pods {
		if w.claims[name] == nil && p.Metadata.Deleted == "" {
			pods = append(pods, p.Metadata)
		}
	}
	return pods
}

// status returns a pod as it was last seen, or an empty one.
func (w *watcher) status(name string) (_ pod, changed <-chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.pods[name], w.changed
}

func (w *watcher) updateLocked(p pod, gone bool) {
	name, why := p.Metadata.Name, p.ending()
	if w.pods[name] = p; gone {
		delete(w.pods, name)
		why = cmp.Or(why, errDeleted)
	}
	if ended := w.claims[name]; ended != nil && why != nil {
		ended(why)
	}
	close(w.changed)
	w.changed = make(chan struct{})
}

// list replaces what is known, and returns the version to watch from. It must not run during a watch.
func (w *watcher) list(ctx context.Context) (version string, err error) {
	var list struct {
		Metadata metadata `json:"metadata"`
		Items    []pod    `json:"items"`
	}
	if err := w.api.call(ctx, http.MethodGet, w.path, nil, &list); err != nil {
		return "", err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	listed := map[string]bool{}
	for _, p := range list.Items {
		listed[p.Metadata.Name] = true
		w.updateLocked(p, false)
	}
	for name, p := range w.pods {
		if !listed[name] {
			w.updateLocked(p, true)
		}
	}
	return list.Metadata.ResourceVersion, nil
}

// follow watches until ctx ends. It resumes a broken watch, and lists again if the server no longer has that version.
func (w *watcher) follow(ctx context.Context, version string, log *slog.Logger) {
	var err error
	for backoff := new(rest.Backoff); backoff.Wait(ctx, err); {
		err = w.watch(ctx, &version)
		// A server that was restored from a backup answers with a timeout that the version is too large.
		if code := rest.Refused(err).Code; code == http.StatusGone || code == http.StatusGatewayTimeout {
			var current string
			if current, err = w.list(ctx); err == nil {
				version = current
			}
		}
		if err != nil && !errors.Is(err, io.EOF) && ctx.Err() == nil {
			log.Warn("cannot watch the pods; will try again", "error", err)
		}
	}
}

func (w *watcher) watch(ctx context.Context, version *string) error {
	query := "&watch=true&allowWatchBookmarks=true&resourceVersion=" + url.QueryEscape(*version)
	body, err := w.api.open(ctx, http.MethodGet, w.path+query, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	for events := json.NewDecoder(body); ; {
		var event struct {
			Type   string          `json:"type"`
			Object json.RawMessage `json:"object"`
		}
		if err := events.Decode(&event); err != nil {
			return err
		}
		if r := new(rest.Refusal); event.Type == "ERROR" {
			return errors.Join(json.Unmarshal(event.Object, r), r)
		}
		var p pod
		if err := json.Unmarshal(event.Object, &p); err != nil {
			return err
		}
		if *version = p.Metadata.ResourceVersion; event.Type != "BOOKMARK" {
			w.mu.Lock()
			w.updateLocked(p, event.Type == "DELETED")
			w.mu.Unlock()
		}
	}
}
