package packages

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	maxDownloads = 128
	stallTimeout = time.Minute

	// A request that has another way waits until a download has been idle for answerTimeout, or has run for maxWait.
	// pip gives up after 15 s.
	answerTimeout = 5 * time.Second
	maxWait       = 10 * time.Second

	// retryDelay is how long requests go around the cache after it could not store their file.
	// The program's next try must not meet the same cause, such as a full disk or a wrong digest.
	retryDelay = time.Minute
)

var (
	errLocal      = errors.New("the package cache cannot take the file")
	errStored     = errors.New("the file has been stored")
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
	return e == http.StatusNotFound || e == http.StatusGone || e == http.StatusUnauthorized ||
		e == http.StatusMovedPermanently || e == http.StatusPermanentRedirect
}

// A resource is what a download stores: a [page] or an [archive].
type resource interface {
	// key is the same for requests that may share a download.
	key() string

	// name is the name of the file in the store.
	name() string

	// get asks the upstream. It returns errUnchanged if the store has the resource already.
	get(ctx context.Context, c *Cache) (*http.Response, error)

	// seal checks the complete body, and may append to the file.
	// After an error nothing is stored, and after errCorrupt nothing is served either.
	seal(body *io.SectionReader, header http.Header, file io.Writer) error
}

// A download fetches one resource into the store, for all requests that want it. They read the file as it grows, so a
// slow line carries it once, and none of them times out. A download outlives its requests, so that a program which has
// given up finds the file at its next try.
type download struct {
	began   time.Time
	outcome context.Context // ends when nobody should wait for the stored file any longer; its cause says why
	latest  atomic.Pointer[progress]

	response *http.Response // set before the first progress that has a draft
	last     progress
}

// A progress says how much of a draft may be sent. It leaves out the last byte until the body has been checked.
type progress struct {
	path            string // of the draft; empty before the upstream has answered, and in the last progress
	size            int64
	isLast, isWhole bool
	idleSince       time.Time     // zero unless the download waits for the upstream
	outdated        chan struct{} // closed by the next progress
}

// fetch returns the download of a resource, and starts one if there is none.
func (c *Cache) fetch(r resource) (d *download, isNew bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d := c.downloads[r.key()]; d != nil {
		return d, false
	}
	outcome, settle := context.WithCancelCause(context.Background())
	d = &download{began: time.Now(), outcome: outcome, last: progress{isLast: true}}
	d.publish(progress{idleSince: d.began})
	if len(c.downloads) == maxDownloads || c.ctx.Err() != nil {
		settle(errLocal)
		d.publish(d.last)
		return d, false
	}

	c.downloads[r.key()] = d
	forget := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.downloads, r.key())
	}
	c.work.Go(func() {
		err := d.run(c, r, settle)
		if !errors.Is(err, errStored) && d.response != nil && c.ctx.Err() == nil {
			c.Log.Warn("a download for the package cache failed", "file", r.key(), "error", err)
		}
		if errors.Is(err, errLocal) || errors.Is(err, errCorrupt) {
			time.AfterFunc(retryDelay, forget)
		} else {
			forget()
		}
		settle(err)
		d.publish(d.last)
	})
	return d, true
}

// run returns errStored after a success. It calls giveUp if the upstream is too slow for the requests that wait.
func (d *download) run(c *Cache, r resource, giveUp func(error)) (err error) {
	ctx, cancel := context.WithCancelCause(c.ctx)
	defer cancel(nil)
	dead := time.AfterFunc(stallTimeout, func() { cancel(errStalled) })
	defer dead.Stop()
	idle := time.AfterFunc(answerTimeout, func() { giveUp(errStalled) })
	defer idle.Stop()
	defer time.AfterFunc(maxWait, func() { giveUp(errUnfinished) }).Stop()

	if d.response, err = r.get(ctx, c); err != nil { //nolint:bodyclose // see defer
		return err
	}
	defer d.response.Body.Close()
	draft, err := c.store.newDraft()
	if err != nil {
		return local(err)
	}
	defer draft.discard()
	if err := draft.allow(d.response.ContentLength); err != nil {
		return local(err)
	}

	report := func(idleSince time.Time) {
		d.publish(progress{path: draft.file.Name(), size: max(draft.size-1, 0), idleSince: idleSince})
	}
	for buffer := make([]byte, 16<<10); err == nil; {
		dead.Reset(stallTimeout)
		idle.Reset(answerTimeout)
		report(time.Now())
		var n int
		n, err = d.response.Body.Read(buffer)
		idle.Stop() // A busy disk or decoder is not the upstream's fault.
		if _, err := draft.Write(buffer[:n]); err != nil {
			return local(err)
		}
	}
	if err != io.EOF { //nolint:errorlint // an error that wraps EOF means that the body broke off
		return err
	}

	report(time.Time{})
	body := io.NewSectionReader(draft.file, 0, draft.size)
	if err = r.seal(body, d.response.Header, draft); errors.Is(err, errCorrupt) {
		return err
	}
	d.last.size, d.last.isWhole = body.Size(), true
	if err == nil {
		err = draft.commit(r.name())
	}
	if err != nil {
		return local(err)
	}
	return errStored
}

// local marks an error as one that is not the upstream's.
func local(err error) error { return fmt.Errorf("%w: %w", errLocal, err) }

// publish waits for no reader, so a slow one does not hold the download.
func (d *download) publish(p progress) {
	p.outdated = make(chan struct{})
	if old := d.latest.Swap(&p); old != nil {
		close(old.outdated)
	}
}

// next returns the progress after p. It returns nil if the download stalls, unless the request has started it.
// That request waits for its own connection, as it would without the cache.
func (d *download) next(ctx context.Context, p *progress, isOwn bool) *progress {
	var stalled <-chan time.Time
	if !isOwn && !p.idleSince.IsZero() {
		stalled = time.After(answerTimeout - time.Since(p.idleSince))
	}
	select {
	case <-p.outdated:
	case <-stalled:
	case <-ctx.Done():
		return &progress{isLast: true}
	}
	if latest := d.latest.Load(); latest != p {
		return latest
	}
	return nil
}

// await returns the outcome. After errStalled or errUnfinished, the download goes on.
func (d *download) await(ctx context.Context) error {
	select {
	case <-d.outcome.Done():
		return context.Cause(d.outcome)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sendDownload responds with the file of a download. If the download fails, the response breaks off before its last
// byte. There is no response if the download has ended already, or if it is another request's and has stalled.
func (c *Cache) sendDownload(w http.ResponseWriter, r *http.Request, d *download, isOwn bool) (responded bool) {
	p := d.latest.Load()
	isIdle := !p.idleSince.IsZero() && time.Since(p.idleSince) >= answerTimeout
	if !p.isLast && (p.path == "" || isIdle) {
		p = d.next(r.Context(), p, isOwn)
	}
	if p == nil || p.isLast {
		return false
	}
	file, err := os.Open(p.path)
	if err != nil {
		return false
	}
	defer file.Close()
	c.count(miss)
	w.Header().Set("Content-Type", d.response.Header.Get("Content-Type"))
	if length := d.response.ContentLength; length >= 0 {
		w.Header().Set("Content-Length", strconv.FormatInt(length, 10))
	}

	buffer := make([]byte, 16<<10)
	var sent int64
	for ; p != nil; sent, p = p.size, d.next(r.Context(), p, isOwn) {
		_, err := io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(file, p.size-sent), buffer)
		if err == nil && p.isWhole {
			return true
		} else if err != nil || p.isLast || http.NewResponseController(w).Flush() != nil {
			panic(http.ErrAbortHandler)
		}
	}
	if c.sendRest(w, d.response.Request.Clone(r.Context()), io.NewSectionReader(file, 0, sent)) != nil {
		panic(http.ErrAbortHandler)
	}
	return true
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

// get sends a request that has nothing from a sandbox but the URL, so that no sandbox shapes what another is served.
// It leaves the redirects to client.
func (c *Cache) get(ctx context.Context, client http.Client, url string, header http.Header) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	client.Transport, request.Header = c.Transport, header
	request.Header.Set("User-Agent", "langbox")
	response, err := client.Do(request)
	if err == nil && response.StatusCode != http.StatusOK {
		_ = response.Body.Close()
		return nil, statusError(response.StatusCode)
	}
	return response, err
}
