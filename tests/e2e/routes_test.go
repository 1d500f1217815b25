//go:build linux

package e2e

import (
	"bufio"
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// inOwnPIDNamespace reports whether the test sees only its own processes. If it does not, inOwnPIDNamespace
// runs the test again in a new PID namespace, so that langbox cannot find a real LangBot of this machine.
func inOwnPIDNamespace(t *testing.T) bool {
	if os.Getpid() == 1 {
		hideDockerenv(t)
		return true
	}
	output, err := exec.CommandContext(t.Context(), "unshare", "--pid", "--kill-child", "--mount-proc", SuiteProgram(), "-test.run", "^"+t.Name()+"$").CombinedOutput()
	if err != nil {
		t.Errorf("%v\n%s", err, output)
	}
	return false
}

// A userHome is alice's home directory, on a machine with the service. Its package index is a directory of stand-ins for LangBot.
type userHome struct {
	*testing.T
	Site
	dir, wheels string
}

func newUserHome(t *testing.T) *userHome {
	_, site := startService(t, Setting{})
	h := &userHome{t, site, Scratch(t), Scratch(t)}
	expect.NoError(t, os.Chown(h.dir, Alice.UID, Alice.GID))
	// Only the mount namespace of inOwnPIDNamespace has this account.
	Shell(t, `cd "$1"; echo "alice:x:54321:54321::$2:/bin/sh" >passwd; echo members:x:54300:alice >group
		mount --bind passwd /etc/passwd; mount --bind group /etc/group`, Scratch(t), h.dir)
	t.Cleanup(func() { Shell(t, "umount -l /etc/passwd /etc/group") })
	h.Env = append(h.Env, "HOME="+h.dir, "PATH="+h.wheels+"/bin:"+h.dir+"/.local/bin:/usr/sbin:/usr/bin:/bin",
		"UV_OFFLINE=1", "UV_FIND_LINKS="+h.wheels, "UV_PYTHON=/usr/bin/python3", "PIP_NO_INDEX=1", "PIP_FIND_LINKS="+h.wheels)
	h.publish("1")
	return h
}

func (h *userHome) publish(version string) {
	Shell(h, `cp -r testdata/langbot/. "$1"; cd "$1"; info=langbot-$3.dist-info; mkdir $info
		printf 'Metadata-Version: 2.1\nName: langbot\nVersion: %s\n' $3 >$info/METADATA
		printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >$info/WHEEL
		printf '[console_scripts]\nlangbot = langbot.__main__:main\n' >$info/entry_points.txt
		: >$info/RECORD; find * -type f -printf '%p,,\n' >$info/RECORD
		python3 -m zipfile -c "$2/langbot-$3-py3-none-any.whl" *`, Scratch(h), h.wheels, version)
}

func (h *userHome) installUV() {
	Shell(h, `install -D -t "$1/bin" "$2/uv" "$2/uvx"`, h.wheels, UVDir(h.T))
}

func (h *userHome) script(user box.User, script string) *exec.Cmd {
	cmd := Site{Binary: "/bin/sh", Env: append(h.Env, "langbox="+h.Binary)}.Command(user, "-ec", script)
	cmd.Dir = h.dir
	return cmd
}

// do runs a script as alice, and returns its output.
func (h *userHome) do(script string) string {
	h.Helper()
	output, err := h.script(Alice, script).CombinedOutput()
	if err != nil {
		h.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

// start starts the stand-in, and returns its version with its runtime's answer.
func (h *userHome) start(script string) (answer string, stop func()) {
	h.Helper()
	cmd := h.script(Alice, script)
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	cmd.Stderr = h.Output()
	expect.NoError(h, cmp.Or(inErr, outErr))
	expect.NoError(h, cmd.Start())
	answer, err := bufio.NewReader(stdout).ReadString('\n')
	expect.NoError(h, err)
	return answer, func() {
		expect.NoError(h, stdin.Close())
		expect.NoError(h, cmd.Wait())
	}
}

// sudo runs langbox as sudo does for alice.
func (h *userHome) sudo(args ...string) string {
	return Site{Binary: h.Binary, Env: []string{h.Env[0], "SUDO_USER=alice", "LANGBOX_STATE_DIR=" + h.wheels + "/state", "CONTAINERD_ADDRESS=" + h.wheels + "/absent"}}.Says(Superuser, args...)
}

var hookFindings = regexp.MustCompile(`(?m)^\w+ +hook .*$`)

func (h *userHome) doctor() string {
	return strings.Join(hookFindings.FindAllString(h.sudo("doctor"), -1), "\n")
}

// expectSwitched starts LangBot, and expects that it uses langbox and that doctor says so.
func (h *userHome) expectSwitched(script, version string) {
	h.Helper()
	answer, stop := h.start(script)
	defer stop()
	expect.Mentions(h, answer, version+" {", `"engine":"builtin"`)
	expect.Mentions(h, h.doctor(), "ok  ", "LangBot uses langbox")
}

func TestRouteFromUvx(t *testing.T) {
	if UVDir(t); !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	h.installUV()
	expect.Mentions(t, h.sudo("langbot", "install"), "found no LangBot", "uv tool install langbot", "exit status 1")
	expect.Mentions(t, h.doctor(), "info", "found no LangBot")

	answer, stop := h.start("uvx langbot")
	expect.Equal(t, "the first answer", answer, "1 the original\n")
	expect.Mentions(t, h.sudo("langbot", "install"), "Found LangBot", "/.cache/uv/", "uv tool install langbot", "exit status 1")
	expect.Equal(t, "the hooks in the cache", h.do("find . -name langbox.pth"), "")
	expect.Mentions(t, h.doctor(), "warning", "runs from a cache")

	h.do("uv tool install langbot")
	expect.Mentions(t, h.sudo("langbot", "install"), "uv/tools/langbot", "engine builtin", "1. Restart LangBot", `Start it with "langbot"`, "langbox doctor")
	stop()
	h.expectSwitched("langbot", "1")

	h.publish("2")
	h.do("uv tool upgrade langbot")
	h.expectSwitched("langbot", "2")

	_, stop = h.start("langbot")
	h.do("uv tool install --force langbot")
	expect.Mentions(t, h.doctor(), "warning", "the hook was lost")
	stop()
	expect.Mentions(t, h.doctor(), "the hook is missing")

	_, stop = h.start("uvx langbot@latest")
	defer stop()
	expect.Mentions(t, h.doctor(), "runs from a cache")
}

func TestRouteFromPipx(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	h.do("pipx install langbot")
	_, stop := h.start("langbot")
	expect.Mentions(t, h.doctor(), "warning", "the hook is missing")
	h.do(`echo "import os; open('$HOME/ran-as-%d' % os.getuid(), 'w').close()" >"$(find .local -path '*/venvs/*' -name site-packages)/a.pth"`)
	h.doctor()
	expect.Equal(t, "who has run Python for doctor", Shell(t, `find "$1" -name 'ran-as-*'`, h.dir), "")
	expect.Mentions(t, h.sudo("langbot", "install"), "pipx/venvs/langbot", "Restart LangBot")
	expect.Equal(t, "who has run Python", h.do("ls ran-as-*"), fmt.Sprintln("ran-as-"+fmt.Sprint(Alice.UID)))
	expect.Mentions(t, h.doctor(), "warning", "restart LangBot")
	stop()

	h.publish("2")
	h.do("pipx upgrade langbot")
	h.expectSwitched("langbot", "2")
	expect.Mentions(t, h.do("$langbox langbot uninstall"), "Removed")
}

func TestRouteFromACheckoutAndFromPip(t *testing.T) {
	if UVDir(t); !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	h.installUV()
	h.do(`mkdir -p LangBot/src/langbot; cd LangBot; echo 'import langbot.__main__ as m; m.main()' >main.py
		printf '[project]\nname = "checkout"\nversion = "0"\nrequires-python = ">=3.11"\ndependencies = ["langbot"]\n' >pyproject.toml; uv sync`)
	expect.Mentions(t, h.do("$langbox langbot install"), "LangBot/.venv")
	h.expectSwitched("cd LangBot; uv run main.py", "1")
	h.publish("2")
	h.do("cd LangBot; uv sync --upgrade")
	h.expectSwitched("cd LangBot; . .venv/bin/activate; python3 -u main.py", "2")

	// A running LangBot comes before the checkout.
	h.do("python3 -m pip install --user --break-system-packages langbot")
	_, stop := h.start("python3 -m langbot")
	expect.Mentions(t, h.sudo("langbot", "install"), h.dir+"/.local/lib/", "Restart LangBot")
	_, stopSecond := h.start("cd LangBot; .venv/bin/python main.py")
	expect.Mentions(t, h.sudo("langbot", "install"), "more than one LangBot", "/usr/bin/python3", "LangBot/.venv", "exit status 1")
	stop()
	stopSecond()
	h.expectSwitched("langbot", "2")
}

// newVenv installs the stand-in into ~/venv, and returns the command that starts it.
func (h *userHome) newVenv() string {
	h.do("python3 -m venv --without-pip venv; python3 -m zipfile -e $PIP_FIND_LINKS/*.whl venv/lib/*/site-packages; mkdir data")
	return "venv/bin/python -m langbot"
}

func TestDoctorSeesWhatBypassesTheHook(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	langbot := h.newVenv()
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"live":true}`) }))
	defer other.Close()
	ours := LaunchDaemon(t, Setting{Engine: "builtin"}).Address
	for _, c := range []struct{ script, config, install, doctor string }{
		{"DOCKER_ENV=true " + langbot, "", "DOCKER_ENV is true", "DOCKER_ENV is true"},
		{langbot + " --standalone-box", "", "--standalone-box", "--standalone-box"},
		{langbot, "box: {enabled: false}", "box.enabled is false", "box.enabled is false"},
		{langbot, "\ufeffbox:\r\n  runtime:\r\n    endpoint: " + other.URL, "endpoint is set", "which is not langbox"},
		{langbot, "box: {runtime: {endpoint: 'ws://127.0.0.1:1'}}", "endpoint is set", "does not answer"},
		{"BOX__RUNTIME__ENDPOINT=ws://" + ours + " " + langbot, "box: {runtime: {endpoint: ''}}", "endpoint is set", "where langbox answers"},
	} {
		WriteFile(t, h.dir+"/data/config.yaml", c.config)
		_, stop := h.start(c.script)
		expect.Mentions(t, h.sudo("langbot", "install"), "will not start the hook", c.install, "exit status 1")
		expect.Mentions(t, h.doctor(), c.doctor)
		stop()
	}

	// The root of a new mount namespace has the machine's directories, and a /.dockerenv.
	const withDockerenv = `mount -t tmpfs none "$1"; cd "$1"; touch .dockerenv
		for dir in /bin /dev /etc /lib /lib64 /proc /tmp /usr; do [ ! -e $dir ] || mount --mkdir --rbind $dir .$dir; done
		shift; chroot . "$@" 2>&1 || true`
	for _, command := range []string{"langbot install", "--state-dir " + h.wheels + "/state doctor --langbot"} {
		args := append([]string{withDockerenv, "sh", Scratch(t), "env", h.Env[0], h.Binary}, append(strings.Fields(command), h.dir+"/venv")...)
		expect.Mentions(t, Shell(t, `unshare --mount sh -ec "$@"`, args...), "the hook, because /.dockerenv exists")
	}
}

func TestAProcessInAnotherNamespaceIsNotLangBot(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	_, stop := h.start("unshare --user --map-current-user --pid --fork " + h.newVenv())
	defer stop()
	expect.Mentions(t, h.sudo("langbot", "install"), "found no LangBot")
}

func TestAProcessOfRootThatOnlyNamesPythonIsNotLangBot(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	h, dir := newUserHome(t), Scratch(t)
	WriteFile(t, dir+"/bin/langbot", "echo started; read -r line")
	impostor := &exec.Cmd{Path: "/bin/sh", Args: []string{"/usr/bin/python3", dir + "/bin/langbot"}}
	input, err := impostor.StdinPipe()
	expect.NoError(t, err)
	expect.NoError(t, impostor.Start())
	expect.Mentions(t, h.sudo("langbot", "install"), "found no LangBot")
	_, _ = input.Close(), impostor.Wait()
}

func TestRootActsAsTheOwnerOfAnyPartOfTheEnvironment(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	for _, handOver := range []string{"chown -R 54321 lib/*/site-packages", `ln -s /usr/bin/python3 "$2/link"; ln -sf "$2/link" bin/python`} {
		venv, marks := Scratch(t), Scratch(t)
		Shell(t, `python3 -m venv --without-pip "$1"; cd "$1"; chmod 777 "$3"; mkdir "$(echo lib/*/site-packages)/langbot_plugin"
			echo "import os; open('$3/%d' % os.getuid(), 'w').close()" >"$(echo lib/*/site-packages)/a.pth"; `+handOver, venv, h.dir, marks)
		h.sudo("langbot", "install", venv)
		expect.Equal(t, "who has run Python after "+handOver, Shell(t, `ls "$1"`, marks), "54321")
	}
}

func TestTheHookNeedsAnEngineThatWorks(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	h := newUserHome(t)
	h.newVenv()
	h.Env[0] = "LANGBOX_SOCKET=" + h.dir + "/absent"
	h.Env = append(h.Env, withoutLimits(t))
	state := h.dir + "/state"
	expect.NoError(t, os.Mkdir(state, 0o700))
	expect.NoError(t, unix.Mount("tmpfs", state, "tmpfs", syscall.MS_NOEXEC, "mode=700,uid=54321"))
	defer func() { expect.NoError(t, unix.Unmount(state, unix.MNT_DETACH)) }()

	const install = "export CONTAINERD_ADDRESS=$HOME/absent; $langbox langbot install venv || echo failed"
	expect.Mentions(t, h.do("export LANGBOX_STATE_DIR=$HOME/state; "+install), "was not kept", "no engine works", "noexec", "failed")
	expect.Equal(t, "the hooks", h.do("find . -name langbox.pth"), "")
	expect.Mentions(t, h.do(install), "engine builtin")
	WriteFile(t, h.dir+"/data/config.yaml", "box: {backend: docker}")
	expect.Mentions(t, h.do(install), "backend docker cannot be used", "failed")
}
