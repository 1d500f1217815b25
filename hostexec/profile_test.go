package hostexec

import (
	"os"
	"os/exec"
	"testing"

	"langbox/internal/expect"
)

func TestTheLoginScriptReadsBothProfilesWithoutRunningID(t *testing.T) {
	if shell, _ := os.Readlink("/bin/sh"); shell != "dash" {
		t.Skip("sh is not dash")
	}
	dir := t.TempDir()
	expect.NoError(t, os.WriteFile(dir+"/.profile", []byte("echo own\n"), 0o600))
	login, err := writeLogin(dir, "if [ \"$(id -u)\" -eq 7 ]; then echo system; fi\nreturn\necho never\n", 7)
	expect.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), "/bin/sh", "-c", ". "+login+"; echo $1", "sh", "argument")
	cmd.Env = []string{"HOME=" + dir, "PATH=/no/programs"}
	output, err := cmd.CombinedOutput()
	expect.NoError(t, err)
	expect.Equal(t, "the output", string(output), "system\nown\nargument\n")

	login, err = writeLogin(dir, "PATH=/bin\n", 7)
	expect.NoError(t, err)
	expect.Equal(t, "the script for a profile with nothing to remove", login, "")
}
