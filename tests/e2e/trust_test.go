//go:build linux

package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const (
	otherSite = "https://other.test" // The gateway does not end TLS for it.

	// withRequests prints a page with a secret, and with the certificates that requests brings.
	withRequests = `python3 -c "import requests; print(requests.get('` + API + `', auth=('me', '$TOKEN')).text)"`
	withGit      = `git ls-remote "https://me:$TOKEN@api.example.test/files/repo/.git" HEAD | cut -f2`
)

// withUpstreamCertifi undoes Debian's change to certifi in the copy that [daemon.CopyPrograms] has made.
func withUpstreamCertifi(d *Daemon) {
	Shell(d, `cd "$1/python/certifi"; rm -rf __pycache__; cp /etc/ssl/certs/ca-certificates.crt cacert.pem
		echo 'def where(): return __file__.replace("core.py", "cacert.pem")' >>core.py`, d.Workspace)
}

// ownPythonPath is a command that finds the libraries of [daemon.CopyPrograms] through its own variable.
var ownPythonPath = Fields{"env": Fields{"PYTHONPATH": "/workspace/python"}}

func TestAProgramsOwnAuthorityWins(t *testing.T) {
	server := NewPackageServer(t, 0, 0)
	key := Scratch(t) + "/key"
	WriteFile(t, key, SecretValue)
	settings := []Setting{{Engine: "builtin", Daemon: &Stranger}, {Engine: "containerd"}}
	ForEach(t, settings, func(t *testing.T, s Setting) {
		// The daemon does not trust the test network, so only a program's own choice can.
		s.Operator = "secrets: [{env: TOKEN, file: " + key + ", hosts: api.example.test}]"
		d := StartDaemon(t, s)
		d.Create(PlainOnline)
		prefix := d.CopyPrograms(t) + d.CopyInstallers() + "CA=/workspace/ca.pem; "
		WriteFile(t, d.Workspace+"/ca.pem", server.Authority)
		programs := func(site, index, registry string) map[string]string {
			return map[string]string{
				"curl -sS -o /dev/null --cacert $CA " + site + " && echo ok": "ok",
				`python3 -c "import requests; s = requests.Session(); s.verify = '$CA'; ` +
					`print(s.get('` + site + `').ok)"`: "True",
				"git -c http.sslCAInfo=$CA ls-remote " + site + "/none 2>&1 | grep -om1 'not found$'": "not found",
				"pip -q --cert $CA download --retries 0 -i " + index + " greet && echo ok":            "ok",
				"npm --cafile $CA --registry " + registry + " view @test/hello version":               "1.0.0",
			}
		}
		for script, want := range programs(otherSite, otherSite+"/simple", "https://"+NpmHost) {
			d.Prints(prefix+script, want, PlainOnline)
		}
		expect.Mentions(t, d.Exec("curl -sS "+otherSite, PlainOnline).Stderr, "certificate")
		d.Prints("env | grep -cE 'CA_BUNDLE|CAINFO' || true", "0", PlainOnline)

		// The same choices work at the first try on the hosts of the cache.
		d.Stop()
		d = StartDaemon(t, server.Setting(Setting{Engine: s.Engine, Daemon: s.Daemon, Dir: d.Dir}))
		index := "https://" + IndexHost + "/simple"
		for script, want := range programs(index+"/greet/", index, "https://"+NpmHost) {
			d.Prints(prefix+script, want, InSession("cached-"+script[:3]))
		}
	})
}

func TestAnAuthorityThatOnlyAFileNamesWorksAtTheFirstTry(t *testing.T) {
	server := NewPackageServer(t, 0, 0)
	const (
		ca    = "/workspace/ca.pem"
		page  = "https://" + IndexHost + "/simple/greet/"
		npm   = "npm view --fetch-retries 0 @test/hello version"
		pip   = "pip download --retries 0 --no-cache-dir -d /tmp/wheels greet"
		pipCA = `printf '[global]\ncert = ` + ca + `' >`
	)
	scripts := []string{
		"echo cafile=" + ca + " >.npmrc; " + npm,
		"npm config set cafile " + ca + "; " + npm + "; rm ~/.npmrc",
		pipCA + "own.conf; PIP_CONFIG_FILE=own.conf " + pip,
		"mkdir ~/.pip; " + pipCA + "~/.pip/pip.conf; " + pip + "; rm -r ~/.pip",
		"PIP_CERT=" + ca + " " + pip,
		`printf 'cacert = ` + ca + `\ncapath = /none' >curlrc; curl -fsS -K curlrc ` + page,
		`python3 -c "import requests; requests.get('` + page + `', verify='` + ca + `')"`,
		`node -e "require('https').get('` + page + `', {ca: require('fs').readFileSync('` + ca + `')}, r => r.resume())"`,
	}
	ForEach(t, []Setting{{Engine: "builtin", Daemon: &Stranger}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		d := StartDaemon(t, server.Setting(s))
		d.Create(PlainOnline)
		prefix := d.CopyPrograms(t) + d.CopyInstallers()
		WriteFile(t, d.Workspace+"/ca.pem", server.Authority)
		for _, script := range scripts {
			WriteFile(t, d.Workspace+"/job", "cd $(mktemp -d); echo {} >package.json; "+script)
			server.Asked()
			d.Prints(prefix+"sh -e /workspace/job >&2", "", PlainOnline)
			expect.Mentions(t, server.Asked(), "* ")
		}

		// No program has met the gateway's certificate, and the session still has the cache.
		d.Prints(prefix+"mkfifo .yarnrc; ln -s /workspace/ca.pem bunfig.toml; "+Npx, "hello from npm", PlainOnline)
		expect.Equal(t, "a download went around the cache", strings.Contains(server.Asked(), HelloArchive+"*"), false)
		expect.Equal(t, "a certificate was refused", strings.Contains(d.Logged(), "does not trust"), false)
	})
}

func TestNodeTrustsAnAuthorityThatTheHostTrusts(t *testing.T) {
	server := newSecretServer(t)
	fetch := `node -e "fetch('` + otherSite + `').then(r => r.text()).then(console.log)"`
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		StartDaemon(t, server.setting(s, "")).Prints(fetch, "hello", PlainOnline)

		// This daemon ends no TLS. Node reads the file at each start, so it must not have the public authorities.
		d := StartDaemon(t, server.Trusted(s))
		d.Prints(fetch+`; [ "$(grep -c BEGIN $NODE_EXTRA_CA_CERTS)" -lt 20 ]`, "hello", PlainOnline)
	})
}

// RHEL 10 has no bundle in /etc/ssl or /etc/pki/tls, where OpenSSL and GnuTLS look.
func TestAHostWithOnlyTheExtractedBundle(t *testing.T) {
	server := newSecretServer(t)
	etc := Scratch(t)
	Shell(t, `cd "$1"; cp -a /etc/alternatives /etc/passwd /etc/group /etc/resolv.conf .`, etc)
	WriteFile(t, etc+"/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", server.Authority)
	d := StartDaemon(t, Setting{
		Engine:   "builtin",
		Operator: "secrets: [{env: TOKEN, file: " + server.file + ", hosts: api.example.test}]",
		Wrapper:  []string{"unshare", "-m", "sh", "-ec", `mount -n --bind "$0" /etc; exec "$@"`, etc},
	})
	d.Prints(`python3 -c "import urllib.request as u; print(u.urlopen('`+otherSite+`').read().decode())"
		wget -qO- --header "Authorization: Bearer $TOKEN" `+API, "hello\nwelcome", PlainOnline)
}

func TestProgramsWithTheirOwnCertificatesUseASecret(t *testing.T) {
	server := newSecretServer(t)
	settings := []Setting{{Engine: "builtin", Owner: &Stranger}, {Engine: "containerd"}}
	ForEach(t, settings, func(t *testing.T, s Setting) {
		d := StartDaemon(t, server.setting(s, ""))
		d.AwaitSpare(PlainOnline)
		prefix := d.CopyPrograms(t)
		d.Prints(prefix+"env -u GIT_CONFIG_SYSTEM -u SSL_CERT_FILE "+withGit, "HEAD", PlainOnline)
		withUpstreamCertifi(d)
		d.Prints(withRequests, "welcome", PlainOnline, ownPythonPath)
		d.Prints("PYTHONPATH=python "+withRequests, "welcome", PlainOnline)
		isolated := strings.Replace(withRequests, `-c "`, `-I -c "import sys; sys.path.insert(0, 'python'); `, 1)
		d.Prints(isolated, "welcome", PlainOnline)
		// This stands for a Python that was installed after the start of the sandbox.
		d.Prints(`mkdir -p /tmp/py/lib; cp -r /usr/lib/python3.* /tmp/py/lib
			for file in /tmp/py/lib/*/urllib/__init__.py; do : >$file; done
			PYTHONHOME=/tmp/py `+withRequests, "welcome", PlainOnline, ownPythonPath)

		// A program that names another file trusts only that file, and a project's sitecustomize still runs.
		WriteFile(t, d.Workspace+"/ca.pem", server.Authority)
		own := strings.Replace(withRequests, "auth=", "verify='ca.pem', auth=", 1)
		expect.Mentions(t, d.Exec(own, PlainOnline, ownPythonPath).Stderr, "CERTIFICATE_VERIFY_FAILED")
		expect.Eventually(t, "the log says why", func() bool { return strings.Contains(d.Logged(), "$SSL_CERT_FILE") })
		own = strings.Replace(isolated, "auth=", "verify='ca.pem', auth=", 1)
		expect.Mentions(t, d.Exec(own, PlainOnline).Stderr, "CERTIFICATE_VERIFY_FAILED")
		WriteFile(t, d.Workspace+"/python/sitecustomize.py", "print('mine')")
		d.Prints(withRequests, "mine\nwelcome", PlainOnline, ownPythonPath)
	})
}

func TestAContainerKeepsTheAuthorityWhenItRebuildsItsBundle(t *testing.T) {
	server := newSecretServer(t)
	ForEach(t, containers, func(t *testing.T, s Setting) {
		d := StartDaemon(t, server.setting(s, ""))
		writable := Fields{"network": "on", "read_only_rootfs": false}
		d.Create(writable)
		WriteFile(t, d.Workspace+"/ca.pem", server.Authority)
		d.Prints(`set -e; cp ca.pem /usr/local/share/ca-certificates/own.crt; update-ca-certificates --fresh >&2
			echo >>/etc/ssl/certs/ca-certificates.crt
			curl -sS `+otherSite+"; "+WithSecret+API, "hellowelcome", writable)
	})
}

// debianWith returns the tests' image with more files, which replace any of their name.
func debianWith(t *testing.T, env []string, entries ...TarEntry) Image {
	var layer bytes.Buffer
	debian, err := os.ReadFile(Kit("rootfs.tar"))
	expect.NoError(t, err)
	out := tar.NewWriter(&layer)
	for _, archive := range [][]byte{debian, TarOf(t, entries...)} {
		in := tar.NewReader(bytes.NewReader(archive))
		for header, err := in.Next(); !errors.Is(err, io.EOF); header, err = in.Next() {
			expect.NoError(t, err)
			expect.NoError(t, out.WriteHeader(header))
			_, err = io.Copy(out, in)
			expect.NoError(t, err)
		}
	}
	expect.NoError(t, out.Close())
	return Image{Layer: layer.Bytes(), Env: env}
}

func TestAnImagesOwnAuthoritiesStayTrusted(t *testing.T) {
	server := newSecretServer(t)
	own := []byte(strings.TrimSpace(server.Authority))
	const redHat = "etc/pki/tls/certs/ca-bundle.crt"
	SharedContainerd(t).Load(t, debianWith(t, []string{"NODE_EXTRA_CA_CERTS=/opt/ca.pem"},
		TarEntry{Name: "etc/ssl/certs/ca-certificates.crt", Content: own}, TarEntry{Name: redHat, Content: own}, TarEntry{Name: "opt/ca.pem", Content: own},
	).DockerArchive(t, "company:1"))
	// The daemon does not trust the test network, so its own answer shows that a program has trusted the gateway.
	operator := "secrets: [{env: TOKEN, file: " + server.file + ", hosts: api.example.test}]"
	d := StartDaemon(t, Setting{Engine: "containerd", Operator: operator})
	session := Fields{"network": "on", "image": "company:1"}
	for _, program := range []string{
		"curl -sS ", "curl -sS --capath /none --cacert /" + redHat + " ",
		`node -e "fetch(process.argv[1]).then(r => r.text()).then(console.log)" `,
	} {
		d.Prints(program+otherSite, "hello", session)
		expect.Mentions(t, d.Exec(program+API, session).Stdout, "langbox: api.example.test")
	}
}

func TestATakenOverSandboxTrustsTheGatewayForNewHosts(t *testing.T) {
	server := newSecretServer(t)
	release := os.Getenv("LANGBOX_TEST_RELEASE") // Without one, the first daemon is this langbox.
	settings := []Setting{{Engine: "builtin", Release: release}, {Engine: "containerd", Release: release}}
	ForEach(t, settings, func(t *testing.T, s Setting) {
		s = server.setting(s, "")
		s.Operator = strings.Replace(s.Operator, "api.example.test, ", "", 1)
		d := StartDaemon(t, s)
		d.Prints("touch /tmp/same", "", PlainOnline)
		prefix := d.CopyPrograms(t)
		d.End(syscall.SIGKILL)
		d.Operator = strings.Replace(d.Operator, "forged.test", "api.example.test", 1)
		d = StartDaemon(t, d.Setting)
		d.Prints(prefix+"ls same; "+withGit+"; "+WithSecret+API, "same\nHEAD\nwelcome", PlainOnline)
		d.Prints(withRequests, "welcome", PlainOnline, ownPythonPath)
	})
}
