//go:build linux

package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"sync"
	"time"

	"langbox/internal/proc"
)

var errDeleted = errors.New("the pod was deleted")

// A watcher knows the pods of one state directory, from one watch however many there are.
type watcher struct {
	api   *api
	query string // selects the pods
	log   *slog.Logger

	mu   sync.Mutex
	pods map[string]*watched // guarded by mu; those that exist, and those that are claimed
}

type watched struct {
	ended context.Context // its cause says why the pod no longer runs
	end   context.CancelCauseFunc

	// These are guarded by the watcher's mu.
	last    *pod          // nil until it has been seen, and once it is gone
	changed chan struct{} // closed and replaced with each change
	claimed bool
}

func newWatcher(api *api, stateID string, log *slog.Logger) *watcher {
	return &watcher{api: api, query: "pods?labelSelector=" + url.QueryEscape(stateLabel+"="+stateID), log: log, pods: map[string]*watched{}}
}

func (w *watcher) entryLocked(name string) *watched {
	if w.pods[name] == nil {
		entry := &watched{changed: make(chan struct{})}
		entry.ended, entry.end = context.WithCancelCause(context.Background())
		w.pods[name] = entry
	}
	return w.pods[name]
}

// claim keeps a pod, which need not exist yet, out of the result of unclaimed.
func (w *watcher) claim(name string) *watched {
	w.mu.Lock()
	defer w.mu.Unlock()
	entry := w.entryLocked(name)
	entry.claimed = true
	return entry
}

func (w *watcher) release(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	entry := w.entryLocked(name)
	if entry.claimed = false; entry.last == nil {
		delete(w.pods, name)
	}
}

func (w *watcher) unclaimed() (pods []metadata) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, entry := range w.pods {
		if !entry.claimed && entry.last.Metadata.Deleted == "" {
			pods = append(pods, entry.last.Metadata)
		}
	}
	return pods
}

// status returns a pod as it was last seen, or an empty one.
func (w *watcher) status(entry *watched) (_ *pod, changed <-chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if entry.last == nil {
		return &pod{}, entry.changed
	}
	return entry.last, entry.changed
}

func (w *watcher) updateLocked(p *pod, gone bool) {
	entry := w.entryLocked(p.Metadata.Name)
	if err := p.ending(); err != nil {
		entry.end(err)
	}
	if entry.last = p; gone {
		entry.end(errDeleted)
		if entry.last = nil; !entry.claimed {
			delete(w.pods, p.Metadata.Name)
		}
	}
	close(entry.changed)
	entry.changed = make(chan struct{})
}

// list replaces what is known, and returns the version to watch from. It must not run during a watch.
func (w *watcher) list(ctx context.Context) (version string, err error) {
	var list struct {
		Metadata metadata `json:"metadata"`
		Items    []*pod   `json:"items"`
	}
	if err := w.api.call(ctx, http.MethodGet, w.api.path(w.query), nil, &list); err != nil {
		return "", err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	listed := map[string]bool{}
	for _, p := range list.Items {
		listed[p.Metadata.Name] = true
		w.updateLocked(p, false)
	}
	for name, entry := range w.pods {
		if entry.last != nil && !listed[name] {
			w.updateLocked(entry.last, true)
		}
	}
	return list.Metadata.ResourceVersion, nil
}

// follow watches until ctx ends. It resumes a broken watch where that left off, and lists again if the server no longer has that version.
func (w *watcher) follow(ctx context.Context, version string) {
	for backoff := firstBackoff; ; backoff = min(2*backoff, maxBackoff) {
		began := time.Now()
		err := w.watch(ctx, &version)
		// A server that was restored from a backup answers with a timeout that the version is too large.
		if code := refused(err).Code; code == http.StatusGone || code == http.StatusGatewayTimeout {
			var current string
			if current, err = w.list(ctx); err == nil {
				version = current
			}
		}
		if time.Since(began) > maxBackoff {
			backoff = firstBackoff
		}
		if err != nil && !errors.Is(err, io.EOF) && ctx.Err() == nil {
			w.log.Warn("cannot watch the pods; will try again", "error", err)
		}
		if !proc.Sleep(ctx, max(backoff, refused(err).retryAfter)) {
			return
		}
	}
}

func (w *watcher) watch(ctx context.Context, version *string) error {
	body, err := w.api.open(ctx, http.MethodGet, w.api.path(w.query+"&watch=true&allowWatchBookmarks=true&resourceVersion="+url.QueryEscape(*version)), nil)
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
		if r := new(refusal); event.Type == "ERROR" {
			return errors.Join(json.Unmarshal(event.Object, r), r)
		}
		p := new(pod)
		if err := json.Unmarshal(event.Object, p); err != nil {
			return err
		}
		if *version = p.Metadata.ResourceVersion; event.Type != "BOOKMARK" {
			w.mu.Lock()
			w.updateLocked(p, event.Type == "DELETED")
			w.mu.Unlock()
		}
	}
}
