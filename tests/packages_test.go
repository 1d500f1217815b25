//go:build linux

package tests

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
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"langbox/internal/expect"
)

const (
	npmHost, indexHost, filesHost = "npm.example.test", "index.example.test", "files.example.test"

	helloArchive = "https://" + npmHost + "/@test/hello/-/hello-1.0.0.tgz"
	greetArchive = "https://" + filesHost + "/a1/greet-1-py3-none-any.whl"

	npx = "npx -y @test/hello"
	uvx = "uvx -q greet"
)

// A packageServer is an npm registry, and a Python index that keeps its archives on a second host.
type packageServer struct {
	*internet
	files    sync.Map // of string, by URL; a URL that ends in #json is the JSON form of a page
	requests []string // guarded by mu; each URL that was asked for, with a * if the cache did not ask
}

// newPackageServer has a program for npx and one for uvx. Each has that many libraries, with size random bytes in each.
func newPackageServer(tb testing.TB, libraries, size int) *packageServer {
	s := &packageServer{internet: newInternet(tb)}
	for _, host := range []string{npmHost, indexHost, filesHost} {
		s.hosts.Store(host, http.HandlerFunc(s.serveFile))
	}
	random := rand.NewChaCha8([32]byte{})
	dependencies, requires := fields{}, ""
	for i := range libraries {
		name, files := fmt.Sprint("lib", i), map[string]string{}
		for j := range 20 {
			data := make([]byte, size/20)
			_, _ = random.Read(data)
			files[fmt.Sprintf("%s/%d.dat", name, j)] = string(data)
		}
		s.publishNPM(fields{"name": name}, maps.Clone(files))
		s.publishWheel(name, "", files)
		dependencies[name], requires = "^1", requires+"Requires-Dist: "+name+"\n"
	}
	s.publishNPM(fields{"name": "@test/hello", "bin": fields{"hello": "hello.js"}, "dependencies": dependencies},
		map[string]string{"hello.js": "#!/usr/bin/env node\nconsole.log('hello from npm')"})
	s.publishWheel("greet", requires, map[string]string{
		"greet.py": "def main(): print('hello from pip')", "greet-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
	})
	s.publishWheel("pip", "", map[string]string{})
	return s
}

func asJSON(value any) string {
	encoded, _ := json.Marshal(value)
	return string(encoded)
}

func (s *packageServer) publishNPM(manifest fields, files map[string]string) {
	manifest["version"] = "1.0.0"
	files["package.json"] = asJSON(manifest)
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	archive := tar.NewWriter(compressor)
	for name, content := range files {
		expect.NoError(s, archive.WriteHeader(&tar.Header{Name: "package/" + name, Mode: 0o755, Size: int64(len(content))}))
		_, _ = io.WriteString(archive, content)
	}
	expect.NoError(s, cmp.Or(archive.Close(), compressor.Close()))
	page, digest := fmt.Sprintf("https://%s/%s", npmHost, manifest["name"]), sha512.Sum512(packed.Bytes())
	link := page + "/-/" + path.Base(page) + "-1.0.0.tgz"
	manifest["dist"] = fields{"tarball": link, "integrity": "sha512-" + base64.StdEncoding.EncodeToString(digest[:])}
	s.files.Store(link, packed.String())
	s.files.Store(page, asJSON(fields{"name": manifest["name"], "dist-tags": fields{"latest": "1.0.0"}, "versions": fields{"1.0.0": manifest}}))
}

// publishWheel gives only greet a page in JSON and a file of metadata, as many mirrors have neither.
func (s *packageServer) publishWheel(name, requires string, files map[string]string) {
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
	page, link := "https://"+indexHost+"/simple/"+name+"/", strings.Replace(greetArchive, "greet", name, 1)
	digest := fmt.Sprintf("%x", sha256.Sum256(packed.Bytes()))
	s.files.Store(link, packed.String())
	s.files.Store(page, fmt.Sprintf(`<!DOCTYPE html><a href="%s#sha256=%s">%s</a>`, link, digest, path.Base(link)))
	if name == "greet" {
		s.files.Store(link+".metadata", files[info+"METADATA"])
		s.files.Store(page+"#json", asJSON(fields{"meta": fields{"api-version": "1.0"}, "name": name, "files": []fields{
			{"filename": path.Base(link), "url": link, "hashes": fields{"sha256": digest}, "core-metadata": true},
		}}))
	}
}

func (s *packageServer) serveFile(w http.ResponseWriter, r *http.Request) {
	const pypiJSON = "application/vnd.pypi.simple.v1+json"
	link := "https://" + r.Host + r.URL.Path
	s.record(&s.requests, link+map[bool]string{false: "*"}[r.UserAgent() == "langbox"])
	content, found := s.files.Load(link)
	if page, ok := s.files.Load(link + "#json"); ok && strings.Contains(r.Header.Get("Accept"), pypiJSON) {
		w.Header().Set("Content-Type", pypiJSON)
		content = page
	}
	if !found {
		http.NotFound(w, r)
		return
	}
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content.(string)))
}

// asked returns the requests since the last call.
func (s *packageServer) asked() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() { s.requests = nil }()
	return strings.Join(s.requests, " ") + " "
}

// setting turns the cache on, and names both upstreams.
func (s *packageServer) setting(base setting) setting {
	base.operator += "\npackages: {npm: 'https://" + npmHost + "', pypi: 'https://" + indexHost + "/simple'}"
	base.env = append(base.env, "LANGBOX_PACKAGE_CACHE_MB=")
	return s.trusted(base)
}

// copyInstallers puts npm and uv into the workspace, because the test image has neither. It returns a script that finds them.
func (d *daemon) copyInstallers() string {
	shell(d, `cd "$1"; mkdir -p bin; cp "$2/uv" "$2/uvx" bin; cp -rL "$(dirname "$(realpath "$(command -v npm)")")/.." npm
		ln -s ../npm/bin/npx-cli.js bin/npx; ln -s ../npm/bin/npm-cli.js bin/npm`, d.workspace, uvDir(d))
	return `PATH=$PATH:/workspace/bin; cd /tmp; `
}

func inSession(id string) fields { return fields{"network": "on", "session_id": id} }

func (d *daemon) metrics() string {
	return shell(d, `curl -sS "http://$1/metrics"`, d.address)
}

func TestASecondSessionInstallsWithTheUpstreamStopped(t *testing.T) {
	forEach(t, []setting{{engine: "builtin", daemon: &stranger}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		server := newPackageServer(t, 8, 10_000)
		d := startDaemon(t, server.setting(s))
		d.create(inSession("first"))
		prefix := d.copyInstallers()
		install := func(session string) {
			d.prints(prefix+npx, "hello from npm", inSession(session))
			d.prints(prefix+uvx, "hello from pip", inSession(session))
			d.prints(prefix+"pip install -q --target lib greet && PYTHONPATH=lib lib/bin/greet", "hello from pip", inSession(session))
		}
		install("first")
		asked := server.asked()
		for _, archive := range []string{helloArchive, greetArchive, "/lib1-1-py3-none-any.whl"} {
			expect.Equal(t, "the downloads of "+archive, strings.Count(asked, archive+" "), 1)
		}

		server.stop()
		d.stop()
		shell(t, `touch -d yesterday "$1"/state/packages/*`, d.dir)
		d = startDaemon(t, d.setting)
		install("second")
		expect.Equal(t, "a program seemed not to trust the gateway", strings.Contains(d.log(), "does not trust"), false)
		expect.Equal(t, "a file that was never fetched", d.exec("curl -so /dev/null -w %{http_code} https://"+npmHost+"/other", inSession("second")).Stdout, "502")
		expect.Equal(t, "with the network off", d.exec("env | grep -c .gateway; curl -k "+helloArchive).Stdout, "0")
		metrics := d.metrics()
		expect.Mentions(t, metrics, `langbox_package_requests_total{result="miss"} 0`, "langbox_package_cache_bytes ")
		for _, zero := range []string{`"hit"} 0`, `"stale"} 0`, "cache_bytes 0"} {
			expect.Equal(t, "the metrics have "+zero, strings.Contains(metrics, zero), false)
		}
		report, _ := d.command("doctor", "--langbot", "").Output()
		expect.Mentions(t, string(report), "state/packages holds ", "only what is cached of https://"+npmHost)
	})
}

func TestTheHostsOwnIndexesServeSandboxesAndStayInLockFiles(t *testing.T) {
	server := newPackageServer(t, 1, 1000)
	s := server.trusted(setting{engine: "builtin", dir: scratch(t)})
	// The host's programs read only these settings, and none of this machine's.
	writeFile(t, s.dir+"/.npmrc", "registry=https://"+npmHost+"\r\n")
	expect.NoError(t, os.Mkdir(s.dir+"/box", 0o755))
	s.env = append(s.env, "LANGBOX_PACKAGE_CACHE_MB=", "NPM_CONFIG_GLOBALCONFIG=/dev/null", "PIP_CONFIG_FILE=/dev/null", "PIP_INDEX_URL=https://"+indexHost+"/simple")
	d := startDaemon(t, s)
	d.create(plainOnline)
	prefix := d.copyInstallers()
	d.prints(prefix+`npm install @test/hello >&2 && grep -o 'https:[^"]*hello[^"]*' package-lock.json`, helloArchive, plainOnline)
	d.prints(prefix+`uv -q init --bare app && cd app && uv -q add greet && grep -o 'https:[^"]*' uv.lock | grep -v lib0 | sort -u`,
		greetArchive+"\nhttps://"+indexHost+"/simple", plainOnline)
	expect.Mentions(t, server.asked(), helloArchive+" ", greetArchive+" ")

	// A user's own files win. The test network has a second index, which has no npm packages.
	d.prints(prefix+`mkdir -p ~/.config/pip ~/.config/uv; echo registry=http://other.test/ >~/.npmrc
		printf '[global]\nindex-url = https://other.test/simple\n' >~/.config/pip/pip.conf
		printf '[[index]]\nurl = "http://other.test/simple"\ndefault = true\n' >~/.config/uv/uv.toml
		npm config get registry; pip install -q --target lib greet; PYTHONPATH=lib python3 -c 'import greet'
		echo greet | uv -q pip compile --no-header --no-annotate -`, "http://other.test/\ninstalled\ngreet==1.0", inSession("own"))

	// Another host has only uv.
	programs := scratch(t)
	shell(t, `ln -s "$1/uv" /usr/bin/python3 /usr/bin/sh "$2"`, uvDir(t), programs)
	s.env = append(s.env, "PATH="+programs, "UV_NO_CONFIG=1", "UV_DEFAULT_INDEX=https://"+indexHost+"/simple")
	report, _ := s.command("doctor", "--langbot", "").Output()
	expect.Mentions(t, string(report), "has no npm to ask for its index: set packages.npm", "https://"+indexHost+"/simple/ is cached", filesHost)
}

func TestNpxKeepsOnlyWhatItReadsAgain(t *testing.T) {
	server := newPackageServer(t, 1, 1000)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}))
	d.create(plainOnline)
	prefix := d.copyInstallers()
	const kept = " && npm cache ls | grep -o 'test/.*'"
	d.prints(prefix+npx+kept+" && npx --offline -y @test/hello", "hello from npm\ntest/@test%2fhello\nhello from npm", plainOnline)
	d.prints(prefix+"npm install --silent lib0"+kept+" | grep lib0", "test/lib0\ntest/lib0/-/lib0-1.0.0.tgz", plainOnline)
}

func TestNpmDoesNotWaitForASilentUpstream(t *testing.T) {
	server := newPackageServer(t, 1, 1000)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}))
	d.create(plainOnline)
	prefix := d.copyInstallers()
	d.prints(prefix+npx+" && npm install --audit @test/hello >&2", "hello from npm", plainOnline)
	expect.Equal(t, "the audits, of which npm shows its own", strings.Count(server.asked(), "/advisories/bulk*"), 1)

	server.hosts.Store(npmHost, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	}))
	shell(t, `touch -d yesterday "$1"/state/packages/*`, d.dir)
	d.prints(prefix+npx+" && npm install --audit @test/hello >&2", "hello from npm", inSession("second"))
}

func TestTheNetworkRulesApplyToThePackageCache(t *testing.T) {
	server := newPackageServer(t, 0, 0)
	const fetch = "curl -fsS -o /dev/null "
	d := startDaemon(t, server.setting(setting{engine: "builtin", operator: fmt.Sprintf("network: {proxy: %q}", server.proxy("http"))}))
	d.prints(fetch+helloArchive+" && "+fetch+greetArchive, "", plainOnline)
	expect.Mentions(t, server.seen(&server.tunnels), npmHost+":443", indexHost+":443", filesHost+":443")
	expect.Equal(t, "a request went around the cache", strings.Contains(server.asked(), "*"), false)
	d.stop()

	d = startDaemon(t, server.setting(setting{engine: "builtin", dir: d.dir, operator: "network: {deny: ['" + filesHost + ":443', " + npmHost + "]}"}))
	expect.Mentions(t, d.exec(fetch+greetArchive, plainOnline).Stderr, "Network access refused: "+filesHost)
	expect.Mentions(t, d.exec(fetch+helloArchive, plainOnline).Stderr, "Network access refused: "+npmHost)
	d.prints(`echo "${NPM_CONFIG_GLOBALCONFIG-unset}"`, "unset", plainOnline)
	expect.Equal(t, "npm's registry was asked", strings.Contains(server.asked(), npmHost), false)
}

func TestWhatGoesAroundThePackageCache(t *testing.T) {
	server := newPackageServer(t, 0, 0)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}))
	const fetch = "curl -fsS -o /dev/null " + helloArchive
	d.prints(fetch, "", plainOnline)
	writeFile(t, d.workspace+"/ca.pem", server.authority)
	writeFile(t, d.workspace+"/curlrc", "cacert = ca.pem\ncapath = /none\n")
	for id, c := range map[string]struct {
		script string
		env    fields
	}{
		"password":        {script: fetch + " -u me:mine"},
		"own variable":    {script: fetch, env: fields{"CURL_CA_BUNDLE": "/workspace/ca.pem"}},
		"bare Node":       {script: `for try in 1 2 3 4; do env -i NODE_EXTRA_CA_CERTS=ca.pem node -e "fetch('` + helloArchive + `')" && break; done`},
		"own certificate": {script: "for try in 1 2 3; do " + fetch + " -K curlrc && break; sleep 0.1; done"},
	} {
		server.asked()
		d.prints(c.script, "", inSession(strings.ReplaceAll(id, " ", "-")), fields{"env": c.env})
		expect.Equal(t, "the requests with a "+id, server.asked(), helloArchive+"* ")
	}

	s := server.setting(setting{engine: "builtin"})
	s.operator = strings.Replace(s.operator, "{", "{cache_mb: 0, ", 1)
	d = startDaemon(t, s)
	d.prints(fetch+" -k; env | grep -c .gateway || true", "0", plainOnline)
	expect.Equal(t, "the requests with the cache off", server.asked(), helloArchive+"* ")
}

func TestACrashLeavesNoPartOfAnArchiveInTheCache(t *testing.T) {
	server := newPackageServer(t, 1, 1<<20)
	link := strings.Replace(greetArchive, "greet", "lib0", 1)
	content, _ := server.files.Load(link)
	whole := content.(string)
	server.hosts.Store(filesHost, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, whole[:len(whole)/2])
		<-r.Context().Done()
	}))
	d := startDaemon(t, server.setting(setting{engine: "builtin"}))
	d.prints("curl -so part "+link+" & until [ -s part ]; do sleep 0.05; done", "", plainOnline)
	drafts := func() int {
		found, _ := filepath.Glob(d.dir + "/state/runs/*/download*")
		return len(found)
	}
	expect.Equal(t, "the unfinished files", drafts(), 1)
	d.end(syscall.SIGKILL)
	server.hosts.Store(filesHost, http.HandlerFunc(server.serveFile))
	d = startDaemon(t, d.setting)
	d.prints("curl -sS "+link+" | sha256sum", fmt.Sprintf("%x  -", sha256.Sum256([]byte(whole))), plainOnline)
	expect.Eventually(t, "the unfinished file is removed", func() bool { return drafts() == 0 })
}

// BenchmarkPackages starts a program of 40 packages and 24 MB in a new session. The floor is the same start with an empty cache, over a link of 2 MB/s.
func BenchmarkPackages(b *testing.B) {
	server := newPackageServer(b, 40, 600_000)
	shell(b, "tc -n outside qdisc add dev far root tbf rate 2mbps burst 64kb latency 200ms")
	for script, want := range map[string]string{npx: "hello from npm", uvx: "hello from pip"} {
		// These are LangBot's defaults. Node sizes its heap by the limit.
		for kind, memoryMB := range map[string]int{"command": 512, "MCP": 1536} {
			b.Run(script[:3]+"/"+kind, func(b *testing.B) {
				d := startDaemon(b, server.setting(setting{engine: "builtin"}))
				d.create(plainOnline)
				prefix, sessions := d.copyInstallers(), 0
				start := func() {
					sessions++
					d.prints(prefix+script, want, inSession(strconv.Itoa(sessions)), fields{"memory_mb": memoryMB})
				}
				start()
				beside(b, start, func() {
					shell(b, `rm -r "$1"/state/packages`, d.dir)
					start()
				})
			})
		}
	}
}

// BenchmarkGatewayMemory reports the daemon's peak resident memory, after sessions have installed packages and called an API.
// The floor is a daemon with no handlers, whose sessions do the same through its gateway.
func BenchmarkGatewayMemory(b *testing.B) {
	server := newPackageServer(b, 40, 600_000)
	key := scratch(b) + "/key"
	writeFile(b, key, secretValue)
	peak := func(s setting, env fields) float64 {
		d := startDaemon(b, s)
		defer d.stop()
		d.create()
		prefix := d.copyInstallers()
		writeFile(b, d.workspace+"/ca.pem", server.authority)
		proc := fmt.Sprint("/proc/", d.process.Process.Pid)
		writeFile(b, proc+"/clear_refs", "5") // The peak of the daemon's start must not hide any growth.
		for _, session := range []string{"first", "second"} {
			d.prints(prefix+npx+" && "+uvx+" && "+withSecret+api+"/bytes/100000000 | wc -c", "hello from npm\nhello from pip\n100000000", inSession(session), fields{"env": env})
		}
		kilobytes, err := strconv.ParseFloat(shell(b, `awk '/^VmHWM/ { print $2 }' $1/status`, proc), 64)
		expect.NoError(b, err)
		return kilobytes / 1024
	}
	var own, floor float64
	for b.Loop() {
		own = max(own, peak(server.setting(setting{engine: "builtin", operator: "secrets: [{env: TOKEN, file: " + key + ", hosts: api.example.test}]"}), nil))
		direct := fields{"NPM_CONFIG_REGISTRY": "https://" + npmHost, "UV_DEFAULT_INDEX": "https://" + indexHost + "/simple", "UV_INSECURE_HOST": indexHost + " " + filesHost}
		maps.Copy(direct, online["env"].(fields))
		floor = max(floor, peak(setting{engine: "builtin"}, direct))
	}
	b.ReportMetric(own, "MB")
	b.ReportMetric(floor, "floor-MB")
}
