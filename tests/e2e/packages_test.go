//go:build linux

package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func metrics(d *Daemon) string {
	return Shell(d, `curl -sS "http://$1/metrics"`, d.Address)
}

func TestASecondSessionInstallsWithTheUpstreamStopped(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin", Daemon: &Stranger}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		server := NewPackageServer(t, 8, 10_000)
		d := StartDaemon(t, server.Setting(s))
		d.Create(InSession("first"))
		prefix := d.CopyInstallers()
		install := func(session string) {
			d.Prints(prefix+Npx, "hello from npm", InSession(session))
			d.Prints(prefix+Uvx, "hello from pip", InSession(session))
			d.Prints(prefix+"pip install -q --target lib greet && PYTHONPATH=lib lib/bin/greet", "hello from pip", InSession(session))
		}
		install("first")
		asked := server.Asked()
		for _, archive := range []string{HelloArchive, GreetArchive, "/lib1-1-py3-none-any.whl"} {
			expect.Equal(t, "the downloads of "+archive, strings.Count(asked, archive+" "), 1)
		}

		server.Stop()
		d.Stop()
		Shell(t, `touch -d yesterday "$1"/state/packages/*`, d.Dir)
		d = StartDaemon(t, d.Setting)
		install("second")
		expect.Equal(t, "a program seemed not to trust the gateway", strings.Contains(d.Logged(), "does not trust"), false)
		d.Prints(CachedCurl+"-so /dev/null -w %{http_code} https://"+NpmHost+"/other", "502", InSession("second"))
		expect.Equal(t, "with the network off", d.Exec("env | grep -c .gateway; curl -k "+HelloArchive).Stdout, "0")
		metrics := metrics(d)
		expect.Mentions(t, metrics, `langbox_package_requests_total{result="miss"} 0`, "langbox_package_cache_bytes ")
		for _, zero := range []string{`"hit"} 0`, `"stale"} 0`, "cache_bytes 0"} {
			expect.Equal(t, "the metrics have "+zero, strings.Contains(metrics, zero), false)
		}
		report, _ := d.Command("doctor", "--langbot", "").Output()
		expect.Mentions(t, string(report), "state/packages holds ", "only what is cached of https://"+NpmHost)
	})
}

func TestTheHostsOwnIndexesServeSandboxesAndStayInLockFiles(t *testing.T) {
	server := NewPackageServer(t, 1, 1000)
	s := server.Trusted(Setting{Engine: "builtin", Dir: Scratch(t)})
	// The host's programs read only these settings, and none of this machine's.
	WriteFile(t, s.Dir+"/.npmrc", "registry=https://"+NpmHost+"\r\n")
	expect.NoError(t, os.Mkdir(s.Dir+"/box", 0o755))
	s.Env = append(s.Env, "LANGBOX_PACKAGE_CACHE_MB=", "NPM_CONFIG_GLOBALCONFIG=/dev/null", "PIP_CONFIG_FILE=/dev/null", "PIP_INDEX_URL=https://"+IndexHost+"/simple")
	d := StartDaemon(t, s)
	d.Create(PlainOnline)
	prefix := d.CopyInstallers()
	d.Prints(prefix+`npm install @test/hello >&2 && grep -o 'https:[^"]*hello[^"]*' package-lock.json`, HelloArchive, PlainOnline)
	d.Prints(prefix+`uv -q init --bare app && cd app && uv -q add greet && grep -o 'https:[^"]*' uv.lock | grep -v lib0 | sort -u`,
		GreetArchive+"\nhttps://"+IndexHost+"/simple", PlainOnline)
	expect.Mentions(t, server.Asked(), HelloArchive+" ", GreetArchive+" ")

	// A user's own files win. The test network has a second index, which has no npm packages.
	d.Prints(prefix+`mkdir -p ~/.config/pip ~/.config/uv; echo registry=http://other.test/ >~/.npmrc
		printf '[global]\nindex-url = https://other.test/simple\n' >~/.config/pip/pip.conf
		printf '[[index]]\nurl = "http://other.test/simple"\ndefault = true\n' >~/.config/uv/uv.toml
		npm config get registry; pip install -q --target lib greet; PYTHONPATH=lib python3 -c 'import greet'
		echo greet | uv -q pip compile --no-header --no-annotate -`, "http://other.test/\ninstalled\ngreet==1.0", InSession("own"))

	// A global setting is kept beside the index, and leaves nothing in HOME. bun takes a mirror only from a variable.
	d.Prints(prefix+`find ~ ! -type d; npm config set -g fund false; npm config get fund; echo $BUN_CONFIG_REGISTRY`,
		"false\nhttps://"+NpmHost+"/", InSession("global"))
	d.Prints(prefix+"npm config get fund; npm config get registry", "false\nhttps://"+NpmHost+"/", InSession("global"))

	// Another host has only uv.
	programs := Scratch(t)
	Shell(t, `ln -s "$1/uv" /usr/bin/python3 /usr/bin/sh "$2"`, UVDir(t), programs)
	s.Env = append(s.Env, "PATH="+programs, "UV_NO_CONFIG=1", "UV_DEFAULT_INDEX=https://"+IndexHost+"/simple")
	report, _ := s.Command("doctor", "--langbot", "").Output()
	expect.Mentions(t, string(report), "has no npm to ask for its index: set packages.npm", "https://"+IndexHost+"/simple/ is cached", FilesHost)
}

func TestNpxKeepsOnlyWhatItReadsAgain(t *testing.T) {
	server := NewPackageServer(t, 1, 1000)
	d := StartDaemon(t, server.Setting(Setting{Engine: "builtin"}))
	d.Create(PlainOnline)
	prefix := d.CopyInstallers()
	const kept = " && npm cache ls | grep -o 'test/.*'"
	d.Prints(prefix+Npx+kept+" && npx --offline -y @test/hello", "hello from npm\ntest/@test%2fhello\nhello from npm", PlainOnline)
	d.Prints(prefix+"npm install --silent lib0"+kept+" | grep lib0", "test/lib0\ntest/lib0/-/lib0-1.0.0.tgz", PlainOnline)
}

func TestNpmDoesNotWaitForASilentUpstream(t *testing.T) {
	server := NewPackageServer(t, 1, 1000)
	d := StartDaemon(t, server.Setting(Setting{Engine: "builtin"}))
	d.Create(PlainOnline)
	prefix := d.CopyInstallers()
	d.Prints(prefix+Npx+" && npm install --audit @test/hello >&2", "hello from npm", PlainOnline)
	expect.Equal(t, "the audits, of which npm shows its own", strings.Count(server.Asked(), "/advisories/bulk*"), 1)

	server.Hosts.Store(NpmHost, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	}))
	Shell(t, `touch -d yesterday "$1"/state/packages/*`, d.Dir)
	d.Prints(prefix+Npx+" && npm install --audit @test/hello >&2", "hello from npm", InSession("second"))
}

func TestTheNetworkRulesApplyToThePackageCache(t *testing.T) {
	server := NewPackageServer(t, 0, 0)
	const fetch = CachedCurl + "-fsS -o /dev/null "
	d := StartDaemon(t, server.Setting(Setting{Engine: "builtin", Operator: fmt.Sprintf("network: {proxy: %q}", server.Proxy("http"))}))
	d.Prints(fetch+HelloArchive+" && "+fetch+GreetArchive, "", PlainOnline)
	expect.Mentions(t, server.Seen(&server.Tunnels), NpmHost+":443", IndexHost+":443", FilesHost+":443")
	expect.Equal(t, "a request went around the cache", strings.Contains(server.Asked(), "*"), false)
	d.Stop()

	d = StartDaemon(t, server.Setting(Setting{Engine: "builtin", Dir: d.Dir, Operator: "network: {deny: ['" + FilesHost + ":443', " + NpmHost + "]}"}))
	expect.Mentions(t, d.Exec(fetch+GreetArchive, PlainOnline).Stderr, "Network access refused: "+FilesHost)
	expect.Mentions(t, d.Exec(fetch+HelloArchive, PlainOnline).Stderr, "Network access refused: "+NpmHost)
	d.Prints(`echo "${NPM_CONFIG_GLOBALCONFIG-unset}"`, "unset", PlainOnline)
	expect.Equal(t, "npm's registry was asked", strings.Contains(server.Asked(), NpmHost), false)
}

func TestWhatGoesAroundThePackageCache(t *testing.T) {
	server := NewPackageServer(t, 0, 0)
	d := StartDaemon(t, server.Setting(Setting{Engine: "builtin"}))
	const fetch = CachedCurl + "-fsS -o /dev/null " + HelloArchive
	d.Prints(fetch, "", PlainOnline)
	WriteFile(t, d.Workspace+"/ca.pem", server.Authority)
	WriteFile(t, d.Workspace+"/curlrc", "cacert = ca.pem\ncapath = /none\n")
	WriteFile(t, d.Workspace+"/npm.js", "require('https').get('"+HelloArchive+"', "+
		"{ca: require('fs').readFileSync('ca.pem')}, r => r.resume())")
	for id, c := range map[string]struct {
		script string
		env    Fields
	}{
		"password":      {script: fetch + " -u me:mine"},
		"own variable":  {script: fetch, env: Fields{"CURL_CA_BUNDLE": "/workspace/ca.pem"}},
		"other program": {script: "curl -fsS -o /dev/null " + HelloArchive},
		// The gateway finds these two authorities only when the program has refused its own.
		"silent refusal": {script: "for try in 1 2 3 4; do node npm.js && break; done"},
		"alert":          {script: "for try in 1 2 3; do " + fetch + " -K curlrc && break; sleep 0.1; done"},
	} {
		server.Asked()
		d.Prints(c.script, "", InSession(strings.ReplaceAll(id, " ", "-")), Fields{"env": c.env})
		expect.Equal(t, "the requests with a "+id, server.Asked(), HelloArchive+"* ")
	}

	s := server.Setting(Setting{Engine: "builtin"})
	s.Operator = strings.Replace(s.Operator, "{", "{cache_mb: 0, ", 1)
	d = StartDaemon(t, s)
	d.Prints(fetch+"; env | grep -cE 'GLOBALCONFIG|XDG_CONFIG_DIRS' || true", "0", PlainOnline)
	expect.Equal(t, "the requests with the cache off", server.Asked(), HelloArchive+"* ")
}

func TestACrashLeavesNoPartOfAnArchiveInTheCache(t *testing.T) {
	server := NewPackageServer(t, 1, 1<<20)
	link := strings.Replace(GreetArchive, "greet", "lib0", 1)
	content, _ := server.Files.Load(link)
	whole := content.(string)
	server.Hosts.Store(FilesHost, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, whole[:len(whole)/2])
		<-r.Context().Done()
	}))
	d := StartDaemon(t, server.Setting(Setting{Engine: "builtin"}))
	d.Prints(CachedCurl+"-so part "+link+" & until [ -s part ]; do sleep 0.05; done", "", PlainOnline)
	drafts := func() int {
		found, _ := filepath.Glob(d.Dir + "/state/runs/*/download*")
		return len(found)
	}
	expect.Equal(t, "the unfinished files", drafts(), 1)
	d.End(syscall.SIGKILL)
	server.Hosts.Store(FilesHost, http.HandlerFunc(server.ServeFile))
	d = StartDaemon(t, d.Setting)
	d.Prints(CachedCurl+"-sS "+link+" | sha256sum", fmt.Sprintf("%x  -", sha256.Sum256([]byte(whole))), PlainOnline)
	expect.Eventually(t, "the unfinished file is removed", func() bool { return drafts() == 0 })
}

func TestATakeoverWaitsForNoUpstream(t *testing.T) {
	server := NewPackageServer(t, 0, 0)
	s := server.Setting(Setting{Engine: "builtin"})
	s.Operator = strings.Replace(s.Operator, "{", "{offline: true, ", 1)
	d := StartDaemon(t, s)
	d.Prints("touch /tmp/same; "+CachedCurl+"-fsS -o /dev/null "+GreetArchive, "", PlainOnline)
	d.End(syscall.SIGKILL)

	// The daemon's probe gives up on a page that stalls, but not on one that trickles.
	Shell(t, `touch -d yesterday "$1"/state/packages/*`, d.Dir)
	var trickled atomic.Int64
	server.Hosts.Store(NpmHost, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for ; r.Context().Err() == nil; time.Sleep(time.Second) {
			fmt.Fprint(w, " ")
			_ = http.NewResponseController(w).Flush()
			trickled.Add(1)
		}
	}))
	d = StartDaemon(t, d.Setting)
	server.Asked()
	d.Prints("ls /tmp/same; pip config list | grep -o 'https.*simple'; "+CachedCurl+"-fsS -o /dev/null "+GreetArchive,
		"/tmp/same\nhttps://"+IndexHost+"/simple", PlainOnline)
	expect.Equal(t, "the archive was downloaded again", strings.Contains(server.Asked(), GreetArchive), false)
	expect.Equal(t, "the probe had given up", trickled.Load() >= 10, false)
}
