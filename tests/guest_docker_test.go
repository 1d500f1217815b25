//go:build linux && guest

package tests

import (
	"os"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

// TestRealDocker runs in the VM that has dockerd, with its classic image store, and no network.
func TestRealDocker(t *testing.T) {
	needGuest(t)
	expect.Equal(t, "Docker's store", shell(t, `docker info --format '{{.Driver}}'`), "overlay2")
	c := newContainerd(t)
	defer c.destroy()
	s := setting{socket: c.socket, operator: "containerd: {hosts_dirs: [/proc/self/cwd/certs.d], docker_daemon_json: ''}"}
	s.prepare(t)
	blockHub(t, s.dir)
	d := launchDaemon(t, s)
	d.connect()
	d.must("box_init", fields{"local": fields{"host_root": d.dir + "/box", "image": "built-here"}}, nil)
	d.awaitPassedOver("127.0.0.2:1: connect: ")

	expect.NoError(t, os.WriteFile(s.dir+"/root.tar", shellOnly(t, tarEntry{"dockers", nil}).layer, 0o644))
	shell(t, `docker import --change 'ENV FROM_IMAGE=yes' "$1" built-here && docker tag built-here "$2"`, s.dir+"/root.tar", box.DefaultImage+"-other")
	d.prints("test -e /dockers && echo $FROM_IMAGE", "yes", fields{"image": "built-here"})
	expect.Mentions(t, d.log(), "copied from Docker")
	expect.Equal(t, "the images copied", strings.Count(s.invoke(t, "", "image", "list").stdout, "docker.io/"), 1)

	shell(t, `docker rmi built-here "$1"`, box.DefaultImage+"-other")
	d.prints("test -e /dockers && echo yes", "yes", fields{"image": "built-here", "session_id": "after docker rmi"})
	d.stop()
}
