//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// loopDevices counts the loop devices whose file is in the daemon's state directory.
func loopDevices(d *Daemon) (count int) {
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.Contains(string(file), d.Dir) {
			count++
		}
	}
	return count
}

func TestATemporaryFileCanBeLargerThanMemory(t *testing.T) {
	ForEach(t, Engines[:3], func(t *testing.T, s Setting) {
		StartDaemon(t, s).Prints(Fills("/tmp/big")+"; "+Fills("$HOME/big"), "64\n64", Fields{"memory_mb": 48})
	})
}

func TestNoImageIsUsedTwice(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin", Operator: "storage: {scratch_mb: 24}"})
	const look = `find /tmp ~ -mindepth 1 | sort; stat -c %a /tmp ~; stat -f -c '%a %d' /tmp`
	spec := Fields{"host_path": nil} // HOME is then in the image too.
	fresh := d.Exec(look, spec).Stdout
	for range 4 {
		d.Prints(`echo secret | tee /tmp/a >~/.profile; mkdir -m 0 /tmp/closed; chmod 700 /tmp ~`, "", spec)
		Shell(t, `touch -c -d @1 "$1"/*.bounded/ballast`, d.SandboxDir(d.Create(spec))) // it would outlast an emptied image
		d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
		d.Prints(look, fresh, spec)
		changed := Shell(t, `stat -c %Y "$1"/*.bounded/ballast`, d.SandboxDir(d.Create(spec)))
		expect.Equal(t, "the image has the mark", changed == "1", false)
	}
}

func TestAnImageEndsWithItsSession(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.Prints("true", "")
	expect.Equal(t, "the loop devices", loopDevices(d), 1)
	d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	expect.Eventually(t, "the loop device is free", func() bool { return loopDevices(d) == 0 })
}
