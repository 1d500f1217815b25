//go:build linux

package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// The peers get a jail's namespaces and its main mounts, and run the same login shell. They set no limit and no filter.
var (
	peerCommand = []string{"/bin/sh", "-lc", "true"}
	peerShared  = slices.DeleteFunc([]string{"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"}, func(dir string) bool { return !Exists(dir) })
)

func bwrapArgs(_ *testing.B, workspace string) []string {
	args := []string{"--unshare-all", "--unshare-user", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", workspace, "/workspace"}
	for _, dir := range peerShared {
		args = append(args, "--ro-bind", dir, dir)
	}
	return append(args, peerCommand...)
}

func nsjailArgs(_ *testing.B, workspace string) []string {
	args := []string{"--mode", "o", "--really_quiet", "--bindmount", "/dev/null", "--tmpfsmount", "/tmp", "--bindmount", workspace + ":/workspace"}
	for _, dir := range peerShared {
		args = append(args, "--bindmount_ro", dir)
	}
	return append(append(args, "--"), peerCommand...)
}

func runcArgs(b *testing.B, workspace string) []string {
	spec := specs.Spec{
		Version: "1.0.2", Root: &specs.Root{Path: "."}, Process: &specs.Process{Args: peerCommand, Cwd: "/"}, Linux: &specs.Linux{},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc"}, {Destination: "/dev", Type: "tmpfs"}, {Destination: "/tmp", Type: "tmpfs"},
			{Destination: "/workspace", Source: workspace, Options: []string{"rbind"}},
		},
	}
	for _, dir := range peerShared {
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: dir, Source: dir, Options: []string{"rbind", "ro"}})
	}
	for _, kind := range []specs.LinuxNamespaceType{"mount", "pid", "ipc", "uts", "network", "cgroup"} {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind})
	}
	text, err := json.Marshal(spec)
	expect.NoError(b, err)
	bundle := Scratch(b)
	WriteFile(b, bundle+"/config.json", string(text))
	return []string{"run", "--bundle", bundle, fmt.Sprint("peer", os.Getpid())}
}

// BenchmarkPeers times a new session's first command after a pause. The floor is one run of the peer.
func BenchmarkPeers(b *testing.B) {
	for _, peer := range []struct {
		program, engine string
		args            func(b *testing.B, workspace string) []string
	}{{"bwrap", "builtin", bwrapArgs}, {"nsjail", "builtin", nsjailArgs}, {"runc", "builtin", runcArgs}, {"runc", "containerd", runcArgs}} {
		b.Run(peer.engine+" beside "+peer.program, func(b *testing.B) {
			if _, err := exec.LookPath(peer.program); err != nil {
				b.Skip(err)
			}
			d := StartDaemon(b, Setting{Engine: peer.engine})
			d.Create()
			args := peer.args(b, d.Workspace)
			besideAfter(b, pause, firstCommand(d), func() {
				if output, err := exec.Command(peer.program, args...).CombinedOutput(); err != nil {
					b.Fatalf("%v: %s", err, output)
				}
			})
		})
	}
}
