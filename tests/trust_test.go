//go:build linux

package tests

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
)

const (
	otherSite = "https://other.test" // The gateway does not end TLS for it.

	// withRequests prints a page with a secret, and with the certificates that requests brings.
	withRequests = `python3 -c "import requests; print(requests.get('` + api + `', auth=('me', '$TOKEN')).text)"`
	withGit      = `git ls-remote "https://me:$TOKEN@api.example.test/files/repo/.git" HEAD | cut -f2`
)

// withUpstreamCertifi undoes Debian's change to certifi in the copy that [daemon.copyPrograms] has made.
func (d *daemon) withUpstreamCertifi() {
	shell(d, `cd "$1/python/certifi"; rm -rf __pycache__; cp /etc/ssl/certs/ca-certificates.crt cacert.pem
		echo 'def where(): return __file__.replace("core.py", "cacert.pem")' >>core.py`, d.workspace)
}

// ownPythonPath is a command that finds the libraries of [daemon.copyPrograms] through its own variable.
var ownPythonPath = fields{"env": fields{"PYTHONPATH": "/workspace/python"}}

func TestAProgramsOwnAuthorityWins(t *testing.T) {
	server := newPackageServer(t, 0, 0)
	key := scratch(t) + "/key"
	writeFile(t, key, secretValue)
	settings := []setting{{engine: "builtin", daemon: &stranger}, {engine: "containerd"}}
	forEach(t, settings, func(t *testing.T, s setting) {
		// The daemon does not trust the test network, so only a program's own choice can.
		s.operator = "secrets: [{env: TOKEN, file: " + key + ", hosts: api.example.test}]"
		d := startDaemon(t, s)
		d.create(plainOnline)
		prefix := d.copyPrograms(t) + d.copyInstallers() + "CA=/workspace/ca.pem; "
		writeFile(t, d.workspace+"/ca.pem", server.authority)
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
		for script, want := range programs(otherSite, otherSite+"/simple", "https://"+npmHost) {
			d.prints(prefix+script, want, plainOnline)
		}
		expect.Mentions(t, d.exec("curl -sS "+otherSite, plainOnline).Stderr, "certificate")
		d.prints("env | grep -cE 'CA_BUNDLE|CAINFO' || true", "0", plainOnline)

		// The same choices work at the first try on the hosts of the cache.
		d.stop()
		d = startDaemon(t, server.setting(setting{engine: s.engine, daemon: s.daemon, dir: d.dir}))
		index := "https://" + indexHost + "/simple"
		for script, want := range programs(index+"/greet/", index, "https://"+npmHost) {
			d.prints(prefix+script, want, inSession("cached-"+script[:3]))
		}
	})
}

func TestProgramsWithTheirOwnCertificatesUseASecret(t *testing.T) {
	server := newSecretServer(t)
	settings := []setting{{engine: "builtin", owner: &stranger}, {engine: "containerd"}}
	forEach(t, settings, func(t *testing.T, s setting) {
		d := startDaemon(t, server.setting(s, ""))
		d.awaitSpare(plainOnline)
		prefix := d.copyPrograms(t)
		d.prints(prefix+"env -u GIT_CONFIG_SYSTEM -u SSL_CERT_FILE "+withGit, "HEAD", plainOnline)
		d.withUpstreamCertifi()
		d.prints(withRequests, "welcome", plainOnline, ownPythonPath)

		// A program that names another file trusts only that file, and a project's sitecustomize still runs.
		writeFile(t, d.workspace+"/ca.pem", server.authority)
		own := strings.Replace(withRequests, "auth=", "verify='ca.pem', auth=", 1)
		expect.Mentions(t, d.exec(own, plainOnline, ownPythonPath).Stderr, "CERTIFICATE_VERIFY_FAILED")
		writeFile(t, d.workspace+"/python/sitecustomize.py", "print('mine')")
		d.prints(withRequests, "mine\nwelcome", plainOnline, ownPythonPath)
	})
}

func TestAContainerKeepsTheAuthorityWhenItRebuildsItsBundle(t *testing.T) {
	server := newSecretServer(t)
	forEach(t, containers, func(t *testing.T, s setting) {
		d := startDaemon(t, server.setting(s, ""))
		writable := fields{"network": "on", "read_only_rootfs": false}
		d.create(writable)
		writeFile(t, d.workspace+"/ca.pem", server.authority)
		d.prints(`set -e; cp ca.pem /usr/local/share/ca-certificates/own.crt; update-ca-certificates --fresh >&2
			echo >>/etc/ssl/certs/ca-certificates.crt
			curl -sS `+otherSite+"; "+withSecret+api, "hellowelcome", writable)
	})
}

// debianWith returns the tests' image with more files, which replace any of their name.
func debianWith(t *testing.T, env []string, entries ...tarEntry) image {
	var layer bytes.Buffer
	debian, err := os.ReadFile(kit("rootfs.tar"))
	expect.NoError(t, err)
	out := tar.NewWriter(&layer)
	for _, archive := range [][]byte{debian, tarOf(t, entries...)} {
		in := tar.NewReader(bytes.NewReader(archive))
		for header, err := in.Next(); !errors.Is(err, io.EOF); header, err = in.Next() {
			expect.NoError(t, err)
			expect.NoError(t, out.WriteHeader(header))
			_, err = io.Copy(out, in)
			expect.NoError(t, err)
		}
	}
	expect.NoError(t, out.Close())
	return image{layer.Bytes(), env}
}

func TestAnImagesOwnAuthoritiesStayTrusted(t *testing.T) {
	server := newSecretServer(t)
	own := []byte(strings.TrimSpace(server.authority))
	const redHat = "etc/pki/tls/certs/ca-bundle.crt"
	sharedContainerd(t).load(t, debianWith(t, []string{"NODE_EXTRA_CA_CERTS=/opt/ca.pem"},
		tarEntry{"etc/ssl/certs/ca-certificates.crt", own}, tarEntry{redHat, own}, tarEntry{"opt/ca.pem", own},
	).dockerArchive(t, "company:1"))
	// The daemon does not trust the test network, so its own answer shows that a program has trusted the gateway.
	operator := "secrets: [{env: TOKEN, file: " + server.file + ", hosts: api.example.test}]"
	d := startDaemon(t, setting{engine: "containerd", operator: operator})
	session := fields{"network": "on", "image": "company:1"}
	for _, program := range []string{
		"curl -sS ", "curl -sS --capath /none --cacert /" + redHat + " ",
		`node -e "fetch(process.argv[1]).then(r => r.text()).then(console.log)" `,
	} {
		d.prints(program+otherSite, "hello", session)
		expect.Mentions(t, d.exec(program+api, session).Stdout, "langbox: api.example.test")
	}
}

func TestATakenOverSandboxTrustsTheGatewayForNewHosts(t *testing.T) {
	server := newSecretServer(t)
	release := os.Getenv("LANGBOX_TEST_RELEASE") // Without one, the first daemon is this langbox.
	settings := []setting{{engine: "builtin", release: release}, {engine: "containerd", release: release}}
	forEach(t, settings, func(t *testing.T, s setting) {
		s = server.setting(s, "")
		s.operator = strings.Replace(s.operator, "api.example.test, ", "", 1)
		d := startDaemon(t, s)
		d.prints("touch /tmp/same", "", plainOnline)
		prefix := d.copyPrograms(t)
		d.end(syscall.SIGKILL)
		d.operator = strings.Replace(d.operator, "forged.test", "api.example.test", 1)
		d = startDaemon(t, d.setting)
		d.prints(prefix+"ls same; "+withGit+"; "+withSecret+api, "same\nHEAD\nwelcome", plainOnline)
		d.prints(withRequests, "welcome", plainOnline, ownPythonPath)
	})
}
