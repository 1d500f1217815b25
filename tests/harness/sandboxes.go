//go:build linux

package harness

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"langbox/internal/expect"
)

// AwaitSpare asks for two sessions of a shape, and returns the id of the spare that follows.
func (d *Daemon) AwaitSpare(more ...Fields) string {
	d.Helper()
	used := []string{d.Create(append(more, Fields{"session_id": "first"})...), d.Create(append(more, Fields{"session_id": "second"})...)}
	expect.Eventually(d, "a spare is ready", func() bool { return d.Status().Spares == 1 })
	spares := slices.DeleteFunc(d.Sandboxes(), func(id string) bool { return slices.Contains(used, id) })
	if len(spares) != 1 {
		d.Fatalf("the sandboxes without a session: %q", spares)
	}
	return spares[0]
}

func (d *Daemon) Sandboxes() (ids []string) {
	sockets, _ := filepath.Glob(d.Dir + "/state/runs/*/*/agent.sock")
	for _, socket := range sockets {
		if dir := filepath.Dir(socket); !Exists(dir + "/keeper") {
			ids = append(ids, filepath.Base(dir))
		}
	}
	return ids
}

// AwaitSelfTest asks again, because two pods on an emulated node can take longer than one call may.
func (d *Daemon) AwaitSelfTest() {
	var got Status
	for deadline := time.Now().Add(4 * expect.Timeout); time.Now().Before(deadline); time.Sleep(time.Second) {
		if got = (Status{}); d.Call("box_status", Fields{}, &got) == nil && !strings.Contains(got.Error, "have not finished") {
			break
		}
	}
	expect.Equal(d, "the backend", []string{got.Backend.Name, got.Backend.Engine}, []string{"docker", "kubernetes"})
}

// Notes returns the lines that langbox has added to a command's stderr.
func (d *Daemon) Notes(cmd string, more ...Fields) (notes string) {
	d.Helper()
	for line := range strings.Lines(d.Exec(cmd, more...).Stderr) {
		if strings.HasPrefix(line, "[langbox]") {
			notes += line
		}
	}
	return notes
}
