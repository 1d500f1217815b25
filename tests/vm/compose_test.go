//go:build linux && guest

package vm

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

const (
	composeDir = "/path/to/LangBot/docker"
	hostRoot   = composeDir + "/data/box"
)

func TestCompose(t *testing.T) {
	needGuest(t)
	// The stand-in for LangBot's image answers HTTP on the port of LangBot's web page.
	Shell(t, `docker build -q -t rockchin/langbot:latest - <<-'END'
		FROM langbox
		HEALTHCHECK NONE
		STOPSIGNAL SIGKILL
		ENTRYPOINT ["sh", "-c", "touch /tmp/healthz; exec python -m http.server -d /tmp 5300"]
	END`)
	followManual(t, "LangBot in Docker Compose")
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"limits", testComposeLimits},
		{"files", testComposeFiles},
		{"network", testComposeNetwork},
		{"privileges", testComposePrivileges},
		{"boxcheck", testComposeBoxcheck},
		{"restart", testComposeRestart},
		{"host", testComposeWithLangboxOnTheHost},
		{"langbot on the host", testComposeOnTheHostWithAWholeLangBot},
		{"whole", testComposeWithAWholeLangBot},
	} {
		if !t.Run(step.name, step.run) {
			t.Log(compose(t, "docker compose logs --tail 30"))
		}
	}
}

// compose runs a script in LangBot's directory, in a new shell that has no variable of ours.
func compose(t *testing.T, script string, args ...string) string {
	t.Helper()
	return Shell(t, "cd "+composeDir+"\n"+script, args...)
}

// followManual runs the commands that a section of the Install page gives for LangBot's directory.
func followManual(t *testing.T, section string) {
	page, err := os.ReadFile(Kit("install.md"))
	expect.NoError(t, err)
	_, text, _ := strings.Cut(string(page), "\n## "+section+"\n")
	_, text, found := strings.Cut(text, "```sh\ncd "+composeDir+"\n")
	if !found {
		t.Fatalf("the section %q has no commands", section)
	}
	script, _, _ := strings.Cut(text, "```")
	compose(t, script)
}

// dialFromLangBot connects to address from inside LangBot's container.
func dialFromLangBot(_ context.Context, _, address string) (net.Conn, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
	defer ours.Close()
	defer theirs.Close()
	relay := exec.Command("docker", "exec", "-i", "langbot", "bash", "-ec", `exec 3<>/dev/tcp/${0/:/\/}; cat <&3 & cat >&3; kill $! 2>/dev/null`, address)
	relay.Stdin, relay.Stdout, relay.Stderr = theirs, theirs, os.Stderr
	if err := relay.Start(); err != nil {
		return nil, err
	}
	go func() { _ = relay.Wait() }()
	return net.FileConn(ours)
}

// connectAsLangBot returns a client with the network, the token and the settings of LangBot's container.
func connectAsLangBot(t *testing.T, backend string) *Daemon {
	settings := strings.Fields(Shell(t, "docker exec langbot printenv LANGBOT_BOX_CONTROL_TOKEN BOX__LOCAL__HOST_ROOT"))
	proxy := httptest.NewServer(&httputil.ReverseProxy{
		Transport: &http.Transport{DialContext: dialFromLangBot},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.Host = "http", "langbot_box:5410", ""
			r.Out.Header.Set("X-LangBot-Box-Control-Token", settings[0])
		},
	})
	t.Cleanup(proxy.Close)
	d := &Daemon{TB: t, Address: proxy.Listener.Addr().String(), Workspace: settings[1] + "/default/tenants/" + Scope.Namespace()}
	d.Connect()
	d.Must("box_init", Fields{"backend": backend, "local": Fields{"host_root": settings[1], "default_workspace": "default"}}, nil)
	return d
}

func awaitHealthy(t *testing.T) {
	expect.Eventually(t, "the container is healthy", func() bool {
		return Shell(t, "sleep 3; docker inspect -f '{{.State.Health.Status}}' langbot_box") == "healthy"
	})
}

func expectHookInLangBot(t *testing.T) {
	const script = `docker exec langbot python -c 'import sys; print(type(sys.meta_path[0]).__name__)'`
	expect.Equal(t, "the first finder of LangBot's Python", Shell(t, script), "ServiceFinder")
}

func testComposeLimits(t *testing.T) {
	awaitHealthy(t)
	expect.Equal(t, "whether the container is privileged, and its mounts",
		Shell(t, `docker inspect -f '{{println .HostConfig.Privileged}}{{range .Mounts}}{{println .Destination}}{{end}}' langbot_box | sort | xargs`),
		"/hook "+hostRoot+" /var/lib/langbox false")
	expectHookInLangBot(t)
	expect.Mentions(t, Shell(t, "docker exec langbot_box cat /proc/1/comm"), "init")
	d := connectAsLangBot(t, "local")
	d.Create(small)
	expect.Mentions(t, Shell(t, "docker exec langbot_box langbox ps"), "builtin")
	// A second langbox in the container has limits too.
	expect.Mentions(t, Shell(t, "docker exec langbot_box langbox run -- cat /proc/self/cgroup"), "/work/cmd-")
	expect.Mentions(t, Shell(t, "docker exec langbot_box langbox doctor"), "memory, PIDs and CPU are enforced")
	expectLimitsToHold(t, d)
	d.Prints("grep ^Cap /proc/self/status | cut -f2 | sort -u; find /dev -name 'loop*'; find /sys/fs/cgroup -writable", "0000000000000000", small)
	d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
}

func testComposeFiles(t *testing.T) {
	d := connectAsLangBot(t, "local")
	d.Prints(`python -c 'open("/workspace/文件", "w").write("kept")'`, "")
	d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	d.Prints(`python -c 'print(open("/workspace/文件").read())'`, "kept")
	expect.Equal(t, "the file on the host", Shell(t, `cat "$1/文件"`, d.Workspace), "kept")
	expect.Equal(t, "the file in LangBot", Shell(t, `docker exec langbot cat "$1/文件"`, d.Workspace), "kept")
	d.Prints("[[ $BASH_VERSION ]]", "")
	d.StartProcess("p", "cat")
	expect.Equal(t, "the echo", Exchange(t, d.Attach("p"), "{}"), "{}")
	d.Must("box_delete_session", Fields{"session_id": "s"}, nil)

	// The kernel starts with 8 loop devices. The file is larger than the session's memory.
	for i := range 9 {
		d.Prints("df --output=fstype /tmp ~ | xargs", "Type ext4 ext4", Fields{"session_id": fmt.Sprint("disk", i), "network": "on", "memory_mb": 64})
	}
	d.Prints("head -c 300M /dev/zero >/tmp/large", "", Fields{"session_id": "disk8", "network": "on", "memory_mb": 64})
}

func testComposeNetwork(t *testing.T) {
	d := connectAsLangBot(t, "local")
	addresses := strings.Fields(Shell(t, `docker inspect -f '{{range .NetworkSettings.Networks}}{{.IPAddress}} {{.Gateway}}{{end}}' langbot langbot_box`))
	langBot, gateway, own := addresses[0], addresses[1], addresses[2]
	// The host publishes LangBot's port on all of its addresses.
	for target, reason := range map[string]string{
		"langbot:5300":    "container networks",
		langBot + ":5300": "container networks",
		gateway + ":5300": "container networks",
		"172.17.0.1:5300": "private networks",
		own + ":5410":     "the host itself",
	} {
		request := "curl -fsS http://" + target + "/healthz"
		Shell(t, "docker exec langbot_box "+request)
		got := d.Exec(request, Fields{"session_id": "network", "network": "on"})
		if got.ExitCode == 0 || !strings.Contains(got.Stderr, reason) {
			t.Errorf("a request to %s gave %+v, want a refusal that mentions %q", target, got, reason)
		}
	}
}

// Without any one of the container's privileges, a sandbox does not start, or has no cgroup, or has /tmp in memory.
func testComposePrivileges(t *testing.T) {
	for _, removed := range []string{"no line", "cap_add:", "apparmor=", "seccomp=", "systempaths=", "device_cgroup_rules:"} {
		output := compose(t, `grep -v "$1" docker-compose.override.yaml >fewer.yaml
			docker compose -f docker-compose.yaml -f fewer.yaml run --rm -T langbot_box run --state-dir /var/lib/langbox/other --profile network_basic -- \
				sh -c 'grep -q /work/ /proc/self/cgroup && grep -q " /tmp ext4 " /proc/mounts && echo all of it works' 2>&1 || true`, removed)
		t.Logf("without %s\n%s", removed, output)
		expect.Equal(t, "whether a sandbox works without "+removed, strings.HasSuffix(output, "all of it works"), removed == "no line")
	}
}

func testComposeBoxcheck(t *testing.T) {
	if !Exists(Kit("boxcheck")) {
		t.Skip("LANGBOX_TEST_BOXCHECK is not set")
	}
	// A daemon serves one LangBot instance, and boxcheck reads the workspace itself.
	t.Log(compose(t, `docker compose restart langbot_box
		docker compose run --rm -T -v "$1:$1" -e "TMPDIR=$1" -v /share:/share:ro --entrypoint python langbot /share/boxcheck.py`, hostRoot))
}

// The container starts again over its old state: without an init process, with the operator's own file, and after a kill.
func testComposeRestart(t *testing.T) {
	compose(t, `install -m 600 /path/to/langbox/packaging/container/config.yaml langbox.yaml
		echo 'network: {allow: [langbot]}' >>langbox.yaml
		sed -i 's/# - /- /; /init: true/d' docker-compose.override.yaml
		docker compose up -d`)
	awaitHealthy(t)
	connectAsLangBot(t, "local").Prints("curl -fsS http://langbot:5300/healthz", "", Fields{"network": "on"})
	compose(t, "docker compose kill langbot_box; docker compose up -d")
	awaitHealthy(t)
	expectLimitsToHold(t, connectAsLangBot(t, "local"))
	compose(t, "docker compose down")
	expect.Eventually(t, "the loop devices are free", func() bool { return Shell(t, "losetup") == "" })
}

func testComposeWithLangboxOnTheHost(t *testing.T) {
	compose(t, `rm docker-compose.override.yaml; docker compose --profile box up -d; dpkg -i "$1"/deb/*.deb`, Kit(""))
	followManual(t, "LangBot in Compose, langbox on the host")
	expectHookInLangBot(t)
	d := connectAsLangBot(t, "nsjail") // The VM has no sandbox image for containerd.
	expect.Equal(t, "what enforces limits", d.Status().Backend.Cgroups, "systemd scopes")
	expectLimitsToHold(t, d)
	d.StartProcess("p", "cat")
	expect.Equal(t, "the echo", Exchange(t, d.Attach("p"), "{}"), "{}")
	expect.Mentions(t, d.Exec("busybox wget -qO- http://172.17.0.1:5410/healthz", Fields{"session_id": "network", "network": "on"}).Stderr, "the host itself")
}
