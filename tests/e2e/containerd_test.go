//go:build linux

package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

var containers = []Setting{{Engine: "containerd"}, {Engine: "containerd", Owner: &Stranger}}

// readLimit prints a limit of the session's work/ cgroup, from outside.
func readLimit(t *testing.T, sandbox, file string) string {
	return Shell(t, `name=$1; shift; for dir; do cat "$dir/work/$name" 2>/dev/null || true; done`, append([]string{file}, CgroupsOf(t, sandbox)...)...)
}

func TestProfilesAreInForceInAContainer(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	for _, profile := range box.Profiles() {
		limits := profile.Limits
		spec := Fields{
			"session_id": profile.Name, "network": profile.Network, "host_path_mode": profile.WorkspaceMode,
			"cpus": limits.CPUs, "memory_mb": limits.MemoryMB, "pids_limit": limits.PIDs, "read_only_rootfs": profile.ReadOnlyRoot,
		}
		root, capabilities := "rw", "00000000000000eb"
		if profile.ReadOnlyRoot {
			root, capabilities = "ro", "0000000000000000"
		}
		access := `awk -v at=%s '$5 == at { mode = substr($6, 1, 2) } END { print mode }' /proc/self/mountinfo`
		for at, want := range map[string]string{"/": root, "/workspace": string(profile.WorkspaceMode), "/tmp": "rw", "/proc": "ro", box.ArtifactsPath: "ro"} {
			d.Prints(fmt.Sprintf(access, at), want, spec)
		}
		d.Prints(`awk '/^CapEff/ { print $2 }' /proc/self/status`, capabilities, spec)
		d.Prints(`df -m /dev/shm | awk 'END { print $2 }'`, fmt.Sprint(limits.MemoryMB/4), spec)
		expect.Mentions(t, d.Exec("cat /proc/self/cgroup", spec).Stdout, "/work/cmd-")

		sandbox := d.Create(spec)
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
	for name, s := range map[string]Setting{
		"turned off":    {Engine: "containerd"},
		"no controller": {Engine: "containerd", Wrapper: []string{"unshare", "-m", "sh", "-ec", `umount /sys/fs/cgroup/cpu/; exec "$@"`, "sh"}},
	} {
		t.Run(name, func(t *testing.T) {
			if s.Wrapper != nil && !Exists("/sys/fs/cgroup/cpu/tasks") {
				t.Skip("only on cgroup v1 can a controller be hidden from one process")
			}
			d := StartDaemon(t, s)
			d.Must("box_init", Fields{"docker": Fields{"cpu_limit_enabled": fmt.Sprint(s.Wrapper != nil)}}, nil)
			d.Must("box_create_session", d.Spec(Fields{"cpus": 0.1}), &session)
			expect.Equal(t, "what is enforced", fmt.Sprint(session.Enforced), "map[cpus:false memory_mb:true pids_limit:true]")
			expect.Equal(t, "the limit that a busy loop hit", d.Exec("timeout 0.3 sh -c 'while :; do :; done'", Fields{"cpus": 0.1}).LimitHit, "")
		})
	}
}

func TestTheImagesEnvironment(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	d.Prints(`echo $FROM_IMAGE $GOMAXPROCS ${PATH%%:*}`, "yes 77 /opt/tool/bin") // despite Debian's /etc/profile
	d.Prints(`echo $FROM_IMAGE`, "mine", Fields{"env": Fields{"FROM_IMAGE": "mine"}})
	d.Prints(`test -e ~/.bashrc && echo x > ~/f && echo HOME is the image\'s`, "HOME is the image's")
}

func TestInstallingAPackage(t *testing.T) {
	ForEach(t, containers, func(t *testing.T, s Setting) {
		d := StartDaemon(t, s)
		d.Prints(`set -e; mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: langbox\nDescription: test\n' > DEBIAN/control
printf '#!/bin/sh\nuseradd greeter && mkdir /var/lib/greet && chown greeter /var/lib/greet\n' > DEBIAN/postinst
printf '#!/bin/sh\necho hello\n' > usr/bin/greet
chmod 755 DEBIAN/postinst usr/bin/greet
dpkg-deb --build . ../greet.deb >&2
apt-get install -y /tmp/greet.deb >&2
greet; stat -c %U /var/lib/greet /usr/bin/env`, "hello\ngreeter\nroot", Fields{"read_only_rootfs": false})
		d.Prints("command -v greet || echo none", "none", Fields{"session_id": "next"})

		var bases int
		for _, line := range Shared.List(t, "snapshots") {
			if strings.HasPrefix(line, "langbox-v4-54321-") {
				bases++
			}
		}
		if s.Owner != nil {
			expect.Equal(t, "the remapped snapshots after two sessions", bases, 1)
		}
	})
}

func TestAnImageNeedsOnlyAShell(t *testing.T) {
	// It has files where directories are needed, and no /etc at all.
	bare := ShellOnly(t, TarEntry{Name: "workspace", Content: nil}, TarEntry{Name: "tmp", Content: nil}, TarEntry{Name: "root", Content: nil})
	SharedContainerd(t).Load(t, bare.DockerArchive(t, "bare:1"))
	ForEach(t, containers, func(t *testing.T, s Setting) {
		StartDaemon(t, s).Prints(`: > /workspace/a && : > /tmp/b && : > ~/c && echo fine`, "fine", Fields{"image": "bare:1"})
	})
}

func TestImportAndList(t *testing.T) {
	c := NewContainerd(t)
	defer c.Destroy()
	s := Setting{Engine: "containerd", Socket: c.Socket}
	version := func(text string) Image { return ShellOnly(t, TarEntry{Name: "version", Content: []byte(text + "\n")}) }
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	_, _ = zipper.Write(version("1").DockerArchive(t, box.DefaultImage))
	expect.NoError(t, zipper.Close())

	expect.Equal(t, "the name", s.Invoke(t, zipped.String(), "image", "import", "-").Stdout, "docker.io/rockchin/langbot-sandbox:latest\n")
	expect.Mentions(t, s.Invoke(t, "not an archive", "image", "import", "-").Stderr, "read the archive")
	expect.NoError(t, os.WriteFile(s.Dir+"/oci.tar", version("2").OCIArchive(t), 0o644))
	expect.Mentions(t, s.Invoke(t, "", "image", "import", "oci.tar").Stderr, "--name")

	d := StartDaemon(t, s)
	d.Prints("read v < /version; echo $v", "1")
	// A running daemon takes up a replaced image with its next session.
	expect.Equal(t, "the status", s.Invoke(t, "", "image", "import", "--name", box.DefaultImage, "oci.tar").Code, 0)
	d.Prints("read v < /version; echo $v", "2", Fields{"session_id": "next"})
	d.Prints("read v < /version; echo $v", "1")
	expect.Equal(t, "the lines listed", strings.Count(s.Invoke(t, "", "image", "list").Stdout, "\n"), 2)
	d.Stop()
}

func TestWorkResumesWhenContainerdIsBack(t *testing.T) {
	c := NewContainerd(t)
	defer c.Destroy()
	c.Load(t, ShellOnly(t).DockerArchive(t, box.DefaultImage))
	d := StartDaemon(t, Setting{Socket: c.Socket}) // backend: local
	doomed := d.Create(Fields{"session_id": "doomed"})
	d.Create()

	c.Stop()
	_, err := d.Try("true", Fields{"session_id": "new"})
	expect.Mentions(t, err, "BoxBackendUnavailableError:", "containerd does not answer")
	expect.Eventually(t, "status says so", func() bool { return !d.Status().Backend.Available })
	expect.Equal(t, "the backend", d.Status().Backend.Name, "docker")
	d.Prints("echo running sessions go on", "running sessions go on")
	d.Must("box_delete_session", Fields{"session_id": "doomed"}, nil)

	c.Start(t)
	expect.Eventually(t, "status says so", func() bool { return d.Status().Backend.Available })
	expect.Equal(t, "the engine", d.Exec("true", Fields{"session_id": "new"}).Engine, "containerd")
	expect.Equal(t, "the deleted container is still there", strings.Contains(fmt.Sprint(c.List(t, "containers")), doomed), false)
	d.Stop()
	expect.Equal(t, "the containers left", len(c.List(t, "containers")), 0)
}

func TestContainersComeAndGoSideBySide(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "containerd"})
	errs := make(chan error)
	const workers = 4
	for worker := range workers {
		go func() {
			var err error
			for round := 0; round < 5 && err == nil; round++ {
				session := Fields{"session_id": fmt.Sprint(worker)}
				if _, err = d.Try("true", session); err == nil {
					err = d.Call("box_delete_session", session, nil)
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
	expect.Equal(t, "a removal failed", strings.Contains(d.Logged(), "cannot remove"), false)
}
