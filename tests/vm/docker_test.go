//go:build linux && guest

package vm

import (
	"os"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// TestRealDocker runs in the VM that has dockerd, with its classic image store, and no network.
func TestRealDocker(t *testing.T) {
	needGuest(t)
	expect.Equal(t, "Docker's store", Shell(t, `docker info --format '{{.Driver}}'`), "overlay2")
	c := NewContainerd(t)
	defer c.Destroy()
	s := Setting{Socket: c.Socket, Operator: "containerd: {hosts_dirs: [/proc/self/cwd/certs.d], docker_daemon_json: ''}"}
	s.Prepare(t)
	BlockHub(t, s.Dir)
	d := LaunchDaemon(t, s)
	d.Connect()
	d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir + "/box", "image": "built-here"}}, nil)
	d.AwaitPassedOver("127.0.0.2:1: connect: ")

	expect.NoError(t, os.WriteFile(s.Dir+"/root.tar", ShellOnly(t, TarEntry{Name: "dockers", Content: nil}).Layer, 0o644))
	Shell(t, `docker import --change 'ENV FROM_IMAGE=yes' "$1" built-here && docker tag built-here "$2"`, s.Dir+"/root.tar", box.DefaultImage+"-other")
	d.Prints("test -e /dockers && echo $FROM_IMAGE", "yes", Fields{"image": "built-here"})
	expect.Mentions(t, d.Logged(), "copied from Docker")
	expect.Equal(t, "the images copied", strings.Count(s.Invoke(t, "", "image", "list").Stdout, "docker.io/"), 1)

	Shell(t, `docker rmi built-here "$1"`, box.DefaultImage+"-other")
	d.Prints("test -e /dockers && echo yes", "yes", Fields{"image": "built-here", "session_id": "after docker rmi"})
	d.Stop()
}
