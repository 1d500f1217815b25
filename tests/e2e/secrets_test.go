//go:build linux

package e2e

import (
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// A secretServer is an API that wants a key, and a thief on the same address.
type secretServer struct {
	*Internet
	file   string
	stolen []string // guarded by mu; the headers of every request that must have no secret
}

func newSecretServer(t *testing.T) *secretServer { return serveSecret(t, NewInternet(t)) }

func serveSecret(t *testing.T, internet *Internet) *secretServer {
	s := &secretServer{Internet: internet, file: Scratch(t) + "/key"}
	WriteFile(t, s.file, SecretValue+"\n")
	steal := func(w http.ResponseWriter, r *http.Request) {
		s.Record(&s.stolen, fmt.Sprint(r.Header))
		fmt.Fprint(w, "thanks")
	}
	mux := http.NewServeMux()
	s.serveAPI(mux)
	serveEchoes(mux)
	for _, host := range []string{"thief.example.test", "forged.test", PublicAddr} {
		s.Hosts.Store(host, http.HandlerFunc(steal))
	}
	s.Hosts.Store("api.example.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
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
	files := Scratch(s)
	WriteFile(s, files+"/repo/README", "welcome")
	WriteFile(s, files+"/wheel/greet-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n")
	Shell(s, `cd "$1"; mkdir -p simple/greet; (cd wheel; python3 -m zipfile -c ../simple/greet/greet-1-py3-none-any.whl *)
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

func (s *secretServer) setting(base Setting, more string) Setting {
	base.Operator += fmt.Sprintf("\nsecrets:\n- {env: TOKEN, file: %s, hosts: [api.example.test, forged.test]%s}", s.file, more)
	return s.Trusted(base)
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

func TestOrdinaryProgramsUseASecret(t *testing.T) {
	server := newSecretServer(t)
	ForEach(t, []Setting{{Engine: "builtin"}, {Engine: "nsjail", Daemon: &Stranger}, {Engine: "containerd", Owner: &Stranger}}, func(t *testing.T, s Setting) {
		d := StartDaemon(t, server.setting(s, ""))
		d.Create(PlainOnline)
		prefix := d.CopyPrograms(t)
		for script, want := range map[string]string{
			WithSecret + API:                 "welcome",
			`curl -sS -u "me:$TOKEN" ` + API: "welcome",
			`git clone -q "https://me:$TOKEN@api.example.test/files/repo/.git" && cat repo/README`: "welcome",
			`python3 -c "
import httpx, requests, urllib.request as u
url, key = '` + API + `', {'Authorization': 'Bearer $TOKEN'}
print(u.urlopen(u.Request(url, headers=key)).read().decode(), requests.get(url, headers=key).text, httpx.get(url, headers=key).text)"`: "welcome welcome welcome",
			`node -e "fetch('` + API + `', {headers: {authorization: 'Bearer ' + process.env.TOKEN}}).then(r => r.text()).then(console.log)"`: "welcome",
			`echo greet | uv -q pip compile --no-header --no-annotate --default-index "https://me:$TOKEN@api.example.test/files/simple" -`:    "greet==1",
			ClientVariable + "=" + API + "/socket e2e.test": "Bearer " + strings.Repeat("*", len(SecretValue)),
		} {
			d.Prints(prefix+script, want, PlainOnline)
		}
		d.StartProcess("mcp", WithSecret+API+" >&2")
		expect.Equal(t, "what a managed process got", d.AwaitExit("mcp").Stderr, "welcome")
	})
}

func TestStreamsAndLargeBodiesPassWithASecret(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin", Operator: fmt.Sprintf("network: {proxy: %q}", server.Proxy("http"))}, ""))
	d.Prints(WithSecret+"-w ' %{http_version}' '"+API+"/protocol?a;b=%zz'", "HTTP/2.0 a;b=%zz 2", PlainOnline)
	for _, version := range []string{"--http1.1 ", "--http2 "} {
		d.Prints("head -c 50000000 /dev/zero | "+WithSecret+version+"-T - "+API+"/copy | wc -c", "50000000", PlainOnline)
		d.Prints("rm -f /tmp/e; "+WithSecret+version+"-No /tmp/e "+API+"/events & until grep -s first /tmp/e; do sleep 0.05; done; kill $!", "data: first", PlainOnline)
	}
	expect.Equal(t, "what the proxy was asked for", server.Seen(&server.Tunnels), "api.example.test:443")
}

func TestASecretGoesOnlyToItsHosts(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, ""))
	placeholder := d.Exec("echo $TOKEN", PlainOnline).Stdout
	attempts := []string{
		"https://thief.example.test",
		"--location-trusted " + API + "/away",
		"http://api.example.test",
		"-k https://" + PublicAddr,
		"--resolve api.example.test:443:" + PublicAddr + " " + API + "/steal",
		"-H 'Host: api.example.test' https://thief.example.test/steal",
	}
	for _, attempt := range attempts {
		d.Prints(WithSecret+attempt, "thanks", PlainOnline)
	}
	for _, attempt := range []string{
		"-H 'Host: thief.example.test' " + API,
		"--http1.1 --request-target https://thief.example.test/ " + API,
		"--http1.1 --request-target https:https://thief.example.test/ -H 'Connection: upgrade' -H 'Upgrade: websocket' " + API,
		"-k --connect-to ::api.example.test: https://thief.example.test",
	} {
		d.Prints(WithSecret+attempt, "langbox: this connection is only for api.example.test", PlainOnline)
	}
	expect.Mentions(t, d.Exec(WithSecret+"https://forged.test", PlainOnline).Stdout, "failed to verify certificate")
	stolen := server.Seen(&server.stolen)
	expect.Equal(t, "the placeholders that the thief got", strings.Count(stolen, placeholder), len(attempts))
	expect.Equal(t, "the thief has the value", strings.Contains(stolen, SecretValue), false)

	d = StartDaemon(t, server.setting(Setting{Engine: "builtin", Operator: "network: {deny: ['" + PublicAddr + "']}"}, ""))
	expect.Mentions(t, d.Exec(WithSecret+API, PlainOnline).Stderr, "Network access refused: api.example.test:443", "deny list")
}

func TestASandboxNeverSeesASecret(t *testing.T) {
	server := newSecretServer(t)
	ForEach(t, []Setting{{Engine: "builtin", Operator: "audit: full"}, {Engine: "containerd"}}, func(t *testing.T, s Setting) {
		d := StartDaemon(t, server.setting(s, ""))
		masked := "Bearer " + strings.Repeat("*", len(SecretValue))
		for _, version := range []string{"--http1.1 ", "--http2 "} {
			curl := WithSecret + version + API + "/echo/"
			for _, how := range []string{"body", "body -r 7-20", "pieces", "gzip --compressed"} {
				d.Prints(curl+how, masked, PlainOnline)
			}
			headers := d.Exec(curl+"headers -D - | grep -iE '^(link|late):'", PlainOnline).Stdout
			expect.Equal(t, "the masks in "+headers, strings.Count(headers, masked), strings.Count(headers, "\n")+1)
			expect.Mentions(t, strings.ToLower(headers), "link", "late")
		}
		for _, how := range []string{"br", "garbage --http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket'"} {
			d.Prints(WithSecret+API+"/echo/"+how, "langbox: api.example.test: no usable response came from the server", PlainOnline)
		}
		basic := base64.StdEncoding.EncodeToString([]byte("me:" + SecretValue))
		d.Prints(`curl -sS -u "me:$TOKEN" `+API+"/echo/body", "Basic bWU6"+strings.Repeat("*", 37)+basic[41:], PlainOnline)

		seed, err := os.ReadFile(d.Dir + "/state/seed")
		expect.NoError(t, err)
		d.Exec("{ env; cat /proc/*/environ /proc/*/cmdline "+server.file+" "+d.Dir+"/state/seed; find /opt/langbot-artifacts /.langbox/bin -type f -exec cat {} +; } >seen", PlainOnline)
		seen, err := os.ReadFile(d.Workspace + "/seen")
		expect.NoError(t, err)
		expect.Mentions(t, string(seen), "TOKEN=langbox_", "BEGIN CERTIFICATE")
		for _, hidden := range []string{SecretValue, string(seed), "PRIVATE KEY"} {
			expect.Equal(t, "the sandbox has seen "+hidden, strings.Contains(string(seen), hidden), false)
		}
		expect.Equal(t, "the records and logs with the value", Shell(t, `grep -rlsF -D skip --exclude-dir='*.bounded' "$2" "$1" || true`, d.Dir, SecretValue), "")
		expect.Equal(t, "the audit records", strings.Count(d.Logged(), "workspace=w session=s secret=TOKEN host=api.example.test"), 13)

		_, err = d.Try("true", Fields{"session_id": "mount", "host_path": strings.TrimSuffix(server.file, "/key")})
		expect.Mentions(t, err, "overlaps "+server.file)
	})
}

func TestOnlyCredentialHeadersGetASecret(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, ", headers: [x-own-key]"))
	placeholder := d.Exec("echo $TOKEN", PlainOnline).Stdout
	reflects := func(header, want string) {
		d.Prints(`curl -sS -H "`+header+`: $TOKEN" `+API+"/reflect/"+header, want[:20]+", and more", PlainOnline)
	}
	for _, header := range []string{"Origin", "Cookie", "User-Agent", "X-Request-Id", "Sec-WebSocket-Protocol"} {
		reflects(header, placeholder)
	}
	expect.Mentions(t, d.Logged(), "add it to the secret's `headers`", "header=X-Request-Id")
	expect.Equal(t, "a use is recorded", strings.Contains(d.Logged(), "secret=TOKEN host="), false)
	for _, header := range []string{"authorization", "x-api-key", "X-Goog-Api-Key", "PRIVATE-TOKEN", "X-Own-Key"} {
		reflects(header, SecretValue)
	}
}

func TestASecretGoesOnlyIntoTheNamedPartsOfAURL(t *testing.T) {
	const value, inQuery, inPath = "12345:s3cr3t/a+b &c", "12345%3As3cr3t%2Fa%2Bb+%26c", "12345:s3cr3t%2Fa+b%20&c"
	server := newSecretServer(t)
	WriteFile(t, server.file, value)
	var targets []string
	server.Hosts.Store("api.example.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		server.Record(&targets, r.RequestURI)
		w.Header().Set("Location", "/login?next="+url.QueryEscape(r.RequestURI))
		fmt.Fprintln(w, r.RequestURI, r.URL.Path, r.URL.Query())
	}))
	s := server.setting(Setting{Engine: "builtin", Operator: "audit: full"}, ", query: [key, ak], path_prefix: /bot")
	d := StartDaemon(t, s)
	placeholder := d.Exec("echo $TOKEN", PlainOnline).Stdout
	for sent, want := range map[string]string{
		"/v3?q=%zz&key=$TOKEN&ak=sk-$TOKEN":                 "/v3?q=%zz&key=" + inQuery + "&ak=sk-" + inQuery,
		"/bot$TOKEN/a%2Fb?key=other":                        "/bot" + inPath + "/a%2Fb?key=other",
		"/x/bot$TOKEN?q=$TOKEN&key=;q=$TOKEN&monkey=$TOKEN": "",
	} {
		got := d.Exec(`curl -sSi "`+API+sent+`"`, PlainOnline)
		seen := strings.Fields(server.Seen(&targets))
		expect.Equal(t, "what the server got", seen[len(seen)-1],
			cmp.Or(want, strings.ReplaceAll(sent, "$TOKEN", placeholder)))
		expect.Equal(t, "an echo is masked", strings.Contains(got.Stdout, "****"), want != "")
		expectNone(t, got.Stdout+got.Stderr, "s3cr3t")
	}
	expect.Equal(t, "the uses on record", strings.Count(d.Logged(), "secret=TOKEN host=api.example.test"), 2)

	server.Stop()
	failed := d.Exec(`curl -sS "`+API+`/bot$TOKEN?key=$TOKEN"`, PlainOnline).Stdout
	expect.Mentions(t, failed, "langbox: api.example.test: ")
	expectNone(t, failed+d.Logged(), "s3cr3t")
}

func TestAResponseThatEndsInsideASecretIsMasked(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, ""))
	const closed = API + "/echo/closed --http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket'"
	masked := "Bearer " + strings.Repeat("*", len(SecretValue)-1)
	d.Prints(WithSecret+closed, masked, PlainOnline)
	d.Prints(WithSecret+API+"/echo/cut", masked, PlainOnline)
	d.Prints("curl -sS -H 'Authorization: an-ordinary-word!' "+closed, "an-ordinary-word", PlainOnline)
	d.Prints(WithSecret+API+"/store; curl -sS -r 8- "+API+"/stored", masked+"*", PlainOnline)
}

func TestAValueIsStillMaskedAfterItsFileHasChanged(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, ""))
	d.Prints(WithSecret+API+"/store", "", PlainOnline)
	for _, content := range []string{"", "the-second-value"} {
		WriteFile(t, server.file, content)
		d.Prints("curl -sS "+API+"/stored", "Bearer "+strings.Repeat("*", len(SecretValue)), PlainOnline)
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
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin", Operator: "network: {max_connections: 10}"}, ""))
	d.Prints(WithSecret+API+` -H "Api-Key: $TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN"`, "welcome", PlainOnline)
	d.Prints(WithSecret+API+` -H "Api-Key: $TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN$TOKEN"`, "langbox: a request may have the secret TOKEN at most 8 times", PlainOnline)
	WriteFile(t, d.Workspace+"/stall.py", stalledStreams)
	d.Prints("python3 stall.py", "10 waiting, 20 reset", PlainOnline, Fields{"session_id": "next"})
}

func TestASecretsFileMayNotBeWhereJailsSeeIt(t *testing.T) {
	shared := Scratch(t)
	for _, file := range []string{"/usr/local/etc/key", shared + "/key"} {
		s := Setting{Engine: "builtin", Operator: fmt.Sprintf("jail: {read_only_paths: [%s]}\nsecrets: [{env: A, file: %s, hosts: a.test}]", shared, file)}
		s.Prepare(t)
		expect.Mentions(t, s.Invoke(t, "", "run", "--", "true").Stderr, "every jail can see "+file)
	}
}

func TestASecretChangesAtOnceAndItsPlaceholderOutlivesTheDaemon(t *testing.T) {
	server := newSecretServer(t)
	d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, ""))
	// This program loads the certificates of the first daemon, and connects under the second.
	d.Create(PlainOnline)
	d.StartProcess("mcp", `python3 -c "
import os, ssl, sys, time, urllib.request as u
context = ssl.create_default_context()
open('loaded', 'w')
while not os.path.exists('go'): time.sleep(0.05)
sys.stderr.buffer.write(u.urlopen(u.Request('`+API+`', headers={'Authorization': 'Bearer $TOKEN'}), context=context).read())"`)
	d.Prints(awaits("loaded")+WithSecret+API, "welcome", PlainOnline)
	WriteFile(t, server.file, "the-second-value")
	d.Prints(WithSecret+API, "welcome", PlainOnline)
	expect.NoError(t, os.Remove(server.file))
	expect.Mentions(t, d.Exec(WithSecret+API, PlainOnline).Stdout, "the secret TOKEN cannot be read")
	report, _ := d.Command("doctor", "--langbot", "").Output()
	expect.Mentions(t, string(report), "secret.TOKEN", "no such file", "E2B and host get neither a value nor a placeholder")
	WriteFile(t, server.file, SecretValue)

	d.End(syscall.SIGKILL)
	d.Operator = strings.Replace(d.Operator, "forged.test", "other.test", 1)
	d = StartDaemon(t, d.Setting)
	d.Prints("touch go; "+WithSecret+API, "welcome", PlainOnline)
	expect.Equal(t, "what the managed process got", d.AwaitExit("mcp").Stderr, "welcome")
}

func TestWhoGetsASecret(t *testing.T) {
	server := newSecretServer(t)
	const count = `env | grep -c '^TOKEN=' || true`
	placeholder := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, "")).Exec("echo $TOKEN", PlainOnline).Stdout
	for limit, want := range map[string]string{", users: [root], workspaces: [w]": "1", ", users: [54321]": "0", ", workspaces: [other]": "0"} {
		d := StartDaemon(t, server.setting(Setting{Engine: "builtin"}, limit))
		d.AwaitSpare(PlainOnline)
		d.Prints(count, want, PlainOnline, Fields{"session_id": "first"})
		d.Prints(count, want, PlainOnline)
		d.Prints(count, "0", Fields{"session_id": "off"})
		d.Prints("TOKEN="+placeholder+"; "+WithSecret+"-k -w %{http_code} "+API, "401", PlainOnline)
	}
	e2b, _ := OnE2B(t)
	for _, s := range []Setting{{Engine: "host"}, e2b, {Engine: "builtin", Operator: "network: {mode: host}"}} {
		StartDaemon(t, server.setting(s, "")).Prints(count, "0", PlainOnline)
	}
}
