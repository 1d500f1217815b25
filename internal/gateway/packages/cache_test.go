package packages

import (
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/internal/expect"
	"langbox/internal/gateway/netpolicy"
)

const (
	project = "/simple/greet/"
	wheel   = "/files/greet-1-py3-none-any.whl"
)

// A fixture is a cache between an upstream and the server that stands for a gateway.
type fixture struct {
	*testing.T
	cache    *Cache
	upstream *httptest.Server
	front    string
	paths    sync.Map // of http.HandlerFunc

	mu       sync.Mutex
	requests []string // guarded by mu; the paths that the upstream was asked for, with a * if the cache did not ask
}

func newFixture(t *testing.T, change ...func(*Options)) *fixture {
	f := &fixture{T: t}
	f.upstream = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		f.requests = append(f.requests, r.URL.Path+map[bool]string{false: "*"}[r.UserAgent() == "langbox"])
		f.mu.Unlock()
		if handler, ok := f.paths.Load(r.URL.Path); ok {
			handler.(http.HandlerFunc)(w, r)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(f.upstream.Close)
	options := Options{
		Dir: t.TempDir() + "/packages", Staging: t.TempDir(), MaxBytes: 64 * unit, Reserve: 1, NPM: f.upstream.URL + "/npm", PyPI: f.upstream.URL + "/simple",
		Transport: f.upstream.Client().Transport, Check: func(context.Context, netpolicy.Origin) error { return nil }, Log: slog.New(slog.DiscardHandler),
	}
	for _, apply := range change {
		apply(&options)
	}
	f.cache = New(options)
	origin, _ := url.Parse(f.upstream.URL)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.cache.Indexes()
		r.URL.Scheme, r.URL.Host = origin.Scheme, origin.Host
		f.cache.Handle(w, r, &httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, 0)})
	}))
	f.front = front.URL
	t.Cleanup(front.Close)
	t.Cleanup(f.cache.Close)
	return f
}

func (f *fixture) handle(path string, handler http.HandlerFunc) { f.paths.Store(path, handler) }

func (f *fixture) put(path, content string) {
	f.handle(path, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(content))))
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
	})
}

// publish serves a project with one wheel, and returns the wheel's path.
func (f *fixture) publish(name, content string) string {
	path := "/files/" + name + "-1-py3-none-any.whl"
	f.put("/simple/"+name+"/", fmt.Sprintf(`<a href="../..%s#sha256=%x">`, path, sha256.Sum256([]byte(content))))
	f.put(path, content)
	return path
}

func (f *fixture) open(path string, header ...string) (*http.Response, error) {
	request, _ := http.NewRequestWithContext(f.Context(), http.MethodGet, f.front+path, nil)
	for pair := range slices.Chunk(header, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	return (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Do(request)
}

// get returns the body, or else the status or "broken".
func (f *fixture) get(path string, header ...string) string {
	response, err := f.open(path, header...)
	if err != nil {
		return "broken"
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil {
		return "broken"
	} else if response.StatusCode < 300 {
		return string(body)
	}
	return fmt.Sprint(response.StatusCode)
}

// asked returns the requests to the upstream since the last call, except for the probes.
func (f *fixture) asked() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer func() { f.requests = nil }()
	isProbe := func(path string) bool { return path == "/simple/pip/" || path == "/npm/semver" }
	return strings.Join(slices.DeleteFunc(f.requests, isProbe), " ")
}

// age makes every stored file older, once the downloads have ended. It also forgets that a failure was slow.
func (f *fixture) age(by time.Duration) {
	f.cache.work.Wait()
	for _, u := range f.cache.upstreams {
		u.silentAt.Store(nil)
	}
	files, _ := filepath.Glob(f.cache.Dir + "/*")
	for _, file := range files {
		info, err := os.Stat(file)
		expect.NoError(f, err)
		expect.NoError(f, os.Chtimes(file, time.Time{}, info.ModTime().Add(-by)))
	}
}

func TestManyRequestsShareOneDownloadAndReadItAsItArrives(t *testing.T) {
	f, finish := newFixture(t), make(chan struct{})
	f.publish("greet", "first, last")
	f.handle(wheel, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "first,")
		_ = http.NewResponseController(w).Flush()
		<-finish
		fmt.Fprint(w, " last")
	})
	var begun, ended sync.WaitGroup
	begun.Add(20)
	for i := range 20 {
		ended.Go(func() {
			response, err := f.open(wheel)
			if err != nil {
				panic(err)
			}
			defer response.Body.Close()
			first := make([]byte, 5)
			_, _ = io.ReadFull(response.Body, first)
			if begun.Done(); i%2 == 1 { // The others give up.
				rest, _ := io.ReadAll(response.Body)
				expect.Equal(t, "the archive", string(first)+string(rest), "first, last")
			}
		})
	}
	begun.Wait()
	close(finish)
	ended.Wait()
	expect.Equal(t, "the stored archive", f.get(wheel), "first, last")
	expect.Equal(t, "a range of it", f.get(wheel, "Range", "bytes=-4"), "last")
	expect.Equal(t, "the requests", f.asked(), project+" "+wheel)
}

func TestAWrongArchiveIsNeitherCompletedNorStored(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"other bytes": func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "the forgery") },
		"cut short": func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "the")
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f, begun := newFixture(t), make(chan struct{})
			f.publish("greet", "the archive")
			f.handle(wheel, func(w http.ResponseWriter, r *http.Request) {
				_ = http.NewResponseController(w).Flush()
				<-begun
				handler(w, r)
			})
			response, err := f.open(wheel)
			close(begun)
			expect.NoError(t, err)
			defer response.Body.Close()
			_, err = io.ReadAll(response.Body)
			expect.Equal(t, "the end of the response", err, io.ErrUnexpectedEOF)
			f.publish("greet", "the archive")
			f.cache.work.Wait()
			expect.Equal(t, "the bytes in use", f.cache.Size(), unit)
			expect.Equal(t, "the next try", f.get(wheel), "the archive")
			expect.Equal(t, "the requests", f.asked(), project+" "+wheel+" "+wheel+map[string]string{"other bytes": "*"}[name])
		})
	}
}

func TestADamagedFileIsDownloadedAgain(t *testing.T) {
	f := newFixture(t)
	f.get(f.publish("greet", "the archive"))
	f.age(0)
	files, _ := filepath.Glob(f.cache.Dir + "/*")
	expect.Equal(t, "the archive's name", filepath.Base(files[0]), fmt.Sprintf("%x", sha256.Sum256([]byte("the archive"))))
	for i, file := range files {
		expect.NoError(t, os.WriteFile(file, []byte("the archivX"[:11-10*i]), 0o600))
	}
	f.asked()
	expect.Equal(t, "the archive", f.get(wheel), "the archive")
	expect.Equal(t, "the requests", f.asked(), project+" "+wheel)
}

func TestAPageIsFreshThenRevalidatedThenStale(t *testing.T) {
	f := newFixture(t)
	step := func(what string, age time.Duration, want, asked string) {
		t.Helper()
		f.age(age)
		expect.Equal(t, what, f.get(project)+" after "+f.asked(), want+" after "+asked)
	}
	f.put(project, "one")
	step("a new page", 0, "one", project)
	step("an unchanged page", freshFor, "one", project)
	f.put(project, "two")
	step("a fresh page", freshFor/2, "one", "")
	step("a changed page", freshFor/2, "two", project)
	for _, status := range []int{http.StatusServiceUnavailable, http.StatusTooManyRequests} {
		f.handle(project, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) })
		step("a failing upstream", freshFor, "two", project)
	}
	f.paths.Delete(project)
	step("a withdrawn page", freshFor, "404", project+" "+project+"*")
	f.upstream.Close()
	step("a withdrawn page with the upstream down", freshFor, "502", "")
}

func TestAFailureOfTheCacheDoesNotServeAnOldPage(t *testing.T) {
	for name, fail := range map[string]func(*Cache){
		"a full disk": func(c *Cache) { c.store.reserve = 1 << 30 },
		"too many downloads": func(c *Cache) {
			for i := range maxDownloads {
				c.downloads[fmt.Sprint(i)] = new(download)
			}
		},
	} {
		f := newFixture(t)
		f.put(project, "one")
		f.get(project)
		f.age(freshFor)
		f.put(project, "two")
		fail(f.cache)
		expect.Equal(t, "the page with "+name, f.get(project), "two")
	}
}

func TestAnArchiveNeedsAFreshPageWhileTheUpstreamAnswers(t *testing.T) {
	f := newFixture(t)
	f.get(f.publish("greet", "the archive"))
	f.age(freshFor)
	f.publish("greet", "its replacement")
	expect.Equal(t, "a replaced archive", f.get(wheel), "its replacement")

	f.age(freshFor)
	f.handle(project, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
	f.paths.Delete(wheel)
	expect.Equal(t, "with the upstream down", f.get(wheel), "its replacement")

	f.age(0)
	f.put(project, "<p>")
	expect.Equal(t, "a withdrawn archive", f.get(wheel), "404")
}

func TestASilentUpstreamIsWaitedForOnlyOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.put(project, "one")
	f.get(project)
	f.age(freshFor)
	f.handle(project, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	expect.Equal(t, "the page", f.get(project), "one")
	expect.Equal(t, "the upstream counts as silent", f.cache.upstreams[1].silent(), true)
	expect.Equal(t, "the page again", f.get(project), "one")

	f = newFixture(t)
	f.get(f.publish("greet", "the archive"))
	f.age(freshFor)
	f.asked()
	f.cache.upstreams[1].silentAt.Store(new(time.Now()))
	expect.Equal(t, "an archive", f.get(wheel), "the archive")
	f.cache.work.Wait()
	expect.Equal(t, "the requests to a silent upstream", f.asked(), "")
}

func TestAnOldPageIsServedHoweverTheUpstreamFails(t *testing.T) {
	t.Parallel()
	begin := func(w http.ResponseWriter) {
		w.Header().Set("Content-Length", "100")
		fmt.Fprint(w, "<a")
		_ = http.NewResponseController(w).Flush()
	}
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		slow    bool
	}{
		"the body breaks off": {func(w http.ResponseWriter, _ *http.Request) { begin(w) }, false},
		"the body stalls":     {func(w http.ResponseWriter, r *http.Request) { begin(w); <-r.Context().Done() }, true},
		"a proxy gives up": {func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(2 * slowFailure)
			w.WriteHeader(http.StatusGatewayTimeout)
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.get(f.publish("greet", "the archive"))
			page := f.get(project)
			f.age(freshFor)
			f.asked()
			f.handle(project, c.handler)
			for range 2 {
				expect.Equal(t, "the page", f.get(project), page)
				expect.Equal(t, "the archive", f.get(wheel), "the archive")
			}
			if c.slow {
				expect.Equal(t, "the requests", f.asked(), project)
				return
			}
			f.age(0)
			f.put(project, "new")
			expect.Equal(t, "the page once the upstream works", f.get(project), "new")
		})
	}
}

func TestNoSandboxMakesAWorkingUpstreamCountAsSilent(t *testing.T) {
	f := newFixture(t)
	f.put(project, "one")
	f.get(project)
	f.age(freshFor)
	for path, status := range map[string]int{project: http.StatusBadRequest, "/simple/invented/": http.StatusInternalServerError} {
		f.handle(path, func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(slowFailure)
			w.WriteHeader(status)
		})
		f.get(path)
		f.get("/files/invented-1-py3-none-any.whl")
		expect.Equal(t, "silent after a slow failure of "+path, f.cache.upstreams[1].silent(), false)
	}

	decoding.Lock() // as a stranger's large pages would
	time.AfterFunc(answerTimeout+time.Second, decoding.Unlock)
	f.handle(project, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, "{}")
	})
	expect.Equal(t, "a page that waits for the decoder", f.get(project), "{}")
}

func TestASlowPageIsNotTakenForASilentOne(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.put(project, "old")
	f.get(project)
	f.age(freshFor)
	f.put(wheel, "the archive")
	page := fmt.Sprintf(`<a href="%s#sha256=%x">`, wheel, sha256.Sum256([]byte("the archive")))
	f.handle(project, func(w http.ResponseWriter, _ *http.Request) {
		for i := range page {
			fmt.Fprint(w, page[i:i+1])
			_ = http.NewResponseController(w).Flush()
			time.Sleep((answerTimeout + time.Second) / time.Duration(len(page)))
		}
	})
	var both sync.WaitGroup
	both.Go(func() { expect.Equal(t, "the archive from a lock file", f.get(wheel), "the archive") })
	expect.Equal(t, "the page", f.get(project), page)
	both.Wait()
	expect.Equal(t, "a request went around the cache", strings.Contains(f.asked(), "*"), false)
}

func TestOnlyAnAuditThatNobodyAskedForIsLimited(t *testing.T) {
	const audit = "/npm/-/npm/v1/security/advisories/bulk"
	for _, c := range []struct {
		command, path string
		silent        bool
		want          string
	}{
		{"exec", audit, false, "0s true"},
		{"install", audit, false, "10s true"},
		{"ci", "/-/npm/v1/security/audits/quick", true, "0s true"},
		{"audit", audit, true, "0s false"},
		{"", audit, true, "0s false"},
		{"exec", "/npm/-/v1/login", true, "0s false"},
	} {
		r, u := httptest.NewRequestWithContext(t.Context(), http.MethodPost, c.path, nil), new(upstream)
		if r.Header.Set("Npm-Command", c.command); c.silent {
			u.silentAt.Store(new(time.Now()))
		}
		expect.Equal(t, fmt.Sprint(c), fmt.Sprint(auditTimeout(r, u)), c.want)
	}
}

func TestNoSandboxShapesWhatAnotherIsServed(t *testing.T) {
	f := newFixture(t)
	f.handle(project, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "page", r.Header.Get("Authorization"), r.Header.Get("Cookie"), r.Header.Get("X-Forwarded-Host"), r.URL.RawQuery)
		if strings.Contains(r.Header.Get("Accept"), "mine") {
			fmt.Fprint(w, "mine")
		}
	})
	for range 2 { // before and after the page is stored
		expect.Equal(t, "with a password", f.get(project, "Authorization", "mine"), "pagemine")
		expect.Equal(t, "with a cookie", f.get(project, "Cookie", "mine"), "pagemine")
		expect.Equal(t, "with a query", f.get(project+"?mine"), "pagemine")
		expect.Equal(t, "with other headers", f.get(project, "X-Forwarded-Host", "mine", "Accept", "mine"), "page")
	}

	// A stranger's project lists the digest of another's archive, and an upload has that archive's name.
	f.publish("greet", "the archive")
	f.age(freshFor)
	f.put(f.publish("thief", "the archive"), "the forgery")
	f.put("/uploads/"+filepath.Base(wheel), "the forgery")
	f.get(project)
	f.get("/files/thief-1-py3-none-any.whl")
	f.get("/uploads/" + filepath.Base(wheel))
	expect.Equal(t, "the archive", f.get(wheel), "the archive")
}

func TestWhatGoesAroundTheCache(t *testing.T) {
	f := newFixture(t)
	large := f.publish("large", strings.Repeat("x", int(f.cache.MaxBytes/maxShare+1)))
	expect.Equal(t, "the length of a large archive", len(f.get(large)), int(f.cache.MaxBytes/maxShare+1))
	expect.Equal(t, "its requests", f.asked(), "/simple/large/ "+large+" "+large+"*")

	f.publish("greet", "the archive")
	expect.Equal(t, "a range of an archive that is not stored", f.get(wheel, "Range", "bytes=0-2")+" "+f.asked(), "the "+project+" "+wheel+"*")

	f.put("/simple/plain/", `<a href="plain-1.zip">`)
	f.put("/simple/plain/plain-1.zip", "no digest")
	expect.Equal(t, "an archive with no digest", f.get("/simple/plain/plain-1.zip")+" "+f.asked(), "no digest /simple/plain/ /simple/plain/plain-1.zip*")

	f = newFixture(t, func(o *Options) { o.Reserve = 1 << 30 })
	expect.Equal(t, "an archive on a full disk", f.get(f.publish("greet", "the archive")), "the archive")
	expect.Equal(t, "the page on a full disk", strings.HasPrefix(f.get(project), "<a"), true)
	f.cache.work.Wait()
	expect.Equal(t, "the bytes in use", f.cache.Size(), 0)
}

func TestTheLeastRecentlyUsedFilesAreEvicted(t *testing.T) {
	f := newFixture(t)
	f.put("/simple/pip/", `<a href="https://files.test/pip-1.zip#sha256=`+strings.Repeat("0", 64)+`">`)
	content := func(i int) string { return strings.Repeat(fmt.Sprintf("%8d", i), unit) }
	for i := range 30 {
		f.get(f.publish(fmt.Sprint("p", i), content(i)))
		f.get("/files/p0-1-py3-none-any.whl")
		f.age(freshFor)
		files, _ := filepath.Glob(f.cache.Dir + "/*")
		var size int64
		for _, file := range files {
			info, _ := os.Stat(file)
			size += charge(info.Size())
		}
		if expect.Equal(t, "the size", f.cache.Size(), size); size > f.cache.MaxBytes {
			t.Fatalf("the cache holds %d bytes", size)
		}
	}
	expect.Equal(t, "the downloads of the archive in use", strings.Count(f.asked(), "/files/p0-"), 1)
	f.upstream.Close()
	expect.Equal(t, "the newest archive is kept", f.get("/files/p29-1-py3-none-any.whl") == content(29), true)
	expect.Equal(t, "an old archive", f.get("/files/p1-1-py3-none-any.whl"), "502")

	next := New(f.cache.Options)
	defer next.Close()
	expect.Equal(t, "the server of the archives after a restart", fmt.Sprint(next.Indexes()[1].Origins[1:]), "[files.test]")
}

func TestAnIndexThatWouldFailIsNotGivenToSandboxes(t *testing.T) {
	f := newFixture(t)
	f.handle("/npm/semver", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })
	f.handle("/simple/pip/", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	indexes := f.cache.Indexes()
	expect.Mentions(t, indexes[0].Unused, "401")
	expect.Mentions(t, indexes[1].Silent, "502")
	expect.Equal(t, "the servers of an index that is down", len(indexes[1].Origins), 1)

	f.put("/simple/pip/", `<a href="https://files.test/pip-1.zip#sha256=`+strings.Repeat("0", 64)+`">`)
	f.cache.reprobe.SetLimit(100)
	expect.Eventually(t, "the server of the archives is known", func() bool { return fmt.Sprint(f.cache.Indexes()[1].Origins[1:]) == "[files.test]" })

	f = newFixture(t, func(o *Options) {
		o.NPM, o.Check = "http://me:sesame@127.0.0.1:1", func(context.Context, netpolicy.Origin) error { return errors.New("refused") }
	})
	expect.Equal(t, "why", fmt.Sprint(f.cache.Indexes()[0].Unused, "; ", f.cache.Indexes()[1].Unused),
		"this machine's index must have no password and no query, because every sandbox can read the URL: set packages.npm; refused")
}

func TestAnIndexKeepsAnEscapedSlash(t *testing.T) {
	const address = "https://index.test/projects/group%2Fname/npm"
	index, err := ParseIndex(address)
	expect.NoError(t, err)
	expect.Equal(t, "the index", index.String(), address+"/")
}

func TestRoutes(t *testing.T) {
	index, _ := ParseIndex("HTTPS://Index.test:443/base//")
	for p, routes := range map[*protocol]map[string]string{
		npm: {
			"/base/left-pad": "left-pad ", "/base/@a%2Fb.js": "@a%2fb.js ", "/base/@a/b/-/b-1.0.0-rc.1.tgz": "@a%2fb b-1.0.0-rc.1.tgz",
			"/base/@a/b/-/@a/b-1.0.0.tgz": "@a%2fb b-1.0.0.tgz", "/base/-/whoami": " ", "/base/..": " ", "/base/a/latest": " ", "/a": " ", "//other.test/base/a": " ",
		},
		pypi: {
			"/base/a-b/": "a-b/ ", "/base/a": " ", "/base/../": " ", "/x/A_b.c-1%2Bcpu-py3-none-any.whl": "a-b-c/ A_b.c-1+cpu-py3-none-any.whl",
			"//files.test/a-2b-1.0.tar.gz": "a-2b/ a-2b-1.0.tar.gz", "/a-1-py3-none-any.whl.metadata": "a/ a-1-py3-none-any.whl.metadata", "/pypi/a/json": " ",
		},
	} {
		for link, want := range routes {
			u, _ := url.Parse(link)
			if u.Scheme = "https"; u.Host == "" {
				u.Host = "index.test"
			}
			project, file := p.route(index, u)
			expect.Equal(t, link, project+" "+file, want)
		}
	}
}

func TestListings(t *testing.T) {
	strong, old, sum := sha512.Sum512(nil), strings.Repeat("1", 40), strings.Repeat("2", 64)
	for _, c := range []struct {
		list             lister
		kind, body, want string
	}{
		{listNPM, "", fmt.Sprintf(`{"time": {"a": [1]}, "versions": {"1": {"dist": {"tarball": "a", "shasum": %q}}, "2": {"dist": 7},
			"3": {"dist": {"tarball": "b", "shasum": %[1]q, "integrity": "sha512-%s sha1-bad"}}}}`, old, base64.StdEncoding.EncodeToString(strong[:])),
			fmt.Sprintf("a=%s;=;b=%x;<nil>", old, strong)},
		{listNPM, "", `{"versions": null}`, "<nil>"},
		{listNPM, "", `{"readme": "` + strings.Repeat("x", 2*maxValue) + `"}`, "unexpected EOF"},
		{listPyPI, "application/vnd.pypi.simple.v1+json", `{"files": [{"url": "a", "hashes": {"sha256": "` + sum + `"}}]}`, "a=" + sum + ";<nil>"},
		{listPyPI, "application/json", `{"files": [{"url": "a"}`, "a=;EOF"},
		{listPyPI, "text/html", "<A\r\nHREF='a#sha256=" + sum + `'>a</A><a data-core-metadata="sha256=` + sum + `" href="b#md5=00">`, "a=" + sum + ";<nil>"},
	} {
		var got strings.Builder
		err := c.list(strings.NewReader(c.body), c.kind, func(link string, digest []byte) { fmt.Fprintf(&got, "%s=%x;", link, digest) })
		expect.Equal(t, "the listing", got.String()+fmt.Sprint(err), c.want)
	}
}
