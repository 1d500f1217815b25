//go:build linux

package tests

import (
	"bufio"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
)

type invocation struct {
	code           int
	stdout, stderr string
}

func (s *setting) invoke(tb testing.TB, stdin string, args ...string) invocation {
	tb.Helper()
	s.prepare(tb)
	return invoke(tb, s.command(args...), stdin)
}

func invoke(tb testing.TB, cmd *exec.Cmd, stdin string) invocation {
	tb.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		tb.Fatal(err)
	}
	return invocation{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// A doctorReport is the output of `doctor --json`.
type doctorReport struct {
	OK       bool
	Findings []finding
}

type finding struct{ Code, Severity, Text string }

func (s *setting) examine(t *testing.T) (doctorReport, map[string]finding) {
	got := s.invoke(t, "", "doctor", "--json", "--langbot", "")
	var report doctorReport
	expect.NoError(t, json.Unmarshal([]byte(got.stdout), &report))
	expect.Equal(t, "doctor's success", got.code == 0, report.OK)
	byCode := map[string]finding{}
	for _, f := range report.Findings {
		byCode[f.Code] = f
	}
	return report, byCode
}

func TestRun(t *testing.T) {
	forEach(t, engines, func(t *testing.T, s setting) {
		got := s.invoke(t, "in\n", "run", "--backend", s.backend(), "--workspace", "box", "--", "sh", "-c", `cat; echo "$0" >&2; touch made; exit 7`, "--help")
		expect.Equal(t, "the status", got.code, 7)
		expect.Equal(t, "the output", got.stdout, "in\n")
		expect.Mentions(t, got.stderr, "--help")
		expect.Equal(t, "the file is in the workspace", exists(s.dir+"/box/made"), true)
		expect.Equal(t, "what is left of the run", shell(t, `ls "$1"/state/runs`, s.dir), "")
	})
}

func TestRunStatuses(t *testing.T) {
	s := setting{engine: "builtin"}
	for _, c := range []struct {
		args []string
		code int
		says string
	}{
		{[]string{"no-such-program"}, 127, "not found"},
		{[]string{"--timeout", "100ms", "sleep", "300"}, 124, "timed out"},
		{[]string{"--profile", "offline_readonly", "--workspace", "box", "touch", "x"}, 1, "Read-only"},
		{[]string{"--profile", "offline_readonly", "python3", "-c", "b'x' * (400 << 20)"}, 137, "256 MB"},
		{[]string{"--profile", "nope", "true"}, 125, "network_extended"},
		{[]string{"--backend", "docker", "true"}, 125, "containerd does not answer"},
		{[]string{"--workspace", "/etc", "true"}, 125, "may not be mounted"},
		{nil, 125, "no command"},
	} {
		got := s.invoke(t, "", append([]string{"run"}, c.args...)...)
		expect.Equal(t, "the status of "+strings.Join(c.args, " "), got.code, c.code)
		expect.Mentions(t, got.stderr, c.says)
	}
}

func TestRunIsLiveAndEndsWithItsCaller(t *testing.T) {
	for name, c := range map[string]struct {
		signal syscall.Signal // if 0, the reader goes away
		status int
	}{"Ctrl-C": {syscall.SIGINT, 130}, "terminated": {syscall.SIGTERM, 130}, "reader gone": {0, 141}} {
		t.Run(name, func(t *testing.T) {
			s := setting{engine: "builtin"}
			s.prepare(t)
			cmd := s.command("run", "sh", "-c", "while echo tick; do sleep 0.02; done", s.dir)
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			stdout, err := cmd.StdoutPipe()
			expect.NoError(t, err)
			expect.NoError(t, cmd.Start())
			line, _ := bufio.NewReader(stdout).ReadString('\n')
			expect.Equal(t, "the first line", line, "tick\n")
			if c.signal == 0 {
				expect.NoError(t, stdout.Close())
			} else { // a terminal signals the whole process group
				expect.NoError(t, syscall.Kill(-cmd.Process.Pid, c.signal))
			}
			_ = cmd.Wait()
			expect.Equal(t, "the status", cmd.ProcessState.ExitCode(), c.status)
			expect.Equal(t, "the processes left", processesWith(s.dir), nil)
			expect.Equal(t, "what is left of the run", shell(t, `ls "$1"/state/runs`, s.dir), "")
		})
	}
}

func TestLangBotsConfigFile(t *testing.T) {
	s := setting{engine: "builtin"}
	s.prepare(t)
	file := s.dir + "/langbot/data/config.yaml"
	writeFile(t, file, "api:\n  port: 5300\nbox:\n  enabled: true\n  backend: nsjail\n  local:\n    profile: offline_readonly\n")
	write := []string{"run", "--config", file, "--workspace", "box", "touch", "x"}
	expect.Mentions(t, s.invoke(t, "", write...).stderr, "Read-only")
	s.env = []string{"BOX__LOCAL__PROFILE=default"}
	expect.Equal(t, "the status with an override", s.invoke(t, "", write...).code, 0)
	s.env = []string{"BOX__ENABLED=false"}
	expect.Mentions(t, s.invoke(t, "", write...).stderr, "box.enabled is false")

	s.env = nil
	d := launchDaemon(t, s, "--config", file)
	d.connect()
	d.must("box_init", fields{"local": fields{"host_root": "./data/box"}}, nil)
	expect.Equal(t, "the workspace is beside LangBot's config", exists(s.dir+"/langbot/data/box/default"), true)
}

func TestServeRefusesToStartUnsafely(t *testing.T) {
	const noToken = "LANGBOT_BOX_CONTROL_TOKEN="
	for says, c := range map[string]struct {
		setting
		args []string
	}{
		"--allow-no-token":  {setting{env: []string{noToken}}, nil},
		"could run":         {setting{env: []string{noToken}, daemon: &stranger}, []string{"--host", "0.0.0.0"}},
		"32 characters":     {setting{env: []string{noToken + "short"}}, nil},
		"TRUSTED_INSTANCE":  {setting{}, []string{"-s"}},
		`field "mountroot"`: {setting{operator: "mountroot: /srv"}, nil},
	} {
		got := c.invoke(t, "", append([]string{"serve", "--ws-control-port", "0"}, c.args...)...)
		expect.Equal(t, "the status", got.code, 1)
		expect.Mentions(t, got.stderr, says)
	}
}

func TestHostNeedsATokenAndTheOperatorsPermission(t *testing.T) {
	d := launchDaemon(t, setting{env: []string{"LANGBOT_BOX_CONTROL_TOKEN="}}, "--allow-no-token")
	d.connect()
	expect.Mentions(t, d.call("box_init", fields{"backend": "host"}, nil), "BoxValidationError:", "CONTROL_TOKEN")
	expect.Mentions(t, d.call("box_exec", d.spec(fields{"cmd": "true", "backend": "host"}), nil), "BoxValidationError:", "CONTROL_TOKEN")

	expect.Mentions(t, startDaemon(t, setting{engine: "host", operator: "allow_host: no"}).status().Error, "allow_host")
	expect.Equal(t, "unsafe_direct_execution", startDaemon(t, setting{engine: "host"}).status().Backend.Unsafe, true)
}

func TestNohup(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin", wrapper: []string{"nohup"}})
	expect.NoError(t, d.process.Process.Signal(syscall.SIGHUP))
	d.prints("sleep 0.1; echo still here", "still here")
}

func TestStdioEndsWithItsInput(t *testing.T) {
	s := setting{engine: "builtin", env: []string{"LANGBOT_BOX_TRUSTED_INSTANCE_UUID=" + instance}}
	got := s.invoke(t, `{"seq_id":1,"action":"__ping"}`+"\n", "box", "-s", "--ws-control-port", "0")
	expect.Equal(t, "the status", got.code, 0)
	expect.Equal(t, "the output", got.stdout, `{"seq_id":1,"code":0,"message":"success","data":{},"chunk_status":"continue"}`+"\n")
}

func TestDoctor(t *testing.T) {
	_, broken := (&setting{operator: "typo: 1"}).examine(t)
	expect.Mentions(t, broken["start"].Text, "typo")

	report, findings := (&setting{engine: "builtin"}).examine(t)
	expect.Equal(t, "OK", report.OK, true)
	for code, want := range map[string]string{"engine.builtin": "ok", "engine.containerd": "info", "limits": "ok", "network": "ok"} {
		expect.Equal(t, code, findings[code].Severity, want)
	}
}

// Inside a user namespace of its own, the test can forbid further ones without touching the machine.
var withoutUserNamespaces = []string{"unshare", "--user", "--map-root-user", "sh", "-ec", `echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"`, "sh"}

func TestLocalNeverTakesHost(t *testing.T) {
	s := setting{wrapper: withoutUserNamespaces}
	d := startDaemon(t, s) // init succeeds
	expect.Equal(t, "available", d.status().Backend.Available, false)
	expect.Mentions(t, d.status().Error, "containerd does not answer", "sysctl -w user.max_user_namespaces")
	expect.Mentions(t, d.call("box_exec", d.spec(fields{"cmd": "true"}), nil), "BoxBackendUnavailableError:")
	d.prints("echo asked for", "asked for", fields{"backend": "host"}) // Host was available, and was still not selected.

	report, findings := s.examine(t)
	expect.Equal(t, "OK", report.OK, false)
	expect.Mentions(t, findings["engine.builtin"].Text, "sysctl -w")
}

func TestGVisorIsRefusedWithTheCause(t *testing.T) {
	s := setting{operator: "containerd: {runtime: /usr/bin/runsc}"}
	expect.Mentions(t, s.invoke(t, "", "run", "--backend", "docker", "true").stderr, "containerd.runtime cannot be gVisor")
}

func TestLimitsThatCannotHoldAreNotReported(t *testing.T) {
	s := setting{engine: "builtin", daemon: &stranger}
	d := startDaemon(t, s)
	d.prints("echo ok", "ok")
	backend := d.status().Backend
	expect.Equal(t, "enforced", backend.Enforced["memory_mb"] || backend.Enforced["pids_limit"] || backend.Enforced["cpus"], false)
	expect.Mentions(t, backend.Cgroups, "may not make cgroups", "as root")
	expect.Mentions(t, d.log(), "some limits are not enforced")
	expect.Equal(t, "the status after a timeout", d.exec("sleep 300", fields{"timeout_sec": 1}).Status, "timed_out")
	_, findings := s.examine(t)
	expect.Equal(t, "doctor on limits", findings["limits"].Severity, "warning")

	s.operator = "require_limits: true"
	expect.Mentions(t, startDaemon(t, s).status().Error, "require_limits")
}

func TestJailReadOnlyPaths(t *testing.T) {
	home := scratch(t) // of another user, as with nvm
	expect.NoError(t, errors.Join(os.Chown(home, stranger.UID, stranger.GID), os.Chmod(home, 0o750)))
	tools := home + "/tools"
	writeFile(t, tools+"/bin/greet", "#!/bin/sh\necho hello")
	expect.NoError(t, os.Chmod(tools+"/bin/greet", 0o755))
	forEach(t, engines[:2], func(t *testing.T, s setting) {
		s.operator = "jail:\n  read_only_paths: [" + tools + "]"
		d := startDaemon(t, s)
		d.prints("greet", "hello")
		expect.Mentions(t, d.exec("touch "+tools+"/x").Stderr, "Read-only")
		expect.Mentions(t, d.exec("cat /etc/shadow").Stderr, "No such file")
		d.prints(`python -c "import ssl; print(ssl.create_default_context().cert_store_stats()['x509_ca'] > 10)"`, "True")
		d.prints(`node -p '1 + 1'`, "2")
	})
}

// As on WSL. A user namespace can mount /proc only with the same flag.
func TestAHostWhoseProcIsNoatime(t *testing.T) {
	s := setting{engine: "builtin", wrapper: []string{"unshare", "-m", "sh", "-ec", `mount -o remount,bind,noatime /proc; exec "$@"`, "sh"}}
	startDaemon(t, s).prints("grep -c ' /proc proc .*noatime' /proc/mounts", "1")
}

func TestHostPathsAreOpenedWithTheOwnersPermissions(t *testing.T) {
	private := scratch(t)
	expect.NoError(t, os.MkdirAll(private+"/roots-own/open", 0o777))
	expect.NoError(t, os.Chmod(private+"/roots-own", 0o700))
	d := startDaemon(t, setting{engine: "builtin", owner: &stranger})
	expect.Mentions(t, d.call("box_create_session", d.spec(fields{"host_path": private + "/roots-own/open"}), nil), "BoxValidationError:", "permission denied")
	expect.Mentions(t, d.call("box_create_session", d.spec(fields{"host_path": d.dir + "/state/runs"}), nil), "BoxValidationError:")
	d.create()
	expect.Equal(t, "the owner of a workspace that was made", shell(t, `stat -c %u "$1"`, d.workspace), "54321")
}

func TestSeveralBackendsAtOnce(t *testing.T) {
	d := startDaemon(t, setting{socket: sharedContainerd(t).socket, env: []string{"LANGBOX_JAIL_ENGINE=builtin"}})
	expect.Equal(t, "what local takes", d.exec("true").Engine, "containerd")
	expect.Equal(t, "the engine asked for", d.exec("true", fields{"session_id": "j", "backend": "nsjail"}).Engine, "builtin")
	expect.Mentions(t, d.call("box_create_session", d.spec(fields{"backend": "nsjail"}), nil), "already exists with backend=docker")
}
