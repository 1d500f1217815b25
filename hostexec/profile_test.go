package hostexec

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

func TestTheLoginScriptReadsBothProfilesWithoutRunningID(t *testing.T) {
	if shell, _ := os.Readlink("/bin/sh"); shell != "dash" || os.Geteuid() != 0 {
		t.Skip("this needs dash as sh, and root")
	}
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(dir+"/.profile", []byte("echo own\n"), 0o644))
	login, err := writeLogin(dir, `if [ "$(id -u)" -eq 0 ]; then echo root; else echo user; fi; return; echo never`)
	expect.NoError(t, err)
	expect.NoError(t, errors.Join(os.Chmod(filepath.Dir(dir), 0o755), os.Chmod(dir, 0o755)))
	for uid, name := range map[uint32]string{0: "root", 54321: "user"} { // as after su
		cmd := exec.CommandContext(t.Context(), "/bin/sh", "-c", ". "+login+"; echo $1", "sh", "argument")
		cmd.Env, cmd.Dir = []string{"HOME=" + dir, "PATH=/no/programs"}, "/"
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid}}
		output, err := cmd.CombinedOutput()
		expect.NoError(t, err)
		expect.Equal(t, "the output", string(output), name+"\nown\nargument\n")
	}

	login, err = writeLogin(dir, "PATH=/bin\n")
	expect.NoError(t, err)
	expect.Equal(t, "the script for a profile with nothing to remove", login, "")
}
