//go:build linux

package e2e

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
	. "langbox/tests/harness"
)

const fullDefaultImage = "docker.io/" + box.DefaultImage

// withoutImage is the backend local, on a machine whose containerd has no image. Its mirror has no image either.
func withoutImage(t *testing.T) (*registry, *ContainerdServer, Setting) {
	r, c := newRegistry(t), NewContainerd(t)
	t.Cleanup(c.Destroy)
	s := Setting{Socket: c.Socket, Env: []string{"LANGBOX_JAIL_ENGINE=builtin"}, Operator: "containerd: {hosts_dirs: [/proc/self/cwd/certs.d], docker_daemon_json: daemon.json, docker_socket: docker.sock}"}
	s.Prepare(t)
	BlockHub(t, s.Dir)
	WriteFile(t, s.Dir+"/daemon.json", fmt.Sprintf(`{"registry-mirrors": [%q]}`, r.URL))
	return r, c, s
}

func TestLocalUsesTheJailUntilTheImageIsThere(t *testing.T) {
	r, c, s := withoutImage(t)
	report, findings := s.Examine(t)
	expect.Equal(t, "doctor", []any{report.OK, findings["local"].Severity, findings["engine.containerd"].Severity}, []any{true, "warning", "warning"})
	expect.Mentions(t, findings["local"].Text, "uses builtin", fullDefaultImage, "not downloaded")
	expect.Mentions(t, findings["engine.containerd"].Text, "langbox image pull")
	expect.Equal(t, "`langbox run`", s.Invoke(t, "", "run", "echo", "in").Stdout, "in\n")

	d := StartDaemon(t, s)
	expect.Equal(t, "the engine without an image", d.Exec("true").Engine, "builtin")
	d.AwaitPassedOver(r.host() + ": resolve: ")
	expect.Mentions(t, d.Logged(), "uses another engine for now", fullDefaultImage, "not found")

	// The daemon tries again by itself. The running session keeps the choice where it is, even across a restart.
	r.push(t, "rockchin/langbot-sandbox", ShellOnly(t))
	d.AwaitPassedOver("once no session is left on builtin")
	sandbox := d.Create()
	d.Kill()
	d = StartDaemon(t, d.Setting)
	expect.Equal(t, "the sandbox after a restart", d.Create(), sandbox)
	expect.Equal(t, "the engine of a second session", d.Exec("true", Fields{"session_id": "2"}).Engine, "builtin")
	for _, id := range []string{"s", "2"} {
		expect.Equal(t, "the engine while a session is left", d.Status().Backend.Engine, "builtin")
		d.Must("box_delete_session", Fields{"session_id": id}, nil)
	}
	expect.Equal(t, "the engine afterwards", d.Exec("true").Engine, "containerd")
	expect.Equal(t, "what is passed over", d.Status().Backend.Passed, "")
	_, findings = s.Examine(t)
	expect.Equal(t, "doctor afterwards", findings["local"], Finding{Code: "local", Severity: "ok", Text: "backend local uses containerd"})

	// From now on a missing image is an error, and no reason to use the jail.
	d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	r.Close()
	Shell(t, `ctr --address "$1" --namespace langbox images remove --sync "$2"`, c.Socket, fullDefaultImage)
	_, err := d.Try("true")
	expect.Mentions(t, err, "BoxBackendUnavailableError:", fullDefaultImage)
	expect.Equal(t, "the engine in the end", d.Status().Backend.Engine, "containerd")
}

func TestAnImportEndsTheWaitForASlowPull(t *testing.T) {
	r, c, s := withoutImage(t)
	r.push(t, "rockchin/langbot-sandbox", ShellOnly(t))
	r.intercept.Store(new(func(w http.ResponseWriter, request *http.Request, isLayer bool) bool {
		for isLayer && request.Context().Err() == nil {
			_, _ = w.Write([]byte{0})
			_ = http.NewResponseController(w).Flush()
			time.Sleep(100 * time.Millisecond)
		}
		return isLayer
	}))
	d := StartDaemon(t, s)
	expect.Eventually(t, "the pull has begun", func() bool { return r.layerPulls.Load() == 1 })
	d.AwaitPassedOver("not downloaded yet")
	c.Load(t, ShellOnly(t, TarEntry{Name: "imported", Content: nil}).DockerArchive(t, box.DefaultImage))
	d.Prints("test -e /imported && echo yes", "yes")
}

func TestAnImageInDockersNamespaceNeedsNoPull(t *testing.T) {
	r, c, s := withoutImage(t)
	r.Close()
	expect.NoError(t, os.WriteFile(s.Dir+"/image.tar", ShellOnly(t, TarEntry{Name: "dockers", Content: nil}).DockerArchive(t, box.DefaultImage), 0o644))
	Shell(t, `ctr --address "$1" --namespace moby images import "$2"`, c.Socket, s.Dir+"/image.tar")

	off := Setting{Socket: c.Socket, Operator: "containerd: {docker_socket: ''}"}
	_, findings := off.Examine(t)
	expect.Mentions(t, findings["local"].Text, "not downloaded")

	d := StartDaemon(t, s)
	d.Prints("test -e /dockers && echo yes", "yes")
	Shell(t, `ctr --address "$1" --namespace moby images remove --sync "$2"`, c.Socket, fullDefaultImage)
	d.Prints("test -e /dockers && echo yes", "yes", Fields{"session_id": "after docker rmi"})
	expect.Equal(t, "a pull was tried", strings.Contains(d.Logged(), "pulling"), false)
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
	archive := ShellOnly(t, TarEntry{Name: "dockers", Content: nil}).DockerArchive(t, box.DefaultImage)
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
			serveDocker(t, s.Dir+"/docker.sock", test.architecture, test.archive)
			d := StartDaemon(t, s)
			if test.passedOver != "" {
				d.AwaitPassedOver(test.passedOver)
				expect.Equal(t, "the engine", d.Exec("true").Engine, "builtin")
				return
			}
			d.Prints("test -e /dockers && echo yes", "yes")
			expect.Equal(t, "a pull was tried", strings.Contains(d.Logged(), "pulling"), false)
		})
	}
}

func TestBrokenMirrorsAreLeftAndRemembered(t *testing.T) {
	r, c, s := pullFixture(t, "library/first")
	r.push(t, "library/second", ShellOnly(t, TarEntry{Name: "second", Content: nil}))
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
	s.Prepare(t)
	pull := func(store *containerd.Store, image string, mirrors ...string) error {
		WriteFile(t, s.Dir+"/daemon.json", string(JSONOf(t, Fields{"registry-mirrors": mirrors})))
		store.Registries = containerd.Registries{HostsDirs: []string{BlockHub(t, s.Dir)}, DaemonJSON: s.Dir + "/daemon.json", StallTimeout: 2 * time.Second}
		_, err := store.Pull(t.Context(), image, func(containerd.Progress) {})
		return err
	}

	alone, store := c.Store(), c.Store()
	defer alone.Close()
	defer store.Close()
	reasons := strings.Split(fmt.Sprint(pull(alone, "first", mirrors...)), "; 127.0.0.1:")
	expect.Equal(t, "the number of reasons", len(reasons), len(broken))
	for i, mirror := range broken {
		expect.Mentions(t, reasons[i], mirror.says)
	}
	expect.Mentions(t, reasons[len(broken)-1], "; 127.0.0.2:1: connect: ")
	expect.Equal(t, "the images left", fmt.Sprint(c.List(t, "images")), "[]")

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
	s.Operator, s.Env = "containerd: {hosts_dirs: [/proc/self/cwd/certs.d], docker_daemon_json: daemon.json}", []string{"HTTP_PROXY=http://127.0.0.1:1"}
	s.Prepare(t)
	BlockHub(t, s.Dir)
	pull := func(image string, daemon Fields) Invocation {
		WriteFile(t, s.Dir+"/daemon.json", string(JSONOf(t, daemon)))
		return s.Invoke(t, "", "image", "pull", image)
	}

	// The front serves as a proxy too. Go uses no proxy for loopback, so the registry is a closed port at this machine's other address.
	const image = "0.0.0.0:80/app"
	insecure := []string{"http://0.0.0.0:80"}
	expect.Mentions(t, pull(image, Fields{"insecure-registries": insecure}).Stderr, "proxyconnect")
	for _, proxy := range []string{r.URL, r.host(), "http://me:sesame@" + r.host()} {
		expect.Equal(t, "the pull through "+proxy, pull(image, Fields{"insecure-registries": insecure, "proxies": Fields{"http-proxy": proxy}}).Stdout, image+":latest\n")
	}
	expect.Mentions(t, pull(image, Fields{"insecure-registries": insecure, "proxies": Fields{"http-proxy": r.URL, "no-proxy": "0.0.0.0"}}).Stderr, "dial tcp 0.0.0.0:80")
	failed := pull(image, Fields{"proxies": Fields{"https-proxy": "http://me:sesame@127.0.0.1:2"}}).Stderr
	expect.Mentions(t, failed, "proxyconnect", "127.0.0.1:2")
	expect.Equal(t, "the password is shown", strings.Contains(failed, "sesame"), false)

	// This mirror's certificate is signed by nobody.
	mirror := httptest.NewTLSServer(r.Config.Handler)
	defer mirror.Close()
	r.push(t, "library/short", ShellOnly(t))
	host := mirror.Listener.Addr().String()
	for entry, works := range map[string]bool{host: true, "https://" + host: true, "HTTP://" + host + "/": true, "127.0.0.0/8": true, "https://127.0.0.1:1": false} {
		got := pull("short", Fields{"registry-mirrors": []string{mirror.URL}, "insecure-registries": []string{entry}})
		expect.Equal(t, "with "+entry+", success and a bad certificate", []bool{got.Code == 0, strings.Contains(got.Stderr, "certificate")}, []bool{works, !works})
	}
}

func TestDoctorAsksTheServiceAboutLangBotsImage(t *testing.T) {
	r, c, s := withoutImage(t)
	c.Load(t, ShellOnly(t).DockerArchive(t, box.DefaultImage))
	d, site := startService(t, s)
	doctor := func(args ...string) string {
		return site.Says(Superuser, append([]string{"--state-dir", d.Dir + "/state", "doctor"}, args...)...)
	}
	expect.Mentions(t, doctor(), "with containerd and every limit")
	b := site.StartBot(t, Alice, "nsjail")
	b.Must("box_init", Fields{"backend": "local", "local": Fields{"host_root": b.Dir + "/box", "image": r.host() + "/missing"}}, nil)
	expect.Mentions(t, doctor(), "uses builtin for now", r.host()+"/missing")

	s.Dir = ""
	expect.Mentions(t, s.Invoke(t, "", "doctor", "--image", "mine").Stdout, "docker.io/library/mine:latest is not downloaded")
}
