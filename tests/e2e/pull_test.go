//go:build linux

package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"langbox/internal/expect"
	"langbox/oci/containerd"
	"langbox/rpc/wire"
	. "langbox/tests/harness"
)

// A registry is Debian's docker-registry, behind a front through which a test can watch and misbehave.
type registry struct {
	*httptest.Server
	backend    string
	layerPulls atomic.Int32
	intercept  atomic.Pointer[func(w http.ResponseWriter, r *http.Request, isLayer bool) (handled bool)]
	layer      string
}

func newRegistry(t *testing.T) *registry {
	dir := Scratch(t)
	r := &registry{backend: "127.0.0.1:5000"} // the tests have a network of their own
	WriteFile(t, dir+"/config.yml", fmt.Sprintf("version: 0.1\nstorage:\n  filesystem:\n    rootdirectory: %s\nhttp:\n  addr: %s\n  relativeurls: true\n", dir, r.backend))
	server := exec.Command("docker-registry", "serve", dir+"/config.yml")
	expect.NoError(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	expect.Eventually(t, "the registry answers", func() bool { return r.send(t, http.MethodGet, "/v2/", "", nil) != nil })

	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.backend})
	r.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		isLayer := request.Method == http.MethodGet && strings.HasSuffix(request.URL.Path, r.layer)
		if isLayer {
			r.layerPulls.Add(1)
		}
		if intercept := r.intercept.Load(); intercept == nil || !(*intercept)(w, request, isLayer) {
			forward.ServeHTTP(w, request)
		}
	}))
	t.Cleanup(r.Close)
	return r
}

func (r *registry) host() string { return r.Listener.Addr().String() }

// send returns nil unless the registry accepts the request.
func (r *registry) send(t *testing.T, method, path, mediaType string, body []byte) http.Header {
	request, err := http.NewRequest(method, "http://"+r.backend+path, bytes.NewReader(body))
	expect.NoError(t, err)
	request.Header.Set("Content-Type", mediaType)
	reply, err := http.DefaultClient.Do(request)
	if err != nil || reply.Body.Close() != nil || reply.StatusCode >= 300 {
		return nil
	}
	return reply.Header
}

func (r *registry) push(t *testing.T, repository string, i Image) {
	r.layer = digest.FromBytes(i.Layer).String()
	for _, blob := range [][]byte{i.Layer, i.Config(t)} {
		upload := r.send(t, http.MethodPost, "/v2/"+repository+"/blobs/uploads/", "", nil).Get("Location")
		r.send(t, http.MethodPut, upload+"&digest="+digest.FromBytes(blob).String(), "application/octet-stream", blob)
	}
	if r.send(t, http.MethodPut, "/v2/"+repository+"/manifests/latest", ocispec.MediaTypeImageManifest, i.Manifest(t)) == nil {
		t.Fatal("the registry refused the image")
	}
}

func pullFixture(t *testing.T, repository string) (*registry, *ContainerdServer, Setting) {
	r, c := newRegistry(t), NewContainerd(t)
	t.Cleanup(c.Destroy)
	r.push(t, repository, ShellOnly(t))
	return r, c, Setting{Engine: "containerd", Socket: c.Socket}
}

func TestAPullStartsAtInitAndOutlivesItsCallers(t *testing.T) {
	r, _, s := pullFixture(t, "app")
	gate := make(chan struct{})
	r.intercept.Store(new(func(_ http.ResponseWriter, _ *http.Request, isLayer bool) bool {
		if isLayer {
			<-gate
		}
		return false
	}))
	d, image := LaunchDaemon(t, s), Fields{"image": r.host() + "/app"}
	conn := d.Connect()
	d.Must("box_init", Fields{"backend": "docker", "local": Fields{"host_root": d.Dir + "/box", "image": image["image"]}}, nil)
	expect.Eventually(t, "the pull has begun", func() bool { return r.layerPulls.Load() == 1 })

	for i := range 3 {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		err := d.Peer.Call(ctx, "box_create_session", &wire.Context{Instance: Instance, Workspace: "w", Generation: 1}, d.Spec(image, Fields{"session_id": fmt.Sprint(i)}), nil)
		cancel()
		expect.Mentions(t, err, "deadline")
	}
	expect.Eventually(t, "all three sessions are being made", func() bool {
		return strings.Contains(Shell(t, `curl -s "$1"/healthz`, d.Address), `"creating_session_tasks":3`)
	})
	expect.NoError(t, conn.CloseNow())
	d.Connect()
	d.Must("box_delete_session", Fields{"session_id": "0"}, nil)
	close(gate)
	d.Prints("echo pulled", "pulled", image, Fields{"session_id": "1"})
	expect.Equal(t, "the downloads of the layer", r.layerPulls.Load(), 1)
}

func TestAFailedPullNamesItsStepAndLeavesNothing(t *testing.T) {
	r, c, _ := pullFixture(t, "app")
	store := c.Store()
	defer store.Close()
	store.Registries.StallTimeout = time.Second
	fail := func(image string, says ...string) {
		t.Helper()
		_, err := store.Pull(t.Context(), r.host()+"/"+image, func(containerd.Progress) {})
		expect.Mentions(t, err, append(says, r.host()+"/"+image)...)
		for _, kind := range []string{"images", "snapshots", "content", "leases"} {
			expect.Equal(t, "the "+kind+" left", fmt.Sprint(c.List(t, kind)), "[]")
		}
		expect.Equal(t, "the downloads left", Shell(t, `ctr --address "$1" --namespace langbox content active | tail -n +2`, c.Socket), "")
	}
	fail("missing", ": resolve: ", "not found")

	r.intercept.Store(new(func(w http.ResponseWriter, request *http.Request, isLayer bool) bool {
		if isLayer {
			_, _ = w.Write(make([]byte, 64<<10))
			<-request.Context().Done()
		}
		return isLayer
	}))
	fail("app", ": download: ", "stalled")

	r.intercept.Store(nil)
	r.push(t, "junk", Image{Layer: bytes.Repeat([]byte("not a tar"), 200)})
	fail("junk", ": unpack: ")
}

func TestPullsFollowDockersAndContainerdsSettings(t *testing.T) {
	for name, configure := range map[string]func(*Setting, *registry){
		"daemon.json": func(s *Setting, r *registry) {
			WriteFile(t, s.Dir+"/daemon.json", "\ufeff"+`{"registry-mirrors": ["`+r.URL+`"]}`)
			s.Operator = "containerd: {docker_daemon_json: daemon.json}"
		},
		"hosts.toml": func(s *Setting, r *registry) {
			WriteFile(t, s.Dir+"/certs.d/docker.io/hosts.toml", `[host."`+r.URL+`"]`+"\ncapabilities = [\"pull\", \"resolve\"]")
			s.Operator = "containerd: {hosts_dirs: [/proc/self/cwd/certs.d]}"
		},
		"a proxy": func(s *Setting, r *registry) {
			// The front serves as a proxy too. The mirror's name resolves nowhere.
			WriteFile(t, s.Dir+"/daemon.json", `{"registry-mirrors": ["http://mirror.invalid"]}`)
			s.Operator, s.Env = "containerd: {docker_daemon_json: daemon.json}", []string{"HTTP_PROXY=" + r.URL}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, _, s := pullFixture(t, "library/short")
			s.Prepare(t)
			configure(&s, r)
			got := s.Invoke(t, "", "image", "pull", "short")
			expect.Equal(t, "the name", got.Stdout, "docker.io/library/short:latest\n")
			expect.Mentions(t, got.Stderr, "downloaded ")
		})
	}
}

func TestPullsUseDockersCredentials(t *testing.T) {
	r, _, s := pullFixture(t, "private")
	r.intercept.Store(new(func(w http.ResponseWriter, request *http.Request, _ bool) bool {
		if user, password, _ := request.BasicAuth(); user == "me" && password == "sesame" {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	}))
	expect.Mentions(t, s.Invoke(t, "", "image", "pull", r.host()+"/private").Stderr, "resolve", "credentials")
	WriteFile(t, s.Dir+"/.docker/config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.host(), base64.StdEncoding.EncodeToString([]byte("me:sesame"))))
	expect.Equal(t, "the result", s.Invoke(t, "", "run", "--image", r.host()+"/private", "sh", "-c", "echo in"), Invocation{Stdout: "in\n"})
}
