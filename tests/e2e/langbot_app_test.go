//go:build linux

package e2e

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// A langBot is the whole LangBot application, run by the user alice.
type langBot struct {
	*LangBot
	dir     string
	process *exec.Cmd
}

// newLangBot makes LangBot's directory.
// Its virtual environment sees the checkout's packages, so a hook leaves the checkout unchanged.
func newLangBot(t *testing.T, checkout string) *langBot {
	l := &langBot{LangBot: &LangBot{T: t}, dir: Scratch(t)}
	python := cmp.Or(os.Getenv("LANGBOX_TEST_PYTHON"), checkout+"/.venv/bin/python")
	Shell(t, `"$1" -m venv --without-pip "$2/.venv"
		"$1" -c 'import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))' \
			>"$(echo "$2"/.venv/lib/*/site-packages)/a.pth"
		cp "$3/main.py" "$2"; chown -hR "$4" "$2"`,
		python, l.dir, checkout, fmt.Sprintf("%d:%d", Alice.UID, Alice.GID))
	return l
}

// hideDockerenv covers /.dockerenv with a dangling link, in the tests' own mount namespace.
// If LangBot sees that file, it expects the containers of its Compose file.
func hideDockerenv(t *testing.T) {
	const marker = "/.dockerenv"
	if !Exists(marker) {
		return
	}
	link := Scratch(t) + "/link"
	expect.NoError(t, os.Symlink("absent", link))
	tree, err := unix.OpenTree(unix.AT_FDCWD, link, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_SYMLINK_NOFOLLOW)
	expect.NoError(t, err)
	defer unix.Close(tree)
	expect.NoError(t, unix.MoveMount(tree, "", unix.AT_FDCWD, marker, unix.MOVE_MOUNT_F_EMPTY_PATH))
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(marker, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)) })
}

// start runs LangBot, and sets it up.
func (l *langBot) start(env ...string) {
	l.launch(env...)
	l.LangBot = SetUpLangBot(l.T, "127.0.0.1")
}

// stop is LangBot's orderly exit, up to the end of its children. After that, it may wait for the open chats for ever.
func (l *langBot) stop() {
	expect.NoError(l, l.process.Process.Signal(syscall.SIGTERM))
	expect.Eventually(l, "LangBot has ended its children", func() bool {
		return Shell(l, `sleep 0.5; cat /proc/"$1"/task/*/children || true`, fmt.Sprint(l.process.Process.Pid)) == ""
	})
	_, _ = l.process.Process.Kill(), l.process.Wait() // it may have stopped already
}

// restart stops LangBot, calls between, and opens a new chat with the next LangBot.
func (l *langBot) restart(env []string, between func()) {
	l.stop()
	between()
	l.launch(env...)
	l.LangBot = l.NewChat(ChatScope)
}

// replaceService starts a daemon on the socket of one that has ended.
func replaceService(t *testing.T, s Setting, site Site) *Daemon {
	socket := box.Getenv(site.Env, "LANGBOX_SOCKET")
	d := LaunchDaemon(t, s, "--socket", socket)
	expect.NoError(t, os.Chown(socket, -1, MemberGroup))
	return d
}

func (l *langBot) launch(env ...string) {
	l.process = Site{Binary: l.dir + "/.venv/bin/python", Env: append(env,
		"HOME="+l.dir, "LANGBOT_DATA_ROOT="+l.dir+"/data", "PYTHONUNBUFFERED=1", "LITELLM_LOCAL_MODEL_COST_MAP=True",
		"SPACE__DISABLE_TELEMETRY=true", "SPACE__DISABLE_MODELS_SERVICE=true",
	)}.Command(Alice, "main.py")
	log, err := os.OpenFile(l.dir+"/log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	expect.NoError(l, err)
	defer log.Close()
	l.process.Dir, l.process.Stdout, l.process.Stderr = l.dir, log, log
	l.process.SysProcAttr.Unshareflags, l.process.SysProcAttr.Setpgid = unix.CLONE_NEWNS, true
	expect.NoError(l, l.process.Start())
	process := l.process
	l.Cleanup(func() {
		_, _ = syscall.Kill(-process.Process.Pid, syscall.SIGKILL), process.Wait() // it may have stopped already
		if l.Failed() && process == l.process {
			l.Logf("LangBot's log:\n%s", l.log())
		}
	})
	expect.Eventually(l, "LangBot listens", func() bool {
		conn, err := net.Dial("tcp", LangBotAddress)
		return err == nil && conn.Close() == nil
	})
}

func (l *langBot) log() string {
	text, _ := os.ReadFile(l.dir + "/log")
	return string(text)
}
