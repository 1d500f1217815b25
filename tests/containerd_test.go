//go:build linux

package tests

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

var containers = []setting{{engine: "containerd"}, {engine: "containerd", owner: &stranger}}

// readLimit prints a limit of the session's work/ cgroup, from outside.
func readLimit(t *testing.T, sandbox, file string) string {
	return shell(t, `name=$1; shift; for dir; do cat "$dir/work/$name" 2>/dev/null || true; done`, append([]string{file}, cgroupsOf(t, sandbox)...)...)
}

func TestProfilesAreInForceInAContainer(t *testing.T) {
	d := startDaemon(t, setting{engine: "containerd"})
	for _, profile := range box.Profiles() {
		limits := profile.Limits
		spec := fields{
			"session_id": profile.Name, "network": profile.Network, "host_path_mode": profile.WorkspaceMode,
			"cpus": limits.CPUs, "memory_mb": limits.MemoryMB, "pids_limit": limits.PIDs, "read_only_rootfs": profile.ReadOnlyRoot,
		}
		root, capabilities := "rw", "00000000000000eb"
		if profile.ReadOnlyRoot {
			root, capabilities = "ro", "0000000000000000"
		}
		access := `awk -v at=%s '$5 == at { mode = substr($6, 1, 2) } END { print mode }' /proc/self/mountinfo`
		for at, want := range map[string]string{"/": root, "/workspace": string(profile.WorkspaceMode), "/tmp": "rw", "/proc": "ro", box.ArtifactsPath: "ro"} {
			d.prints(fmt.Sprintf(access, at), want, spec)
		}
		d.prints(`awk '/^CapEff/ { print $2 }' /proc/self/status`, capabilities, spec)
		d.prints(`df -m /dev/shm | awk 'END { print $2 }'`, fmt.Sprint(limits.MemoryMB/4), spec)
		expect.Mentions(t, d.exec("cat /proc/self/cgroup", spec).Stdout, "/work/cmd-")

		sandbox := d.create(spec)
		expect.Mentions(t, readLimit(t, sandbox, "memory.limit_in_bytes")+readLimit(t, sandbox, "memory.max"), fmt.Sprint(limits.MemoryMB<<20))
		expect.Mentions(t, readLimit(t, sandbox, "cpu.cfs_quota_us")+readLimit(t, sandbox, "cpu.max"), fmt.Sprint(limits.CPUs*100_000))
		expect.Equal(t, "pids.max", readLimit(t, sandbox, "pids.max"), fmt.Sprint(limits.PIDs))
	}
}

func TestContainersCanDoWithoutACPULimit(t *testing.T) {
	var session struct {
		Sandbox  string          `json:"backend_session_id"`
		Enforced map[string]bool `json:"limits_enforced"`
	}
	for name, s := range map[string]setting{
		"turned off":    {engine: "containerd"},
		"no controller": {engine: "containerd", wrapper: []string{"unshare", "-m", "sh", "-ec", `umount /sys/fs/cgroup/cpu/; exec "$@"`, "sh"}},
	} {
		t.Run(name, func(t *testing.T) {
			if s.wrapper != nil && !exists("/sys/fs/cgroup/cpu/tasks") {
				t.Skip("only on cgroup v1 can a controller be hidden from one process")
			}
			d := startDaemon(t, s)
			d.must("box_init", fields{"docker": fields{"cpu_limit_enabled": fmt.Sprint(s.wrapper != nil)}}, nil)
			d.must("box_create_session", d.spec(fields{"cpus": 0.1}), &session)
			expect.Equal(t, "what is enforced", fmt.Sprint(session.Enforced), "map[cpus:false memory_mb:true pids_limit:true]")
			expect.Equal(t, "the limit that a busy loop hit", d.exec("timeout 0.3 sh -c 'while :; do :; done'", fields{"cpus": 0.1}).LimitHit, "")
		})
	}
}

func TestTheImagesEnvironment(t *testing.T) {
	d := startDaemon(t, setting{engine: "containerd"})
	d.prints(`echo $FROM_IMAGE $GOMAXPROCS ${PATH%%:*}`, "yes 77 /opt/tool/bin") // despite Debian's /etc/profile
	d.prints(`echo $FROM_IMAGE`, "mine", fields{"env": fields{"FROM_IMAGE": "mine"}})
	d.prints(`test -e ~/.bashrc && echo x > ~/f && echo HOME is the image\'s`, "HOME is the image's")
}

func TestInstallingAPackage(t *testing.T) {
	forEach(t, containers, func(t *testing.T, s setting) {
		d := startDaemon(t, s)
		d.prints(`set -e; mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: langbox\nDescription: test\n' > DEBIAN/control
printf '#!/bin/sh\nuseradd greeter && mkdir /var/lib/greet && chown greeter /var/lib/greet\n' > DEBIAN/postinst
printf '#!/bin/sh\necho hello\n' > usr/bin/greet
chmod 755 DEBIAN/postinst usr/bin/greet
dpkg-deb --build . ../greet.deb >&2
apt-get install -y /tmp/greet.deb >&2
greet; stat -c %U /var/lib/greet /usr/bin/env`, "hello\ngreeter\nroot", fields{"read_only_rootfs": false})
		d.prints("command -v greet || echo none", "none", fields{"session_id": "next"})

		var bases int
		for _, line := range shared.list(t, "snapshots") {
			if strings.HasPrefix(line, "langbox-v3-54321-") {
				bases++
			}
		}
		if s.owner != nil {
			expect.Equal(t, "the remapped snapshots after two sessions", bases, 1)
		}
	})
}

func TestAnImageNeedsOnlyAShell(t *testing.T) {
	// It has files where directories are needed, and no /etc at all.
	bare := shellOnly(t, tarEntry{"workspace", nil}, tarEntry{"tmp", nil}, tarEntry{"root", nil})
	sharedContainerd(t).load(t, bare.dockerArchive(t, "bare:1"))
	forEach(t, containers, func(t *testing.T, s setting) {
		startDaemon(t, s).prints(`: > /workspace/a && : > /tmp/b && : > ~/c && echo fine`, "fine", fields{"image": "bare:1"})
	})
}

func TestImportAndList(t *testing.T) {
	c := newContainerd(t)
	defer c.destroy()
	s := setting{engine: "containerd", socket: c.socket}
	version := func(text string) image { return shellOnly(t, tarEntry{"version", []byte(text + "\n")}) }
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	_, _ = zipper.Write(version("1").dockerArchive(t, box.DefaultImage))
	expect.NoError(t, zipper.Close())

	expect.Equal(t, "the name", s.invoke(t, zipped.String(), "image", "import", "-").stdout, "docker.io/rockchin/langbot-sandbox:latest\n")
	expect.Mentions(t, s.invoke(t, "not an archive", "image", "import", "-").stderr, "read the archive")
	expect.NoError(t, os.WriteFile(s.dir+"/oci.tar", version("2").ociArchive(t), 0o644))
	expect.Mentions(t, s.invoke(t, "", "image", "import", "oci.tar").stderr, "--name")

	d := startDaemon(t, s)
	d.prints("read v < /version; echo $v", "1")
	// A running daemon takes up a replaced image with its next session.
	expect.Equal(t, "the status", s.invoke(t, "", "image", "import", "--name", box.DefaultImage, "oci.tar").code, 0)
	d.prints("read v < /version; echo $v", "2", fields{"session_id": "next"})
	d.prints("read v < /version; echo $v", "1")
	expect.Equal(t, "the lines listed", strings.Count(s.invoke(t, "", "image", "list").stdout, "\n"), 2)
	d.stop()
}

func TestWorkResumesWhenContainerdIsBack(t *testing.T) {
	c := newContainerd(t)
	defer c.destroy()
	c.load(t, shellOnly(t).dockerArchive(t, box.DefaultImage))
	d := startDaemon(t, setting{socket: c.socket}) // backend: local
	doomed := d.create(fields{"session_id": "doomed"})
	d.create()

	c.stop()
	_, err := d.try("true", fields{"session_id": "new"})
	expect.Mentions(t, err, "BoxBackendUnavailableError:", "containerd does not answer")
	expect.Eventually(t, "status says so", func() bool { return !d.status().Backend.Available })
	expect.Equal(t, "the backend", d.status().Backend.Name, "docker")
	d.prints("echo running sessions go on", "running sessions go on")
	d.must("box_delete_session", fields{"session_id": "doomed"}, nil)

	c.start(t)
	expect.Eventually(t, "status says so", func() bool { return d.status().Backend.Available })
	expect.Equal(t, "the engine", d.exec("true", fields{"session_id": "new"}).Engine, "containerd")
	expect.Equal(t, "the deleted container is still there", strings.Contains(fmt.Sprint(c.list(t, "containers")), doomed), false)
	d.stop()
	expect.Equal(t, "the containers left", len(c.list(t, "containers")), 0)
}

func TestContainersComeAndGoSideBySide(t *testing.T) {
	d := startDaemon(t, setting{engine: "containerd"})
	errs := make(chan error)
	const workers = 4
	for worker := range workers {
		go func() {
			var err error
			for round := 0; round < 5 && err == nil; round++ {
				session := fields{"session_id": fmt.Sprint(worker)}
				if _, err = d.try("true", session); err == nil {
					err = d.call("box_delete_session", session, nil)
				}
			}
			errs <- err
		}()
	}
	for range workers {
		if err := <-errs; err != nil {
			t.Error(err)
		}
	}
	expect.Equal(t, "a removal failed", strings.Contains(d.log(), "cannot remove"), false)
}
