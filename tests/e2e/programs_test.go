//go:build linux

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// A program is a piece of an agent's ordinary work, and what it prints.
type program struct{ name, script, want string }

// everywhere needs only what the small test image has.
var everywhere = []program{
	{"node's limits", `node -p 'const mb = n => n / 2**20; [mb(process.constrainedMemory()), os.availableParallelism(), mb(v8.getHeapStatistics().heap_size_limit) <= 512].join()'`, "512,1,true"},
	{"pip into a virtual environment", `python3 -m venv --without-pip --system-site-packages /tmp/v && /tmp/v/bin/python -m pip install -q greet && /tmp/v/bin/greet`, "hello from pip"},
}

// inAJail install into HOME with no options.
var inAJail = []program{
	{"npx", `npx -y hello`, "hello from npm"},
	{"pip install", `pip install -q greet && greet && python3 -c 'import greet; print(greet.__file__[:20])'`, "hello from pip\n/home/sandbox/.local"},
	{"npm install -g", `npm install -g hello >&2 && hello && command -v hello`, "hello from npm\n/home/sandbox/.local/bin/hello"},
}

var tools = []program{
	{"git clone", `git clone -q "$MIRROR/repo.git" && cat repo/README`, "cloned"},
	{"a compiler", `echo 'int main() { return puts("built") < 0; }' >m.c && make -s -j"$(nproc)" CFLAGS='-include stdio.h' m && ./m`, "built"},
}

// manyThreads is the one program that needs more than the default limits. It starts over 128 threads, even on one CPU.
const manyThreads = "chromium"

var large = []program{
	{manyThreads, `echo '<meta charset=utf-8><body><script>document.write("你好" + 6 * 7)</script>' >p.html
		browse() {
			chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
				--disable-component-update --disable-sync "$@" "file://$PWD/p.html"
		}
		browse --dump-dom | grep -o 你好42 && browse --screenshot=p.png >&2 && head -c 4 p.png | tail -c 3`, "你好42\nPNG"},
	{"libreoffice and ghostscript", `echo '<meta charset=utf-8><p>report 报告' >d.html
		soffice --headless --convert-to 'docx:MS Word 2007 XML' d.html >&2 && soffice --headless --convert-to pdf d.docx >&2 &&
		gs -q -dBATCH -dNOPAUSE -sDEVICE=txtwrite -o - d.pdf | tr -d ' \r\n'`, "report报告"},
	{"ghostscript's CMaps", `gs -q -dBATCH -dNODISPLAY -c '/UniGB-UTF16-H /CMap findresource /CMapName get =='`, "/UniGB-UTF16-H"},
	{"ffmpeg", `ffmpeg -v error -f lavfi -i testsrc=d=1:r=10 -vf drawtext=text=x v.mp4 && ffprobe -v error -show_entries stream=codec_name,nb_frames -of csv=p=0 v.mp4`, "h264,10"},
	{"pandas and matplotlib", `python3 - <<'PY'
import os, warnings, numpy, pandas, matplotlib.pyplot as plt
numpy.ones((300, 300)) @ numpy.ones((300, 300))
print(len(os.listdir('/proc/self/task')), 'thread', 'openblas' in open('/proc/self/maps').read())
warnings.filterwarnings('error', 'Glyph')
plt.rcParams['font.family'] = 'WenQuanYi Micro Hei'
pandas.DataFrame({'销量': [1, 2]}).plot(title='销售报告').figure.savefig('c.png')
print(open('c.png', 'rb').read(4)[1:].decode())
PY`, "1 thread True\nPNG"},
	{"uvx", `uvx -q greet`, "hello from pip"},
	{"maven", `mvn -B -v | grep -o 'Apache Maven'`, "Apache Maven"},
	{"the JVM's limits", `java -XX:+PrintFlagsFinal -version 2>&1 | awk '$2 == "MaxHeapSize" { print $4 / 2^20 }'
		java -XshowSettings:system -version 2>&1 | grep -oE '(CPU Count|Memory Limit): .*'`, "128\nCPU Count: 1\nMemory Limit: 512.00M"},
	{"go", `echo 'package main; import "runtime"; func main() { println(runtime.GOMAXPROCS(0)) }' >m.go && go run m.go 2>&1`, "1"},
}

// serveMirror serves a package for pip, a package for npm, a git repository and the apt repository, on loopback.
// It returns the operator's file that opens the port, and the fields of a session that uses the mirror.
func serveMirror(t *testing.T) (operator string, session Fields) {
	dir := Scratch(t)
	server := httptest.NewServer(http.FileServer(http.Dir(dir)))
	t.Cleanup(server.Close)
	const info = "wheel/greet-1.dist-info/"
	for name, content := range map[string]string{
		"wheel/greet.py":          "def main(): print('hello from pip')",
		info + "METADATA":         "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
		info + "WHEEL":            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		info + "entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
		info + "RECORD":           "",
		"package/package.json":    `{"name": "hello", "version": "1.0.0", "bin": {"hello": "hello.js"}}`,
		"package/hello.js":        "#!/usr/bin/env node\nconsole.log('hello from npm')",
		"npm/hello": `{"name": "hello", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
			{"name": "hello", "version": "1.0.0", "bin": {"hello": "hello.js"}, "dist": {"tarball": "` + server.URL + `/hello.tgz"}}}}`,
		"repo/README": "cloned",
	} {
		WriteFile(t, filepath.Join(dir, name), content)
	}
	Shell(t, `cd "$1"; ln -s "$2" debs; tar czf hello.tgz package
		mkdir -p simple/greet; (cd wheel; python3 -m zipfile -c ../simple/greet/greet-1-py3-none-any.whl *)
		cd repo; git init -q; git add .; git -c user.name=t -c user.email=t@example.org commit -qm first
		git update-server-info; mv .git ../repo.git`, dir, Kit("debs"))
	return fmt.Sprintf("network: {host_ports: [%d], allow: ['mirror.invalid']}", server.Listener.Addr().(*net.TCPAddr).Port), Fields{"network": "on", "env": Fields{
		"MIRROR": server.URL, "PIP_INDEX_URL": server.URL + "/simple", "UV_DEFAULT_INDEX": server.URL + "/simple", "PIP_DISABLE_PIP_VERSION_CHECK": "1",
		"npm_config_registry": server.URL + "/npm", "npm_config_audit": "false", "npm_config_update_notifier": "false",
	}}
}

// runPrograms runs each program in a new session with the default limits.
func runPrograms(t *testing.T, s Setting, lists ...[]program) {
	var online Fields
	s.Operator, online = serveMirror(t)
	d := StartDaemon(t, s)
	for _, list := range lists {
		for _, p := range list {
			t.Run(p.name, func(t *testing.T) {
				d := *d
				d.TB = t
				defer d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
				session := Fields{}
				if p.name == manyThreads {
					session["pids_limit"] = 256
				} else if strings.Contains(p.script, "MIRROR") || strings.HasPrefix(p.want, "hello from") {
					session = online
				}
				if got := d.Exec(p.script, session); got.ExitCode != 0 || got.Stdout != p.want {
					t.Errorf("got %+v, want %q", got, p.want)
				}
			})
		}
	}
}

func TestOrdinaryPrograms(t *testing.T) {
	t.Run("builtin", func(t *testing.T) { runPrograms(t, Setting{Engine: "builtin"}, everywhere, inAJail, tools) })
	t.Run("in memory", func(t *testing.T) { runPrograms(t, Setting{Engine: "builtin", Daemon: &Stranger}, inAJail[:2]) })
	t.Run("containerd", func(t *testing.T) { runPrograms(t, Setting{Engine: "containerd"}, everywhere) })
}

func TestAptInstallsPackagesThatSetSetIDBits(t *testing.T) {
	ForEach(t, containers, func(t *testing.T, s Setting) {
		var online Fields
		s.Operator, online = serveMirror(t)
		d := StartDaemon(t, s)
		d.Prints(`set -e; rm -rf /etc/apt/sources.list.d /etc/apt/apt.conf.d/*prox*; echo "deb [trusted=yes] $MIRROR/debs ./" >/etc/apt/sources.list
			apt-get update -qq >&2; DEBIAN_FRONTEND=noninteractive apt-get install -qqy fontconfig openssh-client >&2
			fc-match -f '%{family}\n' sans; ssh -V 2>&1 | cut -c1-7; stat -c %a /usr/local/share/fonts /usr/bin/ssh-agent /usr/lib/openssh/ssh-keysign
			find / -xdev -type f -perm /6000`, "DejaVu Sans\nOpenSSH\n2775\n755\n755", online, Fields{"read_only_rootfs": false})
	})
}

// TestLargePrograms uses one tree of Debian as the jail's host, and as the only layer of the container's image.
func TestLargePrograms(t *testing.T) {
	tree := os.Getenv("LANGBOX_TEST_PROGRAMS")
	if tree == "" {
		t.Skip("run `make test-programs`")
	}
	ForEach(t, Engines[:2], func(t *testing.T, s Setting) {
		usr := tree + "/usr"
		if s.Engine == "nsjail" {
			NeedNsjail(t)
			libraries := Scratch(t)
			Shell(t, `install -D -t "$1/lib" $(ldd "$2" | awk '$3 ~ "^/" { print $3 }')`, libraries, Kit("nsjail"))
			usr = Scratch(t)
			mountOver(t, usr, "-t", "overlay", "-o", "lowerdir="+tree+"/usr:"+libraries, "overlay")
		}
		s.Wrapper = []string{"unshare", "-m", "sh", "-ec", `for dir in etc var/lib var/cache; do mount -n --bind -o ro "$0/$dir" /$dir; done
			mount -n --bind -o ro "$1" /usr; shift; exec "$@"`, tree, usr}
		runPrograms(t, s, everywhere, inAJail, tools, large)
	})
	t.Run("containerd", func(t *testing.T) {
		c := NewContainerd(t)
		t.Cleanup(c.Destroy)
		c.Load(t, ShellOnly(t).DockerArchive(t, box.DefaultImage))
		layers, _ := filepath.Glob(c.Dir + "/root/*.overlayfs/snapshots/*/fs")
		expect.Equal(t, "the unpacked layers", len(layers), 1)
		mountOver(t, layers[0], "--bind", "-o", "ro", tree)
		runPrograms(t, Setting{Engine: "containerd", Socket: c.Socket}, everywhere, inAJail[:1], tools, large)
	})
}

func TestDoctorNamesThePathThatAProgramLinksTo(t *testing.T) {
	mountOver(t, "/usr/local", "--bind", Scratch(t))
	mountOver(t, "/var/cache", "--bind", Scratch(t))
	WriteFile(t, "/var/cache/tool/data/table", "found")
	expect.NoError(t, os.Symlink("/var/cache/tool/data", "/usr/local/tool"))
	const finding = "/var/cache/tool (for /usr/local/tool)"
	for operator, named := range map[string]bool{"": true, "jail: {read_only_paths: [/var/cache/tool]}": false} {
		d := StartDaemon(t, Setting{Engine: "builtin", Operator: operator})
		report, err := d.Command("doctor").Output()
		expect.NoError(t, err)
		expect.Equal(t, "doctor names the path", strings.Contains(string(report), finding), named)
		expect.Equal(t, "a jail reads the file", d.Exec("cat /usr/local/tool/table").Stdout == "found", !named)
	}
}
