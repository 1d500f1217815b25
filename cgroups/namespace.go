//go:build linux

package cgroups

import (
	"errors"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/proc"
)

// daemonGroup is the child that the daemon moves to, so that its own cgroup can have controlled children.
const daemonGroup = "daemon"

// evacuateTimeout bounds the race with processes that enter a container, such as its health check.
const evacuateTimeout = 10 * time.Second

// namespaceRoot returns the v2 cgroup of the container that this process runs in. It returns nil unless
// that cgroup is the root of a cgroup namespace, and this process is in it or in its [daemonGroup].
func namespaceRoot() group {
	all, _ := memberships(os.Getpid()) // the caller has just read them
	for _, own := range all {
		if !own.V2 || own.name != "/" && own.name != "/"+daemonGroup {
			continue
		}
		own.Path = strings.TrimSuffix(own.Path, own.name)
		if unix.Access(own.Path+"/cgroup.type", unix.F_OK) == nil { // the machine's root has no type
			own.Controllers = own.available()
			return group{own.withUsableCPU()}
		}
	}
	return nil
}

// evacuate moves all of a container's processes from g to its [daemonGroup], and delegates g's controllers.
// From then on, runc and crun start `docker exec` and health checks in the cgroup of the container's first process.
func (g group) evacuate() (err error) {
	daemon := g.child(daemonGroup)
	if err := os.MkdirAll(daemon[0].Path, 0o755); err != nil {
		return err
	}
	proc.Await(evacuateTimeout, func() bool {
		for _, pid := range g.PIDs() {
			_ = daemon.adopt(pid) // if a process stays, delegate fails
		}
		err = g.delegate()
		return !errors.Is(err, unix.EBUSY)
	})
	return err
}
