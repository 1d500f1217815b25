package packages

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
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

// A download fetches one resource into the store. The request that has started it can read the file as it grows, and
// so does not time out on a slow line. Other requests wait a short time for the stored file, and then go around the
// cache. A download outlives its requests, so that a program which has given up finds the file at its next try.
type download struct {
	began   time.Time
	outcome context.Context // ends when nobody should wait any longer; its cause says why
	grown   chan progress   // has the latest progress

	response *http.Response // set before the first progress, like path
	path     string         // of the draft
	last     progress
}

// A progress says how much of a draft may be sent. It leaves out the last byte until the body has been checked.
type progress struct {
	size            int64
	isLast, isWhole bool
}

// fetch returns the download of a resource, and starts one if there is none.
func (c *Cache) fetch(r resource) (d *download, isNew bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d := c.downloads[r.key()]; d != nil {
		return d, false
	}
	outcome, settle := context.WithCancelCause(context.Background())
	d = &download{began: time.Now(), outcome: outcome, grown: make(chan progress, 1), last: progress{isLast: true}}
	if len(c.downloads) == maxDownloads || c.ctx.Err() != nil {
		settle(errLocal)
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

	if d.response, err = r.get(ctx, c); err != nil {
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
	d.path = draft.file.Name()

	for buffer := make([]byte, 16<<10); err == nil; {
		dead.Reset(stallTimeout)
		idle.Reset(answerTimeout)
		d.publish(progress{size: max(draft.size-1, 0)})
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

// publish replaces a progress that nobody has read, so a slow reader does not hold the download.
func (d *download) publish(p progress) {
	select {
	case <-d.grown:
	default:
	}
	d.grown <- p
}

func (d *download) next(ctx context.Context) progress {
	select {
	case p := <-d.grown:
		return p
	case <-ctx.Done():
		return progress{isLast: true}
	}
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

// sendDownload responds with the file of a download that the request has started. If the download fails, the response
// breaks off before its last byte. There is no response if the download has ended already.
func (c *Cache) sendDownload(w http.ResponseWriter, r *http.Request, d *download) (responded bool) {
	p := d.next(r.Context())
	if p.isLast {
		return false
	}
	file, err := os.Open(d.path)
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
	for sent := int64(0); ; sent, p = p.size, d.next(r.Context()) {
		_, err := io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(file, p.size-sent), buffer)
		if err == nil && p.isWhole {
			return true
		} else if err != nil || p.isLast || http.NewResponseController(w).Flush() != nil {
			panic(http.ErrAbortHandler)
		}
	}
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
