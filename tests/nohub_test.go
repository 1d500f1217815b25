//go:build linux

package tests

// These tests are about a server that cannot reach Docker Hub. Their network has only loopback.

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	goruntime "runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/oci/containerd"
)

const fullDefaultImage = "docker.io/" + box.DefaultImage

// blockHub puts a closed port in the place of Docker Hub, and returns the directory of that setting.
func blockHub(t *testing.T, dir string) string {
	writeFile(t, dir+"/certs.d/docker.io/hosts.toml", `server = "http://127.0.0.2:1"`+"\n[host]")
	return dir + "/certs.d"
}

// withoutImage is the backend local, on a machine whose containerd has no image. Its mirror has no image either.
func withoutImage(t *testing.T) (*registry, *containerdServer, setting) {
	r, c := newRegistry(t), newContainerd(t)
	t.Cleanup(c.destroy)
	s := setting{socket: c.socket, env: []string{"LANGBOX_JAIL_ENGINE=builtin"}, operator: "containerd: {hosts_dirs: [/proc/self/cwd/certs.d], docker_daemon_json: daemon.json, docker_socket: docker.sock}"}
	s.prepare(t)
	blockHub(t, s.dir)
	writeFile(t, s.dir+"/daemon.json", fmt.Sprintf(`{"registry-mirrors": [%q]}`, r.URL))
	return r, c, s
}

func (d *daemon) awaitPassedOver(words string) {
	d.Helper()
	expect.Eventually(d, "status says "+words, func() bool { return strings.Contains(d.status().Backend.Passed, words) })
}

func TestLocalUsesTheJailUntilTheImageIsThere(t *testing.T) {
	r, c, s := withoutImage(t)
	report, findings := s.examine(t)
	expect.Equal(t, "doctor", []any{report.OK, findings["local"].Severity, findings["engine.containerd"].Severity}, []any{true, "warning", "warning"})
	expect.Mentions(t, findings["local"].Text, "uses builtin", fullDefaultImage, "not downloaded")
	expect.Mentions(t, findings["engine.containerd"].Text, "langbox image pull")
	expect.Equal(t, "`langbox run`", s.invoke(t, "", "run", "echo", "in").stdout, "in\n")

	d := startDaemon(t, s)
	expect.Equal(t, "the engine without an image", d.exec("true").Engine, "builtin")
	d.awaitPassedOver(r.host() + ": resolve: ")
	expect.Mentions(t, d.log(), "uses another engine for now", fullDefaultImage, "not found")

	// The daemon tries again by itself. The running session keeps the choice where it is, even across a restart.
	r.push(t, "rockchin/langbot-sandbox", shellOnly(t))
	d.awaitPassedOver("once no session is left on builtin")
	sandbox := d.create()
	d.kill()
	d = startDaemon(t, d.setting)
	expect.Equal(t, "the sandbox after a restart", d.create(), sandbox)
	expect.Equal(t, "the engine of a second session", d.exec("true", fields{"session_id": "2"}).Engine, "builtin")
	for _, id := range []string{"s", "2"} {
		expect.Equal(t, "the engine while a session is left", d.status().Backend.Engine, "builtin")
		d.must("box_delete_session", fields{"session_id": id}, nil)
	}
	expect.Equal(t, "the engine afterwards", d.exec("true").Engine, "containerd")
	expect.Equal(t, "what is passed over", d.status().Backend.Passed, "")
	_, findings = s.examine(t)
	expect.Equal(t, "doctor afterwards", findings["local"], finding{"local", "ok", "backend local uses containerd"})

	// From now on a missing image is an error, and no reason to use the jail.
	d.must("box_delete_session", fields{"session_id": "s"}, nil)
	r.Close()
	shell(t, `ctr --address "$1" --namespace langbox images remove --sync "$2"`, c.socket, fullDefaultImage)
	_, err := d.try("true")
	expect.Mentions(t, err, "BoxBackendUnavailableError:", fullDefaultImage)
	expect.Equal(t, "the engine in the end", d.status().Backend.Engine, "containerd")
}

func TestAnImportEndsTheWaitForASlowPull(t *testing.T) {
	r, c, s := withoutImage(t)
	r.push(t, "rockchin/langbot-sandbox", shellOnly(t))
	r.intercept.Store(new(func(w http.ResponseWriter, request *http.Request, isLayer bool) bool {
		for isLayer && request.Context().Err() == nil {
			_, _ = w.Write([]byte{0})
			_ = http.NewResponseController(w).Flush()
			time.Sleep(100 * time.Millisecond)
		}
		return isLayer
	}))
	d := startDaemon(t, s)
	expect.Eventually(t, "the pull has begun", func() bool { return r.layerPulls.Load() == 1 })
	d.awaitPassedOver("not downloaded yet")
	c.load(t, shellOnly(t, tarEntry{"imported", nil}).dockerArchive(t, box.DefaultImage))
	d.prints("test -e /imported && echo yes", "yes")
}

func TestAnImageInDockersNamespaceNeedsNoPull(t *testing.T) {
	r, c, s := withoutImage(t)
	r.Close()
	expect.NoError(t, os.WriteFile(s.dir+"/image.tar", shellOnly(t, tarEntry{"dockers", nil}).dockerArchive(t, box.DefaultImage), 0o644))
	shell(t, `ctr --address "$1" --namespace moby images import "$2"`, c.socket, s.dir+"/image.tar")

	off := setting{socket: c.socket, operator: "containerd: {docker_socket: ''}"}
	_, findings := off.examine(t)
	expect.Mentions(t, findings["local"].Text, "not downloaded")

	d := startDaemon(t, s)
	d.prints("test -e /dockers && echo yes", "yes")
	shell(t, `ctr --address "$1" --namespace moby images remove --sync "$2"`, c.socket, fullDefaultImage)
	d.prints("test -e /dockers && echo yes", "yes", fields{"session_id": "after docker rmi"})
	expect.Equal(t, "a pull was tried", strings.Contains(d.log(), "pulling"), false)
}

// serveDocker answers the two requests of Docker's Engine API that langbox sends. TestRealDocker asks a real dockerd.
func serveDocker(t *testing.T, socket, architecture string, archive []byte) {
	listener, err := net.Listen("unix", socket)
	expect.NoError(t, err)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /images/"+fullDefaultImage+"/json", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"Id": "sha256:1", "Architecture": %q}`, architecture)
	})
	mux.HandleFunc("GET /images/"+fullDefaultImage+"/get", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive) })
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: mux}}
	server.Start()
	t.Cleanup(server.Close)
}

func TestAnImageInDockersClassicStoreNeedsNoPull(t *testing.T) {
	archive := shellOnly(t, tarEntry{"dockers", nil}).dockerArchive(t, box.DefaultImage)
	for name, test := range map[string]struct {
		architecture string
		archive      []byte
		passedOver   string
	}{
		"whole":            {goruntime.GOARCH, archive, ""},
		"cut short":        {goruntime.GOARCH, archive[:len(archive)/2], "copy from Docker: read the archive"},
		"another platform": {"s390x", archive, "not found"},
	} {
		t.Run(name, func(t *testing.T) {
			_, _, s := withoutImage(t)
			serveDocker(t, s.dir+"/docker.sock", test.architecture, test.archive)
			d := startDaemon(t, s)
			if test.passedOver != "" {
				d.awaitPassedOver(test.passedOver)
				expect.Equal(t, "the engine", d.exec("true").Engine, "builtin")
				return
			}
			d.prints("test -e /dockers && echo yes", "yes")
			expect.Equal(t, "a pull was tried", strings.Contains(d.log(), "pulling"), false)
		})
	}
}

func TestBrokenMirrorsAreLeftAndRemembered(t *testing.T) {
	r, c, s := pullFixture(t, "library/first")
	r.push(t, "library/second", shellOnly(t, tarEntry{"second", nil}))
	answer := func(mediaType, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", mediaType)
			_, _ = io.WriteString(w, body)
		}
	}
	layers := func(serve http.HandlerFunc) http.HandlerFunc {
		return func(w http.ResponseWriter, request *http.Request) {
			if strings.Contains(request.URL.Path, "/blobs/") {
				serve(w, request)
			} else {
				r.Config.Handler.ServeHTTP(w, request)
			}
		}
	}
	silent := func(_ http.ResponseWriter, request *http.Request) { <-request.Context().Done() }
	broken := []struct {
		serve http.HandlerFunc
		says  string
	}{
		{silent, "connect: no answer within"},
		{answer("text/html; charset=utf-8", "<html>This service has closed.</html>"), "answered with a web page"},
		{answer("application/json", `{"error": "closed"}`), "not an image"},
		{func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }, "403 Forbidden"},
		{layers(silent), "download: stalled"},
		{layers(answer("text/html", strings.Repeat("<p>", 1000))), "download: "},
	}
	var requests atomic.Int32
	var mirrors []string
	for _, mirror := range broken {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			requests.Add(1)
			mirror.serve(w, request)
		}))
		t.Cleanup(server.Close)
		mirrors = append(mirrors, server.URL)
	}
	s.prepare(t)
	pull := func(store *containerd.Store, image string, mirrors ...string) error {
		writeFile(t, s.dir+"/daemon.json", string(jsonOf(t, fields{"registry-mirrors": mirrors})))
		store.Registries = containerd.Registries{HostsDirs: []string{blockHub(t, s.dir)}, DaemonJSON: s.dir + "/daemon.json", StallTimeout: 2 * time.Second}
		_, err := store.Pull(t.Context(), image, func(containerd.Progress) {})
		return err
	}

	alone, store := c.store(), c.store()
	defer alone.Close()
	defer store.Close()
	reasons := strings.Split(fmt.Sprint(pull(alone, "first", mirrors...)), "; 127.0.0.1:")
	expect.Equal(t, "the number of reasons", len(reasons), len(broken))
	for i, mirror := range broken {
		expect.Mentions(t, reasons[i], mirror.says)
	}
	expect.Mentions(t, reasons[len(broken)-1], "; 127.0.0.2:1: connect: ")
	expect.Equal(t, "the images left", fmt.Sprint(c.list(t, "images")), "[]")

	expect.NoError(t, pull(store, "first", append(mirrors, r.URL)...))
	requests.Store(0)
	expect.NoError(t, pull(store, "second", append(mirrors, r.URL)...))
	expect.Equal(t, "the requests to broken mirrors in the second pull", requests.Load(), 0)

	// A mirror that has failed is tried last, and so can recover.
	r.intercept.Store(new(func(w http.ResponseWriter, _ *http.Request, _ bool) bool {
		w.WriteHeader(http.StatusForbidden)
		return true
	}))
	expect.Mentions(t, pull(store, "first", r.URL), "403")
	r.intercept.Store(nil)
	expect.NoError(t, pull(store, "first", r.URL))
}

func TestProxiesAndInsecureRegistriesOfDaemonJSON(t *testing.T) {
	r, _, s := pullFixture(t, "app")
	s.operator, s.env = "containerd: {hosts_dirs: [/proc/self/cwd/certs.d], docker_daemon_json: daemon.json}", []string{"HTTP_PROXY=http://127.0.0.1:1"}
	s.prepare(t)
	blockHub(t, s.dir)
	pull := func(image string, daemon fields) invocation {
		writeFile(t, s.dir+"/daemon.json", string(jsonOf(t, daemon)))
		return s.invoke(t, "", "image", "pull", image)
	}

	// The front serves as a proxy too. Go uses no proxy for loopback, so the registry is a closed port at this machine's other address.
	const image = "0.0.0.0:80/app"
	insecure := []string{"http://0.0.0.0:80"}
	expect.Mentions(t, pull(image, fields{"insecure-registries": insecure}).stderr, "proxyconnect")
	for _, proxy := range []string{r.URL, r.host(), "http://me:sesame@" + r.host()} {
		expect.Equal(t, "the pull through "+proxy, pull(image, fields{"insecure-registries": insecure, "proxies": fields{"http-proxy": proxy}}).stdout, image+":latest\n")
	}
	expect.Mentions(t, pull(image, fields{"insecure-registries": insecure, "proxies": fields{"http-proxy": r.URL, "no-proxy": "0.0.0.0"}}).stderr, "dial tcp 0.0.0.0:80")
	failed := pull(image, fields{"proxies": fields{"https-proxy": "http://me:sesame@127.0.0.1:2"}}).stderr
	expect.Mentions(t, failed, "proxyconnect", "127.0.0.1:2")
	expect.Equal(t, "the password is shown", strings.Contains(failed, "sesame"), false)

	// This mirror's certificate is signed by nobody.
	mirror := httptest.NewTLSServer(r.Config.Handler)
	defer mirror.Close()
	r.push(t, "library/short", shellOnly(t))
	host := mirror.Listener.Addr().String()
	for entry, works := range map[string]bool{host: true, "https://" + host: true, "HTTP://" + host + "/": true, "127.0.0.0/8": true, "https://127.0.0.1:1": false} {
		got := pull("short", fields{"registry-mirrors": []string{mirror.URL}, "insecure-registries": []string{entry}})
		expect.Equal(t, "with "+entry+", success and a bad certificate", []bool{got.code == 0, strings.Contains(got.stderr, "certificate")}, []bool{works, !works})
	}
}

func TestDoctorAsksTheServiceAboutLangBotsImage(t *testing.T) {
	r, c, s := withoutImage(t)
	c.load(t, shellOnly(t).dockerArchive(t, box.DefaultImage))
	d, site := startService(t, s)
	doctor := func(args ...string) string {
		return site.says(superuser, append([]string{"--state-dir", d.dir + "/state", "doctor"}, args...)...)
	}
	expect.Mentions(t, doctor(), "with containerd and every limit")
	b := site.startBot(t, alice, "nsjail")
	b.must("box_init", fields{"backend": "local", "local": fields{"host_root": b.dir + "/box", "image": r.host() + "/missing"}}, nil)
	expect.Mentions(t, doctor(), "uses builtin for now", r.host()+"/missing")

	s.dir = ""
	expect.Mentions(t, s.invoke(t, "", "doctor", "--image", "mine").stdout, "docker.io/library/mine:latest is not downloaded")
}
