package packages

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"
)

const (
	maxDownloads = 128
	stallTimeout = time.Minute

	// A request that has another way waits answerTimeout for the upstream's next bytes, and maxWait in all. pip gives up after 15 s.
	answerTimeout = 5 * time.Second
	maxWait       = 10 * time.Second

	// shareTimeout is how long a download may be idle before the requests that have joined it ask for themselves.
	shareTimeout = 3 * time.Second

	// retryDelay is how long requests go around the cache after it could not store their file.
	// The program's next try must not meet the same cause, such as a full disk or a wrong digest.
	retryDelay = time.Minute
)

var (
	errLocal      = errors.New("the package cache cannot take the file")
	errUnchanged  = errors.New("the stored file is current")
	errStalled    = errors.New("the upstream sends nothing")
	errUnfinished = errors.New("the upstream is slow")
)

// A statusError is an answer of the upstream that has no file.
type statusError int

func (e statusError) Error() string {
	return fmt.Sprintf("the upstream answers with status %d", int(e))
}

// healthy reports whether the status is about one request, and not about the upstream's state.
func (e statusError) healthy() bool {
	return e != 0 && e < http.StatusInternalServerError && e != http.StatusTooManyRequests
}

// withdrawn reports whether the upstream no longer offers the file at that address.
func (e statusError) withdrawn() bool {
	return slices.Contains([]statusError{http.StatusNotFound, http.StatusGone, http.StatusUnauthorized, http.StatusMovedPermanently, http.StatusPermanentRedirect}, e)
}

// A resource is what a download stores: a [page] or an [archive].
type resource interface {
	// name is the name of the file in the store.
	name() string

	// get asks the upstream. It returns errUnchanged if the store has the resource already.
	get(ctx context.Context, c *Cache) (*http.Response, error)

	// seal checks the complete body, and may append to the draft. After an error nothing is stored, and after errCorrupt nothing is served either.
	seal(body io.Reader, header http.Header, d *draft) error
}

// A download fetches one resource for all requests that want it. They read the file as it grows, so that none of them
// times out on a slow line. The download outlives them, so that a program which has given up finds the file at its next try.
type download struct {
	answered chan struct{} // closed once the next five fields are set
	failure  error         // why there is no body
	path     string        // of the draft
	kind     string        // the Content-Type
	length   int64         // -1 if it is unknown
	request  *http.Request // that the upstream has answered

	ended  chan struct{} // closed once the next field is set
	broken error         // why the body was not stored

	mu        sync.Mutex
	readable  int64         // guarded by mu; leaves out the last byte until the body has been checked
	received  bool          // guarded by mu; the upstream has sent everything
	end       error         // guarded by mu; io.EOF if the whole body is readable
	changedAt time.Time     // guarded by mu
	changed   chan struct{} // guarded by mu; closed and replaced at each change
}

// A share is one request's part in a download.
type share struct {
	*download
	joined bool // another request has started the download
}

// fetch returns the download of a resource, and starts one if there is none. Only requests with the same key share a download.
func (c *Cache) fetch(key string, r resource) share {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d := c.downloads[key]; d != nil {
		return share{d, true}
	}
	d := &download{answered: make(chan struct{}), ended: make(chan struct{}), changed: make(chan struct{})}
	d.changedAt = time.Now()
	if len(c.downloads) == maxDownloads || c.ctx.Err() != nil {
		d.answer(errLocal)
		close(d.ended)
		return share{d, false}
	}
	c.downloads[key] = d
	forget := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.downloads, key)
	}
	c.work.Go(func() {
		defer close(d.ended)
		if d.broken = d.run(c, r); d.broken != nil && c.ctx.Err() == nil {
			c.Log.Warn("a download for the package cache failed", "file", key, "error", d.broken)
		}
		if errors.Is(d.broken, errLocal) || errors.Is(d.broken, errCorrupt) {
			time.AfterFunc(retryDelay, forget)
		} else {
			forget()
		}
	})
	return share{d, false}
}

func (d *download) answer(failure error) {
	d.update(func() { d.failure = failure })
	close(d.answered)
}

// run returns an error only if the download failed after the upstream had begun to send the file.
func (d *download) run(c *Cache, r resource) error {
	ctx, cancel := context.WithCancelCause(c.ctx)
	defer cancel(nil)
	stall := time.AfterFunc(stallTimeout, func() { cancel(errStalled) })
	defer stall.Stop()
	response, err := r.get(ctx, c)
	if err != nil {
		d.answer(err)
		return nil
	}
	defer response.Body.Close()
	draft, err := c.store.newDraft()
	if err == nil {
		defer draft.discard()
		d.path, d.kind, d.length = draft.file.Name(), response.Header.Get("Content-Type"), response.ContentLength
		d.request = response.Request
		err = draft.allow(d.length)
	}
	if err != nil {
		d.answer(errLocal)
		return local(err)
	}
	d.answer(nil)
	for buffer := make([]byte, 16<<10); err == nil; stall.Reset(stallTimeout) {
		n, readErr := response.Body.Read(buffer)
		_, err = draft.Write(buffer[:n])
		err = cmp.Or(local(err), readErr)
		d.update(func() { d.readable, d.received = max(draft.size-1, 0), err == io.EOF }) //nolint:errorlint // an error that wraps EOF means that the body broke off
	}
	if !d.received {
		d.update(func() { d.end = err })
		return err
	}
	size := draft.size
	if err = r.seal(io.NewSectionReader(draft.file, 0, size), response.Header, draft); errors.Is(err, errCorrupt) {
		d.update(func() { d.end = err })
		return err
	} else if err == nil {
		err = draft.file.Sync()
	}
	d.update(func() {
		if d.readable, d.end = size, io.EOF; err == nil {
			err = draft.commit(r.name())
		}
	})
	return local(err)
}

// local marks an error as one that is not the upstream's.
func local(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", errLocal, err)
}

func (d *download) update(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	close(d.changed)
	d.changed, d.changedAt = make(chan struct{}), time.Now()
}

// idleFor returns a channel that fires once the upstream has sent nothing for that long. The caller holds mu.
func (d *download) idleFor(timeout time.Duration) <-chan time.Time {
	if d.received || d.failure != nil || d.end != nil {
		return nil // A busy disk or decoder is not the upstream's fault.
	}
	return time.After(timeout - time.Since(d.changedAt))
}

// stalled fires when the request should no longer wait for another's download. The caller holds mu.
func (s share) stalled() <-chan time.Time {
	if !s.joined {
		return nil // The request waits for its own connection, as it would without the cache.
	}
	return s.idleFor(shareTimeout)
}

// await returns nil if the upstream is sending the file.
func (s share) await(ctx context.Context) error {
	s.mu.Lock()
	stalled := s.stalled()
	s.mu.Unlock()
	select {
	case <-stalled: // A retry must not get the beginning of a file that has stalled.
		return errStalled
	default:
	}
	select {
	case <-s.answered:
		return s.failure
	case <-stalled:
		return errStalled
	case <-ctx.Done():
		return ctx.Err()
	}
}

// awaitEnd returns nil once the file is stored. It gives up with errStalled or errUnfinished, and the download goes on.
func (d *download) awaitEnd(ctx context.Context) error {
	for limit := time.After(maxWait); ; {
		d.mu.Lock()
		changed, stalled := d.changed, d.idleFor(answerTimeout)
		d.mu.Unlock()
		select {
		case <-changed:
		case <-d.ended:
			return cmp.Or(d.failure, d.broken)
		case <-stalled:
			return errStalled
		case <-limit:
			return errUnfinished
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// open returns the file of a download that the upstream has answered.
func (d *download) open() (*os.File, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.end != nil {
		return nil, errUnchanged
	}
	return os.Open(d.path)
}

// sendDownload responds with a file that the upstream is sending. If the download fails, the response breaks off before its last byte.
// It does not respond if the download has ended. The store then has the file, unless the download failed.
func (c *Cache) sendDownload(w http.ResponseWriter, r *http.Request, d share) (responded bool) {
	file, err := d.open()
	if err != nil {
		return false
	}
	c.count(miss)
	defer file.Close()
	if w.Header().Set("Content-Type", d.kind); d.length >= 0 {
		w.Header().Set("Content-Length", strconv.FormatInt(d.length, 10))
	}
	buffer := make([]byte, 16<<10)
	for sent := int64(0); ; {
		d.mu.Lock()
		readable, end, changed, stalled := d.readable, d.end, d.changed, d.stalled()
		d.mu.Unlock()
		n, err := io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(file, readable-sent), buffer)
		if sent += n; err == nil && end == io.EOF { //nolint:errorlint // run sets EOF itself
			return true
		} else if err != nil || end != nil || http.NewResponseController(w).Flush() != nil {
			panic(http.ErrAbortHandler)
		}
		select {
		case <-changed:
		case <-stalled:
			if c.sendRest(w, d.request.Clone(r.Context()), io.NewSectionReader(file, 0, sent)) != nil {
				panic(http.ErrAbortHandler)
			}
			return true
		case <-r.Context().Done():
			panic(http.ErrAbortHandler)
		}
	}
}

// sendRest completes a response from a request of its own, if the upstream's answer begins with what has been sent.
func (c *Cache) sendRest(w http.ResponseWriter, request *http.Request, sent *io.SectionReader) error {
	response, err := c.Transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return statusError(response.StatusCode)
	}
	beginning := sha256.New()
	if _, err := io.CopyN(beginning, response.Body, sent.Size()); err != nil {
		return err
	}
	if err := (archive{digest: beginning.Sum(nil)}).check(sent); err != nil {
		return err
	}
	_, err = io.Copy(w, response.Body)
	return err
}

// get sends a request that has nothing from a sandbox but the URL, so that no sandbox can shape what another one is served.
func (c *Cache) get(ctx context.Context, url string, header http.Header, redirects func(*http.Request, []*http.Request) error) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	request.Header = header
	request.Header.Set("User-Agent", "langbox")
	response, err := (&http.Client{Transport: c.Transport, CheckRedirect: redirects}).Do(request)
	if err == nil && response.StatusCode != http.StatusOK {
		_ = response.Body.Close()
		return nil, statusError(response.StatusCode)
	}
	return response, err
}
