//go:build linux

package e2e

import (
	"os"
	"testing"

	"langbox/daemon/service"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestHook(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	_, site := startService(t, Setting{})
	home := Scratch(t)
	bot := home + "/Lang Bot"
	site.Binary = home + `/it's a "名"\/langbox`
	packages := Shell(t, `python3 -m venv --without-pip "$1/.venv"; install -D "$2" "$3"; echo "$1"/.venv/lib/*/site-packages`, bot, Kit("langbox"), site.Binary)
	expect.Mentions(t, site.Says(Superuser, "langbot", "install", bot), "langbot_plugin is not installed")
	expect.Mentions(t, site.Says(Superuser, "langbot", "install", home), "has no .venv")

	// These files stand in for the SDK, and record which users run Python.
	WriteFile(t, packages+"/langbot_plugin/cli/__init__.py", "if __name__ == '__main__': print('the original')")
	WriteFile(t, packages+"/a.pth", "import os, sys; open(sys.prefix + '/ran-as-%d' % os.getuid(), 'w').close()\n")
	Shell(t, `chown -hR 54321:54300 "$1"`, bot)
	child := func(args ...string) string {
		python := site
		python.Binary = bot + "/.venv/bin/python"
		return python.Says(Alice, append([]string{"-m", "langbot_plugin.cli.__init__"}, args...)...)
	}
	examine := func() string {
		return site.Says(Alice, "--state-dir", bot+"/state", "doctor", "--langbot", bot+"/.venv")
	}

	for range 2 {
		expect.Mentions(t, site.Says(Superuser, "langbot", "install", bot), "Restart LangBot")
	}
	expect.Equal(t, "the hook's lines and owner", Shell(t, `wc -l <"$1"; stat -c %u "$1"`, packages+"/langbox.pth"), "1\n54321")
	expect.Equal(t, "root has run the user's code", Exists(bot+"/.venv/ran-as-0"), false)
	expect.Mentions(t, child("box", "-s", "--help"), "langbox stdio")
	expect.Equal(t, "the plugin runtime", child("rt", "-s"), "the original\n")
	expect.Mentions(t, examine(), "LangBot starts /")

	expect.NoError(t, os.Rename(site.Binary, site.Binary+".away"))
	expect.Equal(t, "the child with langbox gone", child("box", "-s"), "the original\n")
	expect.NoError(t, os.Rename(site.Binary+".away", site.Binary))
	expect.Mentions(t, site.Says(Alice, "langbot", "uninstall", bot+"/.venv/bin/python"), "Removed")
	expect.Equal(t, "the child", child("box", "-s"), "the original\n")
	expect.Mentions(t, examine(), "langbox langbot install")

	outsider := Alice
	outsider.Groups = nil
	expect.Mentions(t, site.Says(outsider, "langbot", "install", bot), "was not kept", "usermod")
	expect.Equal(t, "a hook that failed is there", Exists(packages+"/langbox.pth"), false)
}

func TestRootAddsLangBotsUserToTheGroup(t *testing.T) {
	if !inOwnPIDNamespace(t) {
		return
	}
	d, bot := LaunchDaemon(t, Setting{Engine: "builtin"}, "--socket", service.SystemSocket), Scratch(t) // /run is the tests' own
	expect.NoError(t, os.Chown(service.SystemSocket, -1, MemberGroup))
	Shell(t, `python3 -m venv --without-pip "$1"; cd "$1"/lib/*/site-packages; mkdir langbot_plugin; chown -hR 54321 "$1"`, bot)
	// The accounts are in an /etc that only this script sees.
	const script = `mount -t tmpfs none "$1"; mkdir "$1/upper" "$1/work"
		mount -t overlay -o "lowerdir=/etc,upperdir=$1/upper,workdir=$1/work" none /etc
		echo bot:x:54321:54321::/:/bin/sh >>/etc/passwd; sed -i /^langbox:/d /etc/group; echo langbox:x:54300: >>/etc/group
		langbox langbot install "$2"; grep ^langbox: /etc/group`
	expect.Mentions(t, Shell(t, `unshare --mount sh -ec "$1" sh "$2" "$3"`, script, Scratch(t), bot), "Added bot", "Restart LangBot", "langbox:x:54300:bot")
	expect.Mentions(t, d.Logged(), `msg="bridge opened" uid=54321`)
}

func TestMakeInstallFromAClone(t *testing.T) {
	dir := Scratch(t)
	Shell(t, `PATH=${LANGBOX_TEST_GO%/*}:$PATH
		git -c safe.directory='*' clone -q "file://$(cd ../.. && pwd)" "$1/clone"
		make -s -C "$1/clone" install PREFIX="$1/my prefix"
		rm -rf "$1/clone"`, dir)
	prefix := dir + "/my prefix"
	installed := Site{Binary: prefix + "/bin/langbox", Env: []string{"LANGBOX_STATE_DIR=" + dir + "/state", "CONTAINERD_ADDRESS=" + dir + "/absent"}}
	expect.Mentions(t, installed.Says(Superuser, "run", "--", "whoami"), "sandbox\n")
	expect.Mentions(t, Shell(t, `cat "$1/lib/systemd/system/langbox.service"`, prefix), `ExecStart="`+installed.Binary+`" serve`)
	expect.Mentions(t, Shell(t, `cat "$1/share/man/man1/langbox.1"`, prefix), "langbox langbot install [PATH]", `\-\-ws\-control\-port`)
	for typed, want := range map[string]string{"langbot un": "uninstall", "ps --j": "--json", "--log-level debug st": "stdio"} {
		const script = `PATH=$0/bin:$PATH; . /usr/share/bash-completion/bash_completion; . "$0/share/bash-completion/completions/langbox"
			COMP_WORDS=(langbox "$@") COMP_CWORD=$# COMP_LINE="langbox $*"; COMP_POINT=${#COMP_LINE}
			$(complete -p langbox | sed 's/.* -F //'); echo "${COMPREPLY[*]}"`
		expect.Equal(t, "the completion of "+typed, Shell(t, `bash -c "$1" "$2" $3`, script, prefix, typed), want)
	}
}

func TestDoctorFailsWhileChatsShare(t *testing.T) {
	d, site := startService(t, Setting{})
	b := site.StartBot(t, Alice, "nsjail")
	connect := func(hook any) string {
		config := Fields{"enabled": true, "local": Fields{"host_root": "./data/box"}}
		if hook != nil {
			config["langbox_hook"] = hook
		}
		b.Must("box_init", config, nil)
		return chatFindings(t, site)
	}
	expect.Mentions(t, connect("A.b"), "error", `"A.b"`, "share their files", "exit status 1")
	expect.Equal(t, "the findings with the hook", connect(""), "")
	expect.Mentions(t, connect(nil), "without this version's hook", "exit status 1")
	expect.Mentions(t, d.Logged(), "chats are not kept apart")
}
