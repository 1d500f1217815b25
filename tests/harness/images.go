//go:build linux

package harness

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

// A ContainerdServer is a containerd of the tests' own.
type ContainerdServer struct {
	Dir     string
	Socket  string
	Process *exec.Cmd
}

func NewContainerd(tb testing.TB) *ContainerdServer {
	log.L.Logger.SetOutput(io.Discard)
	dir, err := os.MkdirTemp("", "lbc")
	expect.NoError(tb, err)
	expect.NoError(tb, os.Chmod(dir, 0o755))
	c := &ContainerdServer{Dir: dir, Socket: dir + "/c.sock"}
	WriteFile(tb, dir+"/config.toml", fmt.Sprintf(`version = 2
root = "%[1]s/root"
state = "%[1]s/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
[grpc]
address = "%[2]s"
`, dir, c.Socket))
	c.Start(tb)
	return c
}

func (c *ContainerdServer) Start(tb testing.TB) {
	c.Process = exec.Command("containerd", "--config", c.Dir+"/config.toml")
	expect.NoError(tb, c.Process.Start())
	expect.Eventually(tb, "containerd answers", func() bool {
		store := c.Store()
		defer store.Close()
		_, err := store.List(context.Background())
		return err == nil
	})
}

func (c *ContainerdServer) Store() *containerd.Store {
	return &containerd.Store{Address: c.Socket, Snapshotter: "overlayfs"}
}

func (c *ContainerdServer) Stop() {
	_ = c.Process.Process.Signal(syscall.SIGTERM)
	_ = c.Process.Wait()
}

func (c *ContainerdServer) Destroy() {
	c.Stop()
	if err := statedir.Remove(c.Dir); err != nil {
		fmt.Println(err)
	}
}

func (c *ContainerdServer) Load(tb testing.TB, archive []byte) {
	store := c.Store()
	defer store.Close()
	_, err := store.Import(context.Background(), bytes.NewReader(archive), "")
	expect.NoError(tb, err)
}

// List asks containerd's own tool, for a second opinion.
func (c *ContainerdServer) List(tb testing.TB, kind string) []string {
	tb.Helper()
	lines := strings.Split(Shell(tb, `ctr --address "$1" --namespace langbox "$2" list`, c.Socket, kind), "\n")
	return lines[1:]
}

var Shared *ContainerdServer

// SharedContainerd holds Debian under the default image's name.
func SharedContainerd(tb testing.TB) *ContainerdServer {
	if Shared == nil {
		layer, err := os.ReadFile(Kit("rootfs.tar"))
		expect.NoError(tb, err)
		Shared = NewContainerd(tb)
		Shared.Load(tb, Image{layer, []string{"PATH=/opt/tool/bin:/usr/sbin:/usr/bin:/sbin:/bin", "FROM_IMAGE=yes", "GOMAXPROCS=77"}}.DockerArchive(tb, box.DefaultImage))
	}
	return Shared
}

func stopSharedContainerd() {
	if Shared != nil {
		Shared.Destroy()
	}
}

// An Image has one layer.
type Image struct {
	Layer []byte
	Env   []string
}

type TarEntry struct {
	Name    string
	Content []byte
}

func TarOf(tb testing.TB, entries ...TarEntry) []byte {
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, entry := range entries {
		expect.NoError(tb, archive.WriteHeader(&tar.Header{Name: entry.Name, Mode: 0o755, Size: int64(len(entry.Content))}))
		_, err := io.Copy(archive, bytes.NewReader(entry.Content))
		expect.NoError(tb, err)
	}
	expect.NoError(tb, archive.Close())
	return buffer.Bytes()
}

// ShellOnly is an image with the host's sh, its libraries, and the given entries.
func ShellOnly(tb testing.TB, entries ...TarEntry) Image {
	for path := range strings.FieldsSeq("/bin/sh " + Shell(tb, `ldd /bin/sh | grep -o '/[^ ]*'`)) {
		content, err := os.ReadFile(path)
		expect.NoError(tb, err)
		entries = append(entries, TarEntry{path[1:], content})
	}
	return Image{Layer: TarOf(tb, entries...)}
}

func JSONOf(tb testing.TB, v any) []byte {
	data, err := json.Marshal(v)
	expect.NoError(tb, err)
	return data
}

func (i Image) Config(tb testing.TB) []byte {
	return JSONOf(tb, ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: goruntime.GOARCH},
		Config:   ocispec.ImageConfig{Env: i.Env},
		RootFS:   ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(i.Layer)}},
	})
}

func describe(mediaType string, content []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(content), Size: int64(len(content))}
}

func (i Image) Manifest(tb testing.TB) []byte {
	manifest := ocispec.Manifest{
		MediaType: ocispec.MediaTypeImageManifest,
		Config:    describe(ocispec.MediaTypeImageConfig, i.Config(tb)),
		Layers:    []ocispec.Descriptor{describe(ocispec.MediaTypeImageLayer, i.Layer)},
	}
	manifest.SchemaVersion = 2
	return JSONOf(tb, manifest)
}

// DockerArchive is what `docker save` writes.
func (i Image) DockerArchive(tb testing.TB, name string) []byte {
	return TarOf(tb, TarEntry{"1/layer.tar", i.Layer}, TarEntry{"config.json", i.Config(tb)},
		TarEntry{"manifest.json", JSONOf(tb, []Fields{{"Config": "config.json", "RepoTags": []string{name}, "Layers": []string{"1/layer.tar"}}})})
}

// OCIArchive has a tag and no name, as most tools write it.
func (i Image) OCIArchive(tb testing.TB) []byte {
	manifest := describe(ocispec.MediaTypeImageManifest, i.Manifest(tb))
	manifest.Annotations = map[string]string{ocispec.AnnotationRefName: "latest"}
	entries := []TarEntry{
		{"oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)},
		{"index.json", JSONOf(tb, Fields{"schemaVersion": 2, "manifests": []ocispec.Descriptor{manifest}})},
	}
	for _, blob := range [][]byte{i.Layer, i.Config(tb), i.Manifest(tb)} {
		entries = append(entries, TarEntry{"blobs/sha256/" + digest.FromBytes(blob).Encoded(), blob})
	}
	return TarOf(tb, entries...)
}
