//go:build linux

package e2e

import (
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// beforeNpmRetries ends a command before npm has made its usual pauses, which take 70 s.
var beforeNpmRetries = Fields{"timeout_sec": 65}

func TestAnOfflineInstallFailsAtOnceAndNamesTheFix(t *testing.T) {
	server := NewPackageServer(t, 0, 0)
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		d := StartDaemon(t, server.Setting(s))
		d.Create(Fields{})
		prefix := d.CopyInstallers()
		for _, script := range []string{"npm install @test/hello", "pip install greet", Uvx} {
			got := d.Exec(prefix+script, beforeNpmRetries)
			expect.Equal(t, "the exit code of "+script, got.ExitCode > 0, true)
			expect.Equal(t, "pip has paused", strings.Count(got.Stderr, "Retrying") > 1, false)
			expect.Mentions(t, got.Stderr, "[langbox] The network is off", "network_basic", "packages.offline")
		}
		expect.Equal(t, "the upstream's requests", server.Asked(), " ")
	})
}

func TestAnOfflineSessionReachesOnlyThePackageCache(t *testing.T) {
	ForEach(t, []Setting{{Engine: "builtin", Daemon: &Stranger}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		server := NewPackageServer(t, 1, 1000)
		s = server.Setting(serveSecret(t, server.Internet).setting(s, ""))
		s.Operator = strings.Replace(s.Operator, "packages: {", "packages: {offline: true, ", 1)
		d := StartDaemon(t, s)
		d.Create(Fields{})
		prefix := d.CopyInstallers()
		d.Prints(prefix+"npm install @test/hello >&2 && npx hello; "+Uvx, "hello from npm\nhello from pip")
		d.Prints("pip -q install greet && ~/.local/bin/greet", "hello from pip")
		if s.Engine == "builtin" { // These are LangBot's steps for a skill. The test image has no module for venv.
			d.Prints(`set -e; python3 -m venv /tmp/v; . /tmp/v/bin/activate; echo greet >requirements.txt
				python -m pip -q install --upgrade pip setuptools; python -m pip -q install -r requirements.txt; greet`,
				"hello from pip")
		}
		expect.Equal(t, "a request was passed on", strings.Contains(server.Asked(), "*"), false)

		const status = "curl -s -o /dev/null -w %{http_code} "
		for request, want := range map[string]string{
			"-d data " + HelloArchive:                               "404",
			"-u me:data " + HelloArchive:                            "404",
			HelloArchive + "?data":                                  "404",
			"https://" + NpmHost + "/-/data":                        "404",
			strings.Replace(GreetArchive, "a1", "data", 1):          "404",
			"https://" + FilesHost + "/data/greet-1-x.whl.metadata": "404",
			"-H 'Host: other.test' " + HelloArchive:                 "421",
		} {
			d.Prints(status+request, want)
		}
		for _, request := range strings.Fields(server.Asked()) {
			expect.Equal(t, "what the upstream was asked for", request, "https://"+IndexHost+"/simple/greet/")
		}
		for _, target := range []string{otherSite, API, "http://" + PublicAddr, "http://" + NpmHost, "data." + NpmHost} {
			got := d.Exec(status + target)
			expect.Equal(t, "the status of "+target, got.Stdout, "000")
			expect.Mentions(t, got.Stderr, "[langbox] Network access refused", "the network is off")
		}
		d.Prints("getent hosts "+PublicAddr+`; echo "${TOKEN-unset}"`, "unset")
		for _, name := range strings.Fields(server.Seen(&server.Queries)) {
			isIndex := name == NpmHost || name == IndexHost || name == FilesHost
			expect.Equal(t, "the looked up name "+name+" is an index's", isIndex, true)
		}
		d.Prints(WithSecret+API, "welcome", InSession("online"))

		// A sandbox does not keep the cache when the operator takes the key out.
		d.End(syscall.SIGKILL)
		d.Operator = strings.Replace(d.Operator, "offline: true, ", "", 1)
		d = StartDaemon(t, d.Setting)
		expect.Mentions(t, d.Exec(status+HelloArchive).Stderr, "[langbox] The network is off")
	})
}
