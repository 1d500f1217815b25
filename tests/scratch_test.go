//go:build linux

package tests

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/internal/expect"
)

// spareImages counts the daemon's descriptors of detached mounts.
func (d *daemon) spareImages() (count int) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", d.process.Process.Pid))
	for _, link := range links {
		if target, _ := os.Readlink(link); target == "/" && exists(link+"/ballast") {
			count++
		}
	}
	return count
}

// loopDevices counts the loop devices whose file is in the daemon's state directory.
func (d *daemon) loopDevices() (count int) {
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.Contains(string(file), d.dir) {
			count++
		}
	}
	return count
}

func TestATemporaryFileCanBeLargerThanMemory(t *testing.T) {
	forEach(t, engines[:3], func(t *testing.T, s setting) {
		startDaemon(t, s).prints(fills("/tmp/big")+"; "+fills("$HOME/big"), "64\n64", fields{"memory_mb": 48})
	})
}

func TestNoImageIsUsedTwice(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin", operator: "storage: {scratch_mb: 24}"})
	const look = `find /tmp ~ -mindepth 1 | sort; stat -c %a /tmp ~; stat -f -c '%a %d' /tmp`
	fresh := d.exec(look).Stdout
	expect.Eventually(t, "the spares are ready", func() bool { return d.spareImages() == 8 })
	for range 4 {
		d.prints(`echo secret | tee /tmp/a >~/.profile; mkdir -m 0 /tmp/closed; chmod 700 /tmp ~`, "")
		shell(t, `touch -c -d @1 "$1"/*.bounded/ballast`, d.sandboxDir(d.create())) // a mark that would outlast an emptied image
		d.must("box_delete_session", fields{"session_id": "s"}, nil)
		d.prints(look, fresh)
		expect.Equal(t, "the image has the mark", shell(t, `stat -c %Y "$1"/*.bounded/ballast`, d.sandboxDir(d.create())) == "1", false)
	}
}

func TestSpareImagesEndWithAKilledDaemon(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	d.prints("true", "")
	d.must("box_delete_session", fields{"session_id": "s"}, nil)
	expect.Eventually(t, "the spares are ready", func() bool { return d.spareImages() >= 8 && d.loopDevices() >= 8 })
	d.kill()
	expect.Eventually(t, "the loop devices are free", func() bool { return d.loopDevices() == 0 })
}
