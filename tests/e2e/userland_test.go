//go:build linux

package e2e

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/jail"
	"langbox/oci/local"
	. "langbox/tests/harness"
)

// mountOver mounts over a directory of the machine until the test ends. The suite has its own mount namespace.
func mountOver(t *testing.T, dir string, args ...string) {
	Shell(t, `mount "$@"`, append(args, dir)...)
	t.Cleanup(func() { expect.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

// overlayOver makes dir an overlay, as in a container. What the test writes there does not reach the machine.
func overlayOver(t *testing.T, dir string) {
	layers := Scratch(t)
	Shell(t, `cd "$1"; mkdir -m 755 upper work`, layers)
	mountOver(t, dir, "-t", "overlay", "-o", "lowerdir="+dir+",upperdir="+layers+"/upper,workdir="+layers+"/work", "overlay")
}

// runInJail runs a script in a new jail of root, and returns its standard output and error.
func runInJail(t *testing.T, engine string, readOnlyPaths, hidden []string, script string) string {
	t.Helper()
	if engine == jail.Nsjail {
		NeedNsjail(t)
	}
	machine := newMachine(t)
	backend := jail.NewBackend(machine, engine, readOnlyPaths)
	defer backend.Close(context.Background())
	shape := &box.Shape{Owner: box.CurrentUser(), Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true, Hidden: hidden}
	sandbox := startSandbox(t, backend, machine.State, shape, &box.Session{})
	defer func() { expect.NoError(t, sandbox.Destroy(context.Background())) }()
	process, err := sandbox.Start(t.Context(), &box.Command{Script: "exec 2>&1\n" + script, Dir: "/tmp"})
	expect.NoError(t, err)
	defer process.Release()
	output, err := io.ReadAll(process.Stdout())
	expect.NoError(t, err)
	<-process.Done()
	return strings.Join(strings.Fields(string(output)), " ")
}

func TestAJailOfRootCannotUseRootsFilesOrSockets(t *testing.T) {
	for _, engine := range []string{jail.Builtin, jail.Nsjail} {
		for _, filesystem := range []string{"native", "overlay"} {
			t.Run(engine+"/"+filesystem, func(t *testing.T) {
				overlayOver(t, "/etc")
				expect.NoError(t, os.MkdirAll("/etc/ssl/certs", 0o755))
				if filesystem == "overlay" {
					overlayOver(t, "/usr")
				} else {
					mountOver(t, "/usr/share/doc", "--bind", Scratch(t))
					mountOver(t, "/etc/ssl/certs", "--bind", Scratch(t))
				}
				// Containers have mounts below /usr too. The last two are where the jail cannot go.
				Shell(t, `cd /usr/share/doc; mkdir -m 755 volume; mkdir -m 700 closed closed/volume closed/bot; touch mounted`)
				mountOver(t, "/usr/share/doc/volume", "--bind", Scratch(t))
				file := filepath.Join(Scratch(t), "file")
				WriteFile(t, file, "mounted")
				mountOver(t, "/usr/share/doc/mounted", "--bind", file)
				mountOver(t, "/usr/share/doc/closed/volume", "--bind", Scratch(t))

				dirs := []string{"/usr/share/doc", "/usr/share/doc/volume", "/etc/ssl/certs"}
				for _, dir := range dirs {
					Shell(t, `cd "$1"; mkdir -m 700 private; for f in public owner group private/file; do echo $f > $f; done
						chmod 644 public private/file; chmod 600 owner; chmod 640 group`, dir)
					listener, err := net.Listen("unix", dir+"/socket")
					expect.NoError(t, err)
					defer listener.Close()
					expect.NoError(t, os.Chmod(dir+"/socket", 0o777))
				}
				got := runInJail(t, engine, nil, []string{"/usr/share/doc/closed/bot"}, `for dir in `+strings.Join(dirs, " ")+`; do
					cd $dir; cat public owner group private/file 2>/dev/null; ls private 2>/dev/null
					perl -MSocket -le 'socket S, AF_UNIX, SOCK_STREAM, 0; print connect(S, pack_sockaddr_un "socket") ? "connected" : $!{EACCES} || $!{ECONNREFUSED} ? "refused" : $!'
				done; cat /usr/share/doc/mounted`)
				expect.Equal(t, "what the jail reads, and whether connect is refused", got, strings.Repeat("public refused ", len(dirs))+"mounted")
			})
		}
	}
}

func TestADaemonThatCannotRestrictRootsJailRefusesIt(t *testing.T) {
	mountOver(t, "/usr/share/doc", "--bind", Scratch(t))
	Shell(t, "umask 077; printf readable > /usr/share/doc/owner")
	const script = "cat /usr/share/doc/owner 2>/dev/null || printf denied"
	StartDaemon(t, Setting{Engine: jail.Builtin}).Prints(script, "denied")

	withoutMounts := []string{"setpriv", "--bounding-set", "-sys_admin"}
	d := StartDaemon(t, Setting{Engine: jail.Builtin, Wrapper: withoutMounts})
	_, err := d.Try(script)
	expect.Mentions(t, err, "refused", "root-only files", "CAP_SYS_ADMIN")

	own := d.Invoke(t, "", "run", "--backend", "nsjail", "--", "sh", "-c", script)
	expect.Equal(t, "the output of the operator's own command", own.Stdout, "readable")
	expect.Mentions(t, own.Stderr, "jails of root can read root-only files")
}

func TestAJailDoesNotSeeItsClientsDirectories(t *testing.T) {
	mountOver(t, "/usr/local", "--bind", Scratch(t))
	outside := Scratch(t)
	Shell(t, `cd /usr/local; umask 022; mkdir -p bin bot/lib bot/data/box bot/tools/bin bot/tools/skills "$1/real/bin" "$1/real/data"
		for dir in bot bot/lib bot/data bot/data/box bot/tools/skills "$1/real/data"; do echo secret > "$dir/secret"; done
		for tool in bin/a bot/tools/bin/b "$1/real/bin/c"; do echo "echo ${tool##*/}" > "$tool"; chmod 755 "$tool"; done
		ln -s real "$1/link"; ln -s bot/tools tools`, outside)
	bot := []string{"/usr/local/bot/data/box", "/usr/local/bot", "/usr/local/bot/data", "/usr/local/bot/tools/skills", "/usr/local/absent"}
	for name, c := range map[string]struct {
		readOnlyPaths, hidden []string
		script, want          string
	}{
		"under /usr":             {nil, bot, "a; ls -A /usr/local; touch /usr/local/x 2>/dev/null || echo read-only", "a bin tools read-only"},
		"among the programs":     {nil, []string{"/", "/usr", "/usr/bin", "/usr/lib", "/usr/local", "/usr/local/bin", "/usr/local/bot"}, "a; perl -le 'print 1'; find /usr/local -name secret", "a 1"},
		"around a shared path":   {[]string{"/usr/local/bot/tools"}, bot, "b; ls /usr/local/bot; find /usr/local -name secret", "b tools"},
		"around a link's target": {[]string{"/usr/local/tools"}, bot, "b; find /usr/local -name secret", "b"},
		"behind a shared link":   {[]string{outside + "/link"}, []string{outside + "/real", outside + "/real/bin", outside + "/real/data"}, "c; ls -A " + outside + "/link/data", "c"},
	} {
		for _, engine := range []string{jail.Builtin, jail.Nsjail} {
			t.Run(name+"/"+engine, func(t *testing.T) {
				expect.Equal(t, "the output", runInJail(t, engine, c.readOnlyPaths, c.hidden, c.script), c.want)
			})
		}
	}
}

func TestNoProcessInASandboxHoldsTheAgentsLog(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		shape := &box.Shape{
			Owner: box.CurrentUser(), Image: box.DefaultImage, Limits: box.DefaultSpec().Limits, ReadOnlyRoot: true,
		}
		newSandbox(t, s.Engine, shape)
		agents := 0
		for _, cgroup := range CgroupsOf(t, shape.ID) {
			for pid := range strings.FieldsSeq(Shell(t, `find "$1" -name cgroup.procs -exec cat {} +`, cgroup)) {
				if name, _ := os.ReadFile("/proc/" + pid + "/comm"); strings.Contains(string(name), "agent") {
					agents++
					expect.Equal(t, "the agent's output", Shell(t, `stat -L -c %t,%T /proc/$1/fd/1 /proc/$1/fd/2; ls -l /proc/$1/fd | grep -F "$2" || true`, pid, local.LogName), "1,3\n1,3")
				}
			}
		}
		expect.Equal(t, "an agent was found", agents > 0, true)
	})
}
