//go:build linux

package tests

import (
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
)

const (
	secretValue    = "s3cr3t-0123456789-abcdefghij"
	api            = "https://api.example.test"
	withSecret     = `curl -sS -H "Authorization: Bearer $TOKEN" `
	clientVariable = "LANGBOX_TEST_CLIENT"
)

// plainOnline is a session with the network on, and no settings of its own.
var plainOnline = fields{"network": "on"}

// A secretServer is an API that wants a key, and a thief on the same address.
type secretServer struct {
	*internet
	file   string
	stolen []string // guarded by mu; the headers of every request that must have no secret
}

func newSecretServer(t *testing.T) *secretServer {
	s := &secretServer{internet: newInternet(t), file: scratch(t) + "/key"}
	writeFile(t, s.file, secretValue+"\n")
	steal := func(w http.ResponseWriter, r *http.Request) {
		s.record(&s.stolen, fmt.Sprint(r.Header))
		fmt.Fprint(w, "thanks")
	}
	mux := http.NewServeMux()
	s.serveAPI(mux)
	serveEchoes(mux)
	for _, host := range []string{"thief.example.test", "forged.test", publicAddr} {
		s.hosts.Store(host, http.HandlerFunc(steal))
	}
	s.hosts.Store("api.example.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.TLS == nil || r.URL.Path == "/steal" {
			steal(w, r)
		} else {
			mux.ServeHTTP(w, r)
		}
	}))
	return s
}

// serveAPI has pages that need the value which the file has now.
func (s *secretServer) serveAPI(mux *http.ServeMux) {
	guarded := func(pattern string, serve http.HandlerFunc) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			want, _ := os.ReadFile(s.file)
			_, password, _ := r.BasicAuth()
			if key := strings.TrimSpace(string(want)); r.Header.Get("Authorization") == "Bearer "+key || password == key {
				serve(w, r)
				return
			}
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
		})
	}
	files := scratch(s)
	writeFile(s, files+"/repo/README", "welcome")
	writeFile(s, files+"/wheel/greet-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n")
	shell(s, `cd "$1"; mkdir -p simple/greet; (cd wheel; python3 -m zipfile -c ../simple/greet/greet-1-py3-none-any.whl *)
		cd repo; git init -q; git add .; git -c user.name=t -c user.email=t@example.org commit -qm first; git update-server-info`, files)
	guarded("/files/", http.StripPrefix("/files", http.FileServer(http.Dir(files))).ServeHTTP)
	guarded("/{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "welcome") })
	guarded("/protocol", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Proto, " ", r.URL.RawQuery) })
	guarded("/away", http.RedirectHandler("https://thief.example.test", http.StatusFound).ServeHTTP)
	guarded("/copy", func(w http.ResponseWriter, r *http.Request) {
		size, _ := io.Copy(io.Discard, r.Body)
		_, _ = io.CopyN(w, zeros{}, size)
	})
	guarded("/events", func(w http.ResponseWriter, r *http.Request) { // The response never ends.
		fmt.Fprint(w, "data: first\n\n")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	guarded("/socket", func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1}); err == nil {
			defer conn.CloseNow()
			conn.SetReadLimit(-1)
			_, message, _ := conn.Read(r.Context())
			_ = conn.Write(r.Context(), websocket.MessageText, append(message, r.Header.Get("Authorization")...))
			_, _, _ = conn.Read(r.Context())
		}
	})
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { clear(p); return len(p), nil }

// serveEchoes returns the header Authorization in each way that a careless server might.
func serveEchoes(mux *http.ServeMux) {
	var stored atomic.Value
	mux.HandleFunc("/store", func(_ http.ResponseWriter, r *http.Request) { stored.Store(r.Header.Get("Authorization")) })
	mux.HandleFunc("/stored", func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(fmt.Sprint(stored.Load())))
	})
	mux.HandleFunc("/reflect/{header}", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%.20s, and more", r.Header.Get(r.PathValue("header")))
	})
	mux.HandleFunc("/echo/{how}", func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("Authorization")
		switch r.PathValue("how") {
		case "body":
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(key))
		case "headers":
			w.Header().Set("Link", key)
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("Trailer", "Late")
			_ = http.NewResponseController(w).Flush()
			w.Header().Set("Late", key)
		case "pieces":
			for _, letter := range key {
				fmt.Fprintf(w, "%c", letter)
				_ = http.NewResponseController(w).Flush()
			}
		case "gzip":
			w.Header().Set("Content-Encoding", "gzip")
			packer := gzip.NewWriter(w)
			defer packer.Close()
			fmt.Fprint(packer, key)
		case "br":
			w.Header().Set("Content-Encoding", "br")
			fmt.Fprint(w, key)
		case "cut":
			fmt.Fprint(w, key[:len(key)-1])
		case "closed": // Nothing tells this response from a whole one.
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				defer conn.Close()
				fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s", key[:len(key)-1])
			}
		case "garbage": // Only a request for a WebSocket is sure to come as HTTP/1.
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				defer conn.Close()
				fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n%s\r\n\r\n", key)
			}
		}
	})
}

func (s *secretServer) setting(base setting, more string) setting {
	base.operator += fmt.Sprintf("\nsecrets:\n- {env: TOKEN, file: %s, hosts: [api.example.test, forged.test]%s}", s.file, more)
	return s.trusted(base)
}

// runGoClient is a Go program in a sandbox.
func runGoClient(url string) error {
	ctx, header := context.Background(), http.Header{"Authorization": {"Bearer " + os.Getenv("TOKEN")}}
	conn, _, err := websocket.Dial(ctx, url, &websocket.DialOptions{HTTPHeader: header, CompressionMode: websocket.CompressionContextTakeover}) //nolint:bodyclose // the library does
	if err != nil {
		return err
	}
	defer conn.CloseNow()
	conn.SetReadLimit(-1)
	const size = 3<<15 - 20 // The echo then spans two of the gateway's reads.
	if err := conn.Write(ctx, websocket.MessageText, make([]byte, size)); err != nil {
		return err
	}
	_, message, err := conn.Read(ctx)
	fmt.Printf("%s", message[min(size, len(message)):])
	return err
}

// copyPrograms puts the programs that the test image lacks into the workspace, and returns a script that finds them.
func (d *daemon) copyPrograms(t *testing.T) string {
	shell(t, `cd "$1"; mkdir bin lib python; cp "$2" "$3/uv" "$3/uvx" /usr/bin/git /usr/lib/git-core/git-remote-http*  bin
		cp $(ldd bin/git-remote-http | awk '/curl|pcre/ { print $3 }') lib
		for name in requests urllib3 idna certifi chardet charset_normalizer six.py httpx httpcore h11 anyio sniffio rfc3986; do
			cp -rL /usr/lib/python3/dist-packages/$name python 2>/dev/null || true
		done`, d.workspace, kit("tests"), uvDir(t))
	return `export PATH=$PATH:/workspace/bin GIT_EXEC_PATH=/workspace/bin LD_LIBRARY_PATH=/workspace/lib PYTHONPATH=/workspace/python; cd /tmp; `
}

func TestOrdinaryProgramsUseASecret(t *testing.T) {
	server := newSecretServer(t)
	forEach(t, []setting{{engine: "builtin"}, {engine: "nsjail", daemon: &stranger}, {engine: "containerd", owner: &stranger}}, func(t *testing.T, s setting) {
		d := startDaemon(t, server.setting(s, ""))
		d.create(plainOnline)
		prefix := d.copyPrograms(t)
		for script, want := range map[string]string{
			withSecret + api:                 "welcome",
			`curl -sS -u "me:$TOKEN" ` + api: "welcome",
			`git clone -q "https://me:$TOKEN@api.example.test/files/repo/.git" && cat repo/README`: "welcome",
			`python3 -c "
import httpx, requests, urllib.request as u
url, key = '` + api + `', {'Authorization': 'Bearer $TOKEN'}
print(u.urlopen(u.Request(url, headers=key)).read().decode(), requests.get(url, headers=key).text, httpx.get(url, headers=key).text)"`: "welcome welcome welcome",
			`node -e "fetch('` + api + `', {headers: {authorization: 'Bearer ' + process.env.TOKEN}}).then(r => r.text()).then(console.log)"`: "welcome",
			`echo greet | uv -q pip compile --no-header --no-annotate --default-index "https://me:$TOKEN@api.example.test/files/simple" -`:    "greet==1",
			clientVariable + "=" + api + "/socket tests": "Bearer " + strings.Repeat("*", len(secretValue)),
		} {
			d.prints(prefix+script, want, plainOnline)
		}
		d.startProcess("mcp", withSecret+api+" >&2")
		expect.Equal(t, "what a managed process got", d.awaitExit("mcp").Stderr, "welcome")
	})
}

func TestStreamsAndLargeBodiesPassWithASecret(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin", operator: fmt.Sprintf("network: {proxy: %q}", server.proxy("http"))}, ""))
	d.prints(withSecret+"-w ' %{http_version}' '"+api+"/protocol?a;b=%zz'", "HTTP/2.0 a;b=%zz 2", plainOnline)
	for _, version := range []string{"--http1.1 ", "--http2 "} {
		d.prints("head -c 50000000 /dev/zero | "+withSecret+version+"-T - "+api+"/copy | wc -c", "50000000", plainOnline)
		d.prints("rm -f /tmp/e; "+withSecret+version+"-No /tmp/e "+api+"/events & until grep -s first /tmp/e; do sleep 0.05; done; kill $!", "data: first", plainOnline)
	}
	expect.Equal(t, "what the proxy was asked for", server.seen(&server.tunnels), "api.example.test:443")
}

func TestASecretGoesOnlyToItsHosts(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}, ""))
	placeholder := d.exec("echo $TOKEN", plainOnline).Stdout
	attempts := []string{
		"https://thief.example.test",
		"--location-trusted " + api + "/away",
		"http://api.example.test",
		"-k https://" + publicAddr,
		"--resolve api.example.test:443:" + publicAddr + " " + api + "/steal",
		"-H 'Host: api.example.test' https://thief.example.test/steal",
	}
	for _, attempt := range attempts {
		d.prints(withSecret+attempt, "thanks", plainOnline)
	}
	for _, attempt := range []string{
		"-H 'Host: thief.example.test' " + api,
		"--http1.1 --request-target https://thief.example.test/ " + api,
		"--http1.1 --request-target https:https://thief.example.test/ -H 'Connection: upgrade' -H 'Upgrade: websocket' " + api,
		"-k --connect-to ::api.example.test: https://thief.example.test",
	} {
		d.prints(withSecret+attempt, "langbox: this connection is only for api.example.test", plainOnline)
	}
	expect.Mentions(t, d.exec(withSecret+"https://forged.test", plainOnline).Stdout, "failed to verify certificate")
	stolen := server.seen(&server.stolen)
	expect.Equal(t, "the placeholders that the thief got", strings.Count(stolen, placeholder), len(attempts))
	expect.Equal(t, "the thief has the value", strings.Contains(stolen, secretValue), false)

	d = startDaemon(t, server.setting(setting{engine: "builtin", operator: "network: {deny: ['" + publicAddr + "']}"}, ""))
	expect.Mentions(t, d.exec(withSecret+api, plainOnline).Stderr, "Network access refused: api.example.test:443", "deny list")
}

func TestASandboxNeverSeesASecret(t *testing.T) {
	server := newSecretServer(t)
	forEach(t, []setting{{engine: "builtin", operator: "audit: full"}, {engine: "containerd"}}, func(t *testing.T, s setting) {
		d := startDaemon(t, server.setting(s, ""))
		masked := "Bearer " + strings.Repeat("*", len(secretValue))
		for _, version := range []string{"--http1.1 ", "--http2 "} {
			curl := withSecret + version + api + "/echo/"
			for _, how := range []string{"body", "body -r 7-20", "pieces", "gzip --compressed"} {
				d.prints(curl+how, masked, plainOnline)
			}
			headers := d.exec(curl+"headers -D - | grep -iE '^(link|late):'", plainOnline).Stdout
			expect.Equal(t, "the masks in "+headers, strings.Count(headers, masked), strings.Count(headers, "\n")+1)
			expect.Mentions(t, strings.ToLower(headers), "link", "late")
		}
		for _, how := range []string{"br", "garbage --http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket'"} {
			d.prints(withSecret+api+"/echo/"+how, "langbox: api.example.test: no usable response came from the server", plainOnline)
		}
		basic := base64.StdEncoding.EncodeToString([]byte("me:" + secretValue))
		d.prints(`curl -sS -u "me:$TOKEN" `+api+"/echo/body", "Basic bWU6"+strings.Repeat("*", 37)+basic[41:], plainOnline)

		seed, err := os.ReadFile(d.dir + "/state/seed")
		expect.NoError(t, err)
		d.exec("{ env; cat /proc/*/environ /proc/*/cmdline "+server.file+" "+d.dir+"/state/seed; find /opt/langbot-artifacts /.langbox/bin -type f -exec cat {} +; } >seen", plainOnline)
		seen, err := os.ReadFile(d.workspace + "/seen")
		expect.NoError(t, err)
		expect.Mentions(t, string(seen), "TOKEN=langbox_", "BEGIN CERTIFICATE")
		for _, hidden := range []string{secretValue, string(seed), "PRIVATE KEY"} {
			expect.Equal(t, "the sandbox has seen "+hidden, strings.Contains(string(seen), hidden), false)
		}
		expect.Equal(t, "the records and logs with the value", shell(t, `grep -rlsF -D skip --exclude-dir='*.bounded' "$2" "$1" || true`, d.dir, secretValue), "")
		expect.Equal(t, "the audit records", strings.Count(d.log(), "workspace=w session=s secret=TOKEN host=api.example.test"), 13)

		_, err = d.try("true", fields{"session_id": "mount", "host_path": strings.TrimSuffix(server.file, "/key")})
		expect.Mentions(t, err, "overlaps "+server.file)
	})
}

func TestOnlyCredentialHeadersGetASecret(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}, ", headers: [x-own-key]"))
	placeholder := d.exec("echo $TOKEN", plainOnline).Stdout
	reflects := func(header, want string) {
		d.prints(`curl -sS -H "`+header+`: $TOKEN" `+api+"/reflect/"+header, want[:20]+", and more", plainOnline)
	}
	for _, header := range []string{"Origin", "Cookie", "User-Agent", "X-Request-Id", "Sec-WebSocket-Protocol"} {
		reflects(header, placeholder)
	}
	expect.Mentions(t, d.log(), "add it to the secret's `headers`", "header=X-Request-Id")
	expect.Equal(t, "a use is recorded", strings.Contains(d.log(), "secret=TOKEN host="), false)
	for _, header := range []string{"authorization", "x-api-key", "X-Goog-Api-Key", "PRIVATE-TOKEN", "X-Own-Key"} {
		reflects(header, secretValue)
	}
}

func TestAResponseThatEndsInsideASecretIsMasked(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}, ""))
	const closed = api + "/echo/closed --http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket'"
	masked := "Bearer " + strings.Repeat("*", len(secretValue)-1)
	d.prints(withSecret+closed, masked, plainOnline)
	d.prints(withSecret+api+"/echo/cut", masked, plainOnline)
	d.prints("curl -sS -H 'Authorization: an-ordinary-word!' "+closed, "an-ordinary-word", plainOnline)
	d.prints(withSecret+api+"/store; curl -sS -r 8- "+api+"/stored", masked+"*", plainOnline)
}

func TestAValueIsStillMaskedAfterItsFileHasChanged(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}, ""))
	d.prints(withSecret+api+"/store", "", plainOnline)
	for _, content := range []string{"", "the-second-value"} {
		writeFile(t, server.file, content)
		d.prints("curl -sS "+api+"/stored", "Bearer "+strings.Repeat("*", len(secretValue)), plainOnline)
	}
}

// stalledStreams opens one HTTP/2 connection that may be sent no body, and counts how its 30 requests end.
const stalledStreams = `
import socket, ssl, struct
context = ssl.create_default_context(); context.set_alpn_protocols(["h2"])
conn = context.wrap_socket(socket.create_connection(("api.example.test", 443)), server_hostname="api.example.test")
frame = lambda kind, flags, stream, body: struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body
conn.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, struct.pack(">HI", 4, 0)))
replies, kinds = conn.makefile("rb"), []
for stream in range(1, 60, 2):
    conn.sendall(frame(1, 5, stream, b"\x82\x87\x84\x01\x01x"))
    while len(kinds) <= stream // 2:
        head, _, to = struct.unpack(">IBI", replies.read(9)); replies.read(head >> 8)
        if to == stream: kinds.append(head & 255)
print(kinds.count(1), "waiting,", kinds.count(3), "reset")`

func TestASandboxCannotFillTheDaemonWithRequests(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin", operator: "network: {max_connections: 10}"}, ""))
	d.prints(withSecret+api+` -H "Api-Key: $TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN"`, "welcome", plainOnline)
	d.prints(withSecret+api+` -H "Api-Key: $TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN"`, "langbox: a request may have the secret TOKEN at most 8 times", plainOnline)
	writeFile(t, d.workspace+"/stall.py", stalledStreams)
	d.prints("python3 stall.py", "10 waiting, 20 reset", plainOnline, fields{"session_id": "next"})
}

func TestASecretsFileMayNotBeWhereJailsSeeIt(t *testing.T) {
	shared := scratch(t)
	for _, file := range []string{"/usr/local/etc/key", shared + "/key"} {
		s := setting{engine: "builtin", operator: fmt.Sprintf("jail: {read_only_paths: [%s]}\nsecrets: [{env: A, file: %s, hosts: a.test}]", shared, file)}
		s.prepare(t)
		expect.Mentions(t, s.invoke(t, "", "run", "--", "true").stderr, "every jail can see "+file)
	}
}

func TestASecretChangesAtOnceAndItsPlaceholderOutlivesTheDaemon(t *testing.T) {
	server := newSecretServer(t)
	d := startDaemon(t, server.setting(setting{engine: "builtin"}, ""))
	// This program loads the certificates of the first daemon, and connects under the second.
	d.create(plainOnline)
	d.startProcess("mcp", `python3 -c "
import os, ssl, sys, time, urllib.request as u
context = ssl.create_default_context()
open('loaded', 'w')
while not os.path.exists('go'): time.sleep(0.05)
sys.stderr.buffer.write(u.urlopen(u.Request('`+api+`', headers={'Authorization': 'Bearer $TOKEN'}), context=context).read())"`)
	d.prints(awaits("loaded")+withSecret+api, "welcome", plainOnline)
	writeFile(t, server.file, "the-second-value")
	d.prints(withSecret+api, "welcome", plainOnline)
	expect.NoError(t, os.Remove(server.file))
	expect.Mentions(t, d.exec(withSecret+api, plainOnline).Stdout, "the secret TOKEN cannot be read")
	report, _ := d.command("doctor", "--langbot", "").Output()
	expect.Mentions(t, string(report), "secret.TOKEN", "no such file", "E2B and host get neither a value nor a placeholder")
	writeFile(t, server.file, secretValue)

	d.end(syscall.SIGKILL)
	d.operator = strings.Replace(d.operator, "forged.test", "other.test", 1)
	d = startDaemon(t, d.setting)
	d.prints("touch go; "+withSecret+api, "welcome", plainOnline)
	expect.Equal(t, "what the managed process got", d.awaitExit("mcp").Stderr, "welcome")
}

func TestWhoGetsASecret(t *testing.T) {
	server := newSecretServer(t)
	const count = `env | grep -c '^TOKEN=' || true`
	placeholder := startDaemon(t, server.setting(setting{engine: "builtin"}, "")).exec("echo $TOKEN", plainOnline).Stdout
	for limit, want := range map[string]string{", users: [root], workspaces: [w]": "1", ", users: [54321]": "0", ", workspaces: [other]": "0"} {
		d := startDaemon(t, server.setting(setting{engine: "builtin"}, limit))
		d.awaitSpare(plainOnline)
		d.prints(count, want, plainOnline, fields{"session_id": "first"})
		d.prints(count, want, plainOnline)
		d.prints(count, "0", fields{"session_id": "off"})
		d.prints("TOKEN="+placeholder+"; "+withSecret+"-k -w %{http_code} "+api, "401", plainOnline)
	}
	e2b, _ := onE2B(t)
	for _, s := range []setting{{engine: "host"}, e2b, {engine: "builtin", operator: "network: {mode: host}"}} {
		startDaemon(t, server.setting(s, "")).prints(count, "0", plainOnline)
	}
}
