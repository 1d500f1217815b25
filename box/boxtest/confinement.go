package boxtest

import (
	"fmt"
	"net"
	"os"
	"path/filepath"

	"langbox/box"
)

var confinementCases = []testCase{
	{"no privilege, in commands or in any thread of the agent", unprivileged, func(f *fixture) {
		f.expect(`cat /proc/self/status /proc/1/task/*/status | grep -E '^(Cap|NoNewPrivs|Seccomp:)' | tr -d '\t' | sort -u`,
			"CapAmb:0000000000000000\nCapBnd:0000000000000000\nCapEff:0000000000000000\n"+
				"CapInh:0000000000000000\nCapPrm:0000000000000000\nNoNewPrivs:1\nSeccomp:2")
		f.refuse("unshare -U true")
		f.refuse(python("import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)"))
	}},
	{"a user with a name, and a place for artifacts", isolated, func(f *fixture) {
		f.expect(`test "$(whoami)" = "$USER"`, "")
		f.write(filepath.Join(f.shape.Dir, "artifacts", "added"), "later")
		f.expect("cat "+box.ArtifactsPath+"/added", "later")
		f.refuse("touch " + box.ArtifactsPath + "/x")
	}},
	{"the root is read-only", unprivileged, func(f *fixture) {
		for _, path := range []string{"/x", "/usr/x", "/etc/x", "/dev/x"} {
			f.refuse("touch " + path)
		}
		// These are the files' current modes, so an unexpected success does no harm.
		if !f.Backend.Traits().Remote { // a cluster's runtime makes device nodes of the sandbox's own
			f.refuse("chmod 666 /dev/null")
		}
		f.refuse("chmod 555 /.langbox/agent")
		f.refuse("chmod 444 /proc/cpuinfo")
		f.expect("test -w /proc/sys/kernel/core_pattern || echo no", "no")
	}},
	{"a writable root is private", confined, func(f *fixture) {
		f.shape.ReadOnlyRoot = false
		name := "/etc/boxtest-" + f.shape.ID
		f.expect("echo x > "+name+" && mkdir /data && cat "+name, "x")
		if os.Remove(name) == nil {
			f.Errorf("%s appeared on the host", name)
		}
		f.expect(python(`bits = int(next(l for l in open('/proc/self/status') if l.startswith('CapBnd')).split()[1], 16)
print(bits & ~0b11101011)`), "0") // only the capabilities for files, ids and signals remain
	}},
	{"a writable mount below a read-only workspace", isolated, func(f *fixture) {
		f.binds[0].ReadOnly = true
		f.mkdir("workspace/skill")
		f.bind(f.mkdir("skill"), "/workspace/skill", false)
		notes := filepath.Join(f.mkdir("notes"), "notes.txt")
		f.write(notes, "one file")
		f.bind(notes, "/srv/deep/notes.txt", true)
		f.refuse("touch /workspace/x")
		f.expect("touch /workspace/skill/x && cat /srv/deep/notes.txt", "one file")
		f.refuse("echo >> /srv/deep/notes.txt")
	}},
	{"a source swapped for a link is not followed", isolated, func(f *fixture) {
		other := f.mkdir("other")
		f.write(filepath.Join(other, "secret"), "secret")
		f.check(os.Rename(f.workspace, f.workspace+"-moved"))
		f.check(os.Symlink(other, f.workspace))
		// A backend may either mount the directory that was opened, or refuse to start.
		if f.create() == nil {
			f.expect("ls /workspace", "")
		}
	}},
	{"a mount point swapped for a link is not followed", isolated, func(f *fixture) {
		f.check(os.Symlink("/usr", filepath.Join(f.workspace, "skill")))
		f.bind(f.mkdir("skill"), "/workspace/skill", false)
		if f.create() == nil {
			f.Error("the sandbox started")
		}
	}},
	{"the host's files are hidden", isolated, func(f *fixture) {
		f.refuse("ls " + f.Dir)
	}},
	{"the host's name, kernel and processes are hidden", confined, func(f *fixture) {
		f.expect("hostname", "langbox")
		f.expect("cat /proc/cmdline /proc/kallsyms; ls /sys | grep -vx fs", "devices")
		f.expect("set -- /proc/[0-9]*; echo $#", "2") // the agent and this shell
	}},
	{"the agent cannot be killed or read", unprivileged, func(f *fixture) {
		f.expect(python(`import ctypes, os
libc = ctypes.CDLL(None)
for signal in range(1, 65):
    os.kill(1, signal)
    libc.sigqueue(1, signal, None)`), "")
		for _, path := range []string{"environ", "mem", "exe", "fd/3"} {
			f.refuse("cat /proc/1/" + path)
		}
		f.expect("echo alive", "alive")
	}},
	{"with the network off there is only its own loopback", confined, func(f *fixture) {
		host, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		f.check(err)
		defer host.Close()
		_, port, _ := net.SplitHostPort(host.Addr().String())
		// The sandbox can bind the same port that the host is using.
		f.expect(python(fmt.Sprintf(`import socket
server = socket.create_server(('127.0.0.1', %s))
socket.create_connection(server.getsockname())
socket.create_server(('127.0.0.1', 80))
print(len(open('/proc/net/route').readlines()[1:]), socket.if_nameindex()[0][1])`, port)), "0 lo")
	}},
}
