//go:build linux

package tests

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	goruntime "runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/log"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/statedir"
	"langbox/oci/containerd"
)

// A containerdServer is a containerd of the tests' own.
type containerdServer struct {
	dir     string
	socket  string
	process *exec.Cmd
}

func newContainerd(tb testing.TB) *containerdServer {
	log.L.Logger.SetOutput(io.Discard)
	dir, err := os.MkdirTemp("", "lbc")
	expect.NoError(tb, err)
	expect.NoError(tb, os.Chmod(dir, 0o755))
	c := &containerdServer{dir: dir, socket: dir + "/c.sock"}
	writeFile(tb, dir+"/config.toml", fmt.Sprintf(`version = 2
root = "%[1]s/root"
state = "%[1]s/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
[grpc]
address = "%[2]s"
`, dir, c.socket))
	c.start(tb)
	return c
}

func (c *containerdServer) start(tb testing.TB) {
	c.process = exec.Command("containerd", "--config", c.dir+"/config.toml")
	expect.NoError(tb, c.process.Start())
	expect.Eventually(tb, "containerd answers", func() bool {
		store := c.store()
		defer store.Close()
		_, err := store.List(context.Background())
		return err == nil
	})
}

func (c *containerdServer) store() *containerd.Store {
	return &containerd.Store{Address: c.socket, Snapshotter: "overlayfs"}
}

func (c *containerdServer) stop() {
	_ = c.process.Process.Signal(syscall.SIGTERM)
	_ = c.process.Wait()
}

func (c *containerdServer) destroy() {
	c.stop()
	if err := statedir.Remove(c.dir); err != nil {
		fmt.Println(err)
	}
}

func (c *containerdServer) load(tb testing.TB, archive []byte) {
	store := c.store()
	defer store.Close()
	_, err := store.Import(context.Background(), bytes.NewReader(archive), "")
	expect.NoError(tb, err)
}

// list asks containerd's own tool, for a second opinion.
func (c *containerdServer) list(tb testing.TB, kind string) []string {
	tb.Helper()
	lines := strings.Split(shell(tb, `ctr --address "$1" --namespace langbox "$2" list`, c.socket, kind), "\n")
	return lines[1:]
}

var shared *containerdServer

// sharedContainerd holds Debian under the default image's name.
func sharedContainerd(tb testing.TB) *containerdServer {
	if shared == nil {
		layer, err := os.ReadFile(kit("rootfs.tar"))
		expect.NoError(tb, err)
		shared = newContainerd(tb)
		shared.load(tb, image{layer, []string{"PATH=/opt/tool/bin:/usr/sbin:/usr/bin:/sbin:/bin", "FROM_IMAGE=yes", "GOMAXPROCS=77"}}.dockerArchive(tb, box.DefaultImage))
	}
	return shared
}

func stopSharedContainerd() {
	if shared != nil {
		shared.destroy()
	}
}

// An image has one layer.
type image struct {
	layer []byte
	env   []string
}

type tarEntry struct {
	name    string
	content []byte
}

func tarOf(tb testing.TB, entries ...tarEntry) []byte {
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, entry := range entries {
		expect.NoError(tb, archive.WriteHeader(&tar.Header{Name: entry.name, Mode: 0o755, Size: int64(len(entry.content))}))
		_, err := io.Copy(archive, bytes.NewReader(entry.content))
		expect.NoError(tb, err)
	}
	expect.NoError(tb, archive.Close())
	return buffer.Bytes()
}

// shellOnly is an image with the host's sh, its libraries, and the given entries.
func shellOnly(tb testing.TB, entries ...tarEntry) image {
	for path := range strings.FieldsSeq("/bin/sh " + shell(tb, `ldd /bin/sh | grep -o '/[^ ]*'`)) {
		content, err := os.ReadFile(path)
		expect.NoError(tb, err)
		entries = append(entries, tarEntry{path[1:], content})
	}
	return image{layer: tarOf(tb, entries...)}
}

func jsonOf(tb testing.TB, v any) []byte {
	data, err := json.Marshal(v)
	expect.NoError(tb, err)
	return data
}

func (i image) config(tb testing.TB) []byte {
	return jsonOf(tb, ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: goruntime.GOARCH},
		Config:   ocispec.ImageConfig{Env: i.env},
		RootFS:   ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(i.layer)}},
	})
}

func describe(mediaType string, content []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(content), Size: int64(len(content))}
}

func (i image) manifest(tb testing.TB) []byte {
	manifest := ocispec.Manifest{
		MediaType: ocispec.MediaTypeImageManifest,
		Config:    describe(ocispec.MediaTypeImageConfig, i.config(tb)),
		Layers:    []ocispec.Descriptor{describe(ocispec.MediaTypeImageLayer, i.layer)},
	}
	manifest.SchemaVersion = 2
	return jsonOf(tb, manifest)
}

// dockerArchive is what `docker save` writes.
func (i image) dockerArchive(tb testing.TB, name string) []byte {
	return tarOf(tb, tarEntry{"1/layer.tar", i.layer}, tarEntry{"config.json", i.config(tb)},
		tarEntry{"manifest.json", jsonOf(tb, []fields{{"Config": "config.json", "RepoTags": []string{name}, "Layers": []string{"1/layer.tar"}}})})
}

// ociArchive has a tag and no name, as most tools write it.
func (i image) ociArchive(tb testing.TB) []byte {
	manifest := describe(ocispec.MediaTypeImageManifest, i.manifest(tb))
	manifest.Annotations = map[string]string{ocispec.AnnotationRefName: "latest"}
	entries := []tarEntry{
		{"oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)},
		{"index.json", jsonOf(tb, fields{"schemaVersion": 2, "manifests": []ocispec.Descriptor{manifest}})},
	}
	for _, blob := range [][]byte{i.layer, i.config(tb), i.manifest(tb)} {
		entries = append(entries, tarEntry{"blobs/sha256/" + digest.FromBytes(blob).Encoded(), blob})
	}
	return tarOf(tb, entries...)
}
