//go:build linux

package harness

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"cmp"
	"compress/gzip"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"langbox/internal/expect"
)

const (
	NpmHost, IndexHost, FilesHost = "npm.example.test", "index.example.test", "files.example.test"

	HelloArchive = "https://" + NpmHost + "/@test/hello/-/hello-1.0.0.tgz"
	GreetArchive = "https://" + FilesHost + "/a1/greet-1-py3-none-any.whl"

	Npx = "npx -y @test/hello"
	Uvx = "uvx -q greet"

	// CachedCurl is a curl that the gateway takes for an installer, and so serves from the cache.
	CachedCurl = "curl -A pip "
)

// A PackageServer is an npm registry, and a Python index that keeps its archives on a second host.
type PackageServer struct {
	*Internet
	Files    sync.Map // of string, by URL; a URL that ends in #json is the JSON form of a page
	requests []string // guarded by mu; each URL that was asked for, with a * if the cache did not ask
}

// NewPackageServer has a program for npx and one for uvx. Each has that many libraries, with size random bytes in each.
func NewPackageServer(tb testing.TB, libraries, size int) *PackageServer {
	s := &PackageServer{Internet: NewInternet(tb)}
	for _, host := range []string{NpmHost, IndexHost, FilesHost} {
		s.Hosts.Store(host, http.HandlerFunc(s.ServeFile))
	}
	random := rand.NewChaCha8([32]byte{})
	dependencies, requires := Fields{}, ""
	for i := range libraries {
		name, files := fmt.Sprint("lib", i), map[string]string{}
		for j := range 20 {
			data := make([]byte, size/20)
			_, _ = random.Read(data)
			files[fmt.Sprintf("%s/%d.dat", name, j)] = string(data)
		}
		s.publishNPM(Fields{"name": name}, maps.Clone(files))
		s.publishWheel(name, "", files)
		dependencies[name], requires = "^1", requires+"Requires-Dist: "+name+"\n"
	}
	s.publishNPM(Fields{"name": "@test/hello", "bin": Fields{"hello": "hello.js"}, "dependencies": dependencies},
		map[string]string{"hello.js": "#!/usr/bin/env node\nconsole.log('hello from npm')"})
	s.publishNPM(Fields{"name": "semver"}, map[string]string{})
	s.publishWheel("greet", requires, map[string]string{
		"greet.py": "def main(): print('hello from pip')", "greet-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
	})
	for _, name := range []string{"pip", "setuptools", "wheel"} { // LangBot's Python bootstrap asks for these.
		s.publishWheel(name, "", map[string]string{})
	}
	return s
}

func AsJSON(value any) string {
	encoded, _ := json.Marshal(value)
	return string(encoded)
}

func (s *PackageServer) publishNPM(manifest Fields, files map[string]string) {
	version, given := manifest["version"].(string)
	if !given {
		version, manifest["version"] = "1.0.0", "1.0.0"
	}
	files["package.json"] = AsJSON(manifest)
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	archive := tar.NewWriter(compressor)
	for name, content := range files {
		expect.NoError(s, archive.WriteHeader(&tar.Header{Name: "package/" + name, Mode: 0o755, Size: int64(len(content))}))
		_, _ = io.WriteString(archive, content)
	}
	expect.NoError(s, cmp.Or(archive.Close(), compressor.Close()))
	page, digest := fmt.Sprintf("https://%s/%s", NpmHost, manifest["name"]), sha512.Sum512(packed.Bytes())
	link := page + "/-/" + path.Base(page) + "-" + version + ".tgz"
	manifest["dist"] = Fields{"tarball": link, "integrity": "sha512-" + base64.StdEncoding.EncodeToString(digest[:])}
	s.Files.Store(link, packed.String())
	s.Files.Store(page, AsJSON(Fields{
		"name": manifest["name"], "dist-tags": Fields{"latest": version}, "versions": Fields{version: manifest},
		"time": Fields{version: "2020-01-01T00:00:00.000Z"}, // yarn refuses a version that may be new
	}))
}

// PublishInstalled publishes a package that npm has installed in dir, as one archive with all that it needs.
func (s *PackageServer) PublishInstalled(dir, name string) {
	files := map[string]string{}
	expect.NoError(s, fs.WalkDir(os.DirFS(dir), "node_modules", func(file string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		content, err := os.ReadFile(path.Join(dir, file))
		files[strings.TrimPrefix(file, "node_modules/"+name+"/")] = string(content)
		return err
	}))
	var manifest Fields
	expect.NoError(s, json.Unmarshal([]byte(files["package.json"]), &manifest))
	dependencies, _ := manifest["dependencies"].(Fields)
	manifest["bundleDependencies"] = slices.Sorted(maps.Keys(dependencies))
	s.publishNPM(manifest, files)
}

// publishWheel gives only greet a page in JSON and a file of metadata, as many mirrors have neither.
func (s *PackageServer) publishWheel(name, requires string, files map[string]string) {
	info := name + "-1.dist-info/"
	files[info+"METADATA"] = "Metadata-Version: 2.1\nName: " + name + "\nVersion: 1\n" + requires
	files[info+"WHEEL"], files[info+"RECORD"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n", ""
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	for name, content := range files {
		file, _ := archive.Create(name)
		_, _ = io.WriteString(file, content)
	}
	expect.NoError(s, archive.Close())
	page, link := "https://"+IndexHost+"/simple/"+name+"/", strings.Replace(GreetArchive, "greet", name, 1)
	digest := fmt.Sprintf("%x", sha256.Sum256(packed.Bytes()))
	s.Files.Store(link, packed.String())
	s.Files.Store(page, fmt.Sprintf(`<!DOCTYPE html><a href="%s#sha256=%s">%s</a>`, link, digest, path.Base(link)))
	if name == "greet" {
		s.Files.Store(link+".metadata", files[info+"METADATA"])
		s.Files.Store(page+"#json", AsJSON(Fields{"meta": Fields{"api-version": "1.0"}, "name": name, "files": []Fields{
			{"filename": path.Base(link), "url": link, "hashes": Fields{"sha256": digest}, "core-metadata": true},
		}}))
	}
}

func (s *PackageServer) ServeFile(w http.ResponseWriter, r *http.Request) {
	const pypiJSON = "application/vnd.pypi.simple.v1+json"
	link := "https://" + r.Host + r.URL.Path
	s.Record(&s.requests, link+map[bool]string{false: "*"}[r.UserAgent() == "langbox"])
	if r.UserAgent() == "langbox" && r.ProtoMajor != 1 {
		s.Errorf("the cache asks for %s with HTTP/2, whose one connection limits all downloads", link)
	}
	content, found := s.Files.Load(link)
	if page, ok := s.Files.Load(link + "#json"); ok && strings.Contains(r.Header.Get("Accept"), pypiJSON) {
		w.Header().Set("Content-Type", pypiJSON)
		content = page
	}
	if !found {
		http.NotFound(w, r)
		return
	}
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content.(string)))
}

// Asked returns the requests since the last call.
func (s *PackageServer) Asked() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() { s.requests = nil }()
	return strings.Join(s.requests, " ") + " "
}

// Setting turns the cache on, and names both upstreams.
func (s *PackageServer) Setting(base Setting) Setting {
	base.Operator += "\npackages: {npm: 'https://" + NpmHost + "', pypi: 'https://" + IndexHost + "/simple'}"
	base.Env = append(base.Env, "LANGBOX_PACKAGE_CACHE_MB=")
	return s.Trusted(base)
}

// CopyInstallers puts npm and uv into the workspace, because the test image has neither. It returns a script that finds them.
func (d *Daemon) CopyInstallers() string {
	Shell(d, `cd "$1"; mkdir -p bin; cp "$2/uv" "$2/uvx" bin; cp -rL "$(dirname "$(realpath "$(command -v npm)")")/.." npm
		ln -s ../npm/bin/npx-cli.js bin/npx; ln -s ../npm/bin/npm-cli.js bin/npm`, d.Workspace, UVDir(d))
	return `PATH=$PATH:/workspace/bin; cd /tmp; `
}

func InSession(id string) Fields { return Fields{"network": "on", "session_id": id} }

func UVDir(t testing.TB) string {
	dir := Shell(t, `echo "${LANGBOX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/langbox-tests}/uv/bin"`)
	if !Exists(dir) {
		t.Skip("uv is not installed: put uv or micromamba on PATH, and run `make deps`")
	}
	return dir
}
