//go:build linux

package tests

import (
	"bufio"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

func TestLangBot(t *testing.T) {
	checkout := os.Getenv("LANGBOX_TEST_LANGBOT")
	if checkout == "" {
		t.Skip("LANGBOX_TEST_LANGBOT does not name a LangBot checkout")
	}
	s, server := setting{engine: "builtin"}, []string(nil)
	if modules := os.Getenv("LANGBOX_TEST_NODE_MODULES"); modules != "" {
		s.operator = "jail: {read_only_paths: [" + modules + "]}"
		server = []string{modules + "/@modelcontextprotocol/server-filesystem/dist/index.js"}
	}
	d := launchDaemon(t, s)
	script, err := os.ReadFile("testdata/drive_langbot.py")
	expect.NoError(t, err)
	python := cmp.Or(os.Getenv("LANGBOX_TEST_PYTHON"), checkout+"/.venv/bin/python")
	langbot := exec.Command(python, append([]string{"-B", "-c", string(script), "ws://" + d.address, d.dir + "/box"}, server...)...)
	langbot.Dir, langbot.Env = d.dir, []string{"PYTHONPATH=" + checkout + "/src", "LANGBOT_BOX_CONTROL_TOKEN=" + token}
	langbot.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	output, err := langbot.CombinedOutput()
	t.Logf("%s", output)
	expect.NoError(t, err)
	expect.Mentions(t, string(output), "all done")
	expect.Equal(t, "the file written through exec reached the host", exists(d.workspace+"/through-exec/a.txt"), true)
}

func TestLangBotsMCPSessionOutlivesRestarts(t *testing.T) {
	checkout, modules := os.Getenv("LANGBOX_TEST_LANGBOT"), os.Getenv("LANGBOX_TEST_NODE_MODULES")
	if checkout == "" || modules == "" {
		t.Skip("LANGBOX_TEST_LANGBOT and LANGBOX_TEST_NODE_MODULES do not name a LangBot checkout and an MCP server")
	}
	port := []string{"--ws-control-port", "54101"}
	d := launchDaemon(t, setting{engine: "builtin", operator: "jail: {read_only_paths: [" + modules + "]}"}, port...)
	checks, _, _ := strings.Cut(shell(t, "cat testdata/drive_langbot.py"), "async def main")
	langbot := exec.Command(cmp.Or(os.Getenv("LANGBOX_TEST_PYTHON"), checkout+"/.venv/bin/python"), "-B", "-c", checks+shell(t, "cat testdata/drive_langbot_restart.py"),
		"ws://"+d.address, d.dir+"/box", modules+"/@modelcontextprotocol/server-filesystem/dist/index.js")
	langbot.Dir, langbot.Env = d.dir, []string{"PYTHONPATH=" + checkout + "/src", "LANGBOT_BOX_CONTROL_TOKEN=" + token}
	var complaints strings.Builder
	langbot.Stderr = &complaints
	in, inErr := langbot.StdinPipe()
	out, outErr := langbot.StdoutPipe()
	expect.NoError(t, cmp.Or(inErr, outErr, langbot.Start()))
	signals, last := []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}, ""
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if last = lines.Text(); last == "restart" {
			d.end(signals[0])
			d, signals = launchDaemon(t, d.setting, port...), signals[1:]
			fmt.Fprintln(in)
		}
	}
	if err := langbot.Wait(); err != nil || last != "all done" {
		t.Errorf("%v\n%s", err, &complaints)
	}
}
