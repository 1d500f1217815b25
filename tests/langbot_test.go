//go:build linux

package tests

import (
	"cmp"
	"os"
	"os/exec"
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
