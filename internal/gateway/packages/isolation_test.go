package packages

import (
	"crypto/sha1"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"langbox/internal/expect"
)

// stallOnce makes the first request for path stall for good after it has got beginning. The others get content.
// It returns once the cache has started that download. The cache gives up on a download only after stallTimeout.
func (f *fixture) stallOnce(path, beginning, content string) {
	var asked atomic.Int64
	f.handle(path, func(w http.ResponseWriter, r *http.Request) {
		if asked.Add(1) > 1 {
			fmt.Fprint(w, content)
			return
		}
		if beginning != "" {
			fmt.Fprint(w, beginning)
			_ = http.NewResponseController(w).Flush()
		}
		<-r.Context().Done()
	})
	go f.get(path)
	expect.Eventually(f, "the download has begun", func() bool { return asked.Load() == 1 })
}

func TestAStalledDownloadHoldsNoOtherRequest(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ path, beginning, want string }{
		"an archive with no answer":     {wheel, "", "the archive"},
		"an archive in its middle":      {wheel, "the arc", "the archive"},
		"a page with no answer":         {"/simple/other/", "", "the archive"},
		"a page in its middle":          {"/simple/other/", "the arc", "the archive"},
		"a beginning of another's file": {wheel, "another", "broken"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.publish("greet", "the archive")
			f.stallOnce(c.path, c.beginning, "the archive")
			expect.Equal(t, "a request that joins at once", f.get(c.path), c.want)
			expect.Equal(t, "a retry", f.get(c.path), "the archive")
			f.cache.mu.Lock()
			defer f.cache.mu.Unlock()
			expect.Equal(t, "the downloads that still stall", len(f.cache.downloads), 1)
		})
	}
}

// publishTwins lists three wheels of one name: two on the upstream, and the first path again on another server.
func (f *fixture) publishTwins() (page string) {
	for _, link := range []string{"/cpu", "/gpu", "https://other.test/cpu"} {
		page += fmt.Sprintf(`<a href="%s#sha256=%x">`+"\n", link+wheel, sha256.Sum256([]byte(link)))
		f.put(link+wheel, link)
	}
	f.put(project, page)
	return page
}

func TestArchivesOfOneNameKeepTheirOwnBytes(t *testing.T) {
	f := newFixture(t)
	f.publishTwins()
	f.put("/unlisted"+wheel, "/unlisted")
	for range 2 {
		for _, dir := range []string{"/cpu", "/gpu", "/unlisted"} {
			expect.Equal(t, "the archive in "+dir, f.get(dir+wheel), dir)
		}
	}
	expect.Equal(t, "the requests for the listed archives", strings.Count(f.asked(), "pu"+wheel), 2)
}

func TestAPageThatListsOnlyBaseNamesStillServesItsArchives(t *testing.T) {
	f := newFixture(t)
	body := f.publishTwins()
	f.get("/cpu" + wheel)
	f.get("/gpu" + wheel)
	f.age(0)
	trailer := fmt.Sprintf(`{"body":%d,"type":"text/html","etag":"\"%x\""}`, len(body), sha256.Sum256([]byte(body)))
	line := fmt.Sprintf("\"greet-1-py3-none-any.whl\" %x %s\n", sha256.Sum256([]byte("/cpu")), f.upstream.URL)
	old := binary.BigEndian.AppendUint32([]byte(body+line+trailer), uint32(len(trailer)))
	p := f.cache.upstreams[1].pages("greet/")[0]
	expect.NoError(t, os.WriteFile(f.cache.store.path(p.name()), old, 0o600))
	f.asked()
	expect.Equal(t, "the archives", f.get("/gpu"+wheel)+f.get("/cpu"+wheel)+f.asked(), "/gpu/cpu")

	f.age(freshFor)
	expect.Equal(t, "an archive after the page has aged", f.get("/gpu"+wheel), "/gpu")
	stored := f.cache.openPage(p)
	defer stored.Close()
	expect.Equal(t, "the page has been written anew", stored.Paths, true)
}

func TestAMirrorThatLinksToItsSourceIsCached(t *testing.T) {
	f := newFixture(t)
	const tarball = "/a/-/a-1.tgz"
	f.put("/npm/a", fmt.Sprintf(`{"versions": {"1": {"dist": {"tarball": "https://source.test%s", "shasum": "%x"}}}}`,
		tarball, sha1.Sum([]byte("a"))))
	f.put("/npm"+tarball, "a")
	expect.Equal(t, "the archive", f.get("/npm"+tarball)+f.get("/npm"+tarball), "aa")
	expect.Equal(t, "the requests", f.asked(), "/npm/a /npm"+tarball)
}

func TestWhichPathsMayHoldAToken(t *testing.T) {
	for path, want := range map[string]bool{
		"/": false, "/simple/": false, "/pypi/web/simple/": false, "/root/pypi/+simple/": false, "/whl/cu121/": false,
		"/repository/acme-npm-group/": false, "/artifactory/api/pypi/pypi_remote/simple/": false,
		"/api/v4/projects/12345678/packages/npm/": false, "/Acme/_packaging/Feed@Local/npm/registry/": false,

		"/aB3xK9mQ2pL7vN4w/acme/repo/python/simple/": true, "/9f86d081884c7d659a2feaa0c55ad015/simple/": true,
		"/123e4567-e89b-12d3-a456-426614174000/npm/": true, "/qzkxwvmtrplbnhgd/simple/": true, "/1234567890123/": true,
		"/t/sesame/simple/": true, "/my-secret/simple/": true, "/s3cr3t/": true, "/simple;key=a/": true,
	} {
		expect.Equal(t, path, mayHoldToken(path), want)
	}
}

func TestAnIndexThatNoInstallerCanUseIsNotGivenToSandboxes(t *testing.T) {
	answer := func(contentType, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", contentType)
			fmt.Fprint(w, body)
		}
	}
	const html, json, link = "text/html", "application/json", `<a href="pip-1.tar.gz">pip-1.tar.gz</a>`
	const versions = `{"versions": {"1": {"dist": {"tarball": "semver-1.tgz"}}}}`
	for name, c := range map[string]struct {
		npm, pypi http.HandlerFunc
		isUsable  bool
	}{
		"a web site":       {answer(html, "<p>Welcome"), answer(html, `<a href="/login">Log in</a>`), false},
		"another service":  {answer(json, "{}"), answer("text/plain", link), false},
		"no digests":       {answer(json, versions), answer(html, link), true},
		"a private mirror": {http.NotFound, http.NotFound, true},
	} {
		f := newFixture(t)
		f.handle("/npm/semver", c.npm)
		f.handle("/simple/pip/", c.pypi)
		for _, index := range f.cache.Indexes() {
			expect.Equal(t, index.Name+" is used with "+name, index.Unused == nil, c.isUsable)
		}
	}
}
