//go:build linux

package e2e

import (
	"bufio"
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func TestRun(t *testing.T) {
	ForEach(t, Engines, func(t *testing.T, s Setting) {
		got := s.Invoke(t, "in\n", "run", "--backend", s.Backend(), "--workspace", "box", "--", "sh", "-c", `cat; echo "$0" >&2; touch made; exit 7`, "--help")
		expect.Equal(t, "the status", got.Code, 7)
		expect.Equal(t, "the output", got.Stdout, "in\n")
		expect.Mentions(t, got.Stderr, "--help")
		expect.Equal(t, "the file is in the workspace", Exists(s.Dir+"/box/made"), true)
		expect.Equal(t, "what is left of the run", Shell(t, `ls "$1"/state/runs`, s.Dir), "")
	})
}

func TestRunStatuses(t *testing.T) {
	s := Setting{Engine: "builtin"}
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
		{[]string{"--log-level", "loud", "true"}, 125, "--log-level must be"},
		{nil, 125, "no command"},
	} {
		got := s.Invoke(t, "", append([]string{"run"}, c.args...)...)
		expect.Equal(t, "the status of "+strings.Join(c.args, " "), got.Code, c.code)
		expect.Mentions(t, got.Stderr, c.says)
	}
}

func TestRunIsLiveAndEndsWithItsCaller(t *testing.T) {
	for name, c := range map[string]struct {
		signal syscall.Signal // if 0, the reader goes away
		status int
	}{"Ctrl-C": {syscall.SIGINT, 130}, "terminated": {syscall.SIGTERM, 130}, "reader gone": {0, 141}} {
		t.Run(name, func(t *testing.T) {
			s := Setting{Engine: "builtin"}
			s.Prepare(t)
			cmd := s.Command("run", "sh", "-c", "while echo tick; do sleep 0.02; done", s.Dir)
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
			expect.Equal(t, "the processes left", ProcessesWith(s.Dir), nil)
			expect.Equal(t, "what is left of the run", Shell(t, `ls "$1"/state/runs`, s.Dir), "")
		})
	}
}

func TestLangBotsConfigFile(t *testing.T) {
	s := Setting{Engine: "builtin"}
	s.Prepare(t)
	file := s.Dir + "/langbot/data/config.yaml"
	WriteFile(t, file, "api:\n  port: 5300\nbox:\n  enabled: true\n  backend: nsjail\n  local:\n    profile: offline_readonly\n")
	write := []string{"run", "--config", file, "--workspace", "box", "touch", "x"}
	expect.Mentions(t, s.Invoke(t, "", write...).Stderr, "Read-only")
	s.Env = []string{"BOX__LOCAL__PROFILE=default"}
	expect.Equal(t, "the status with an override", s.Invoke(t, "", write...).Code, 0)
	s.Env = []string{"BOX__ENABLED=false"}
	expect.Mentions(t, s.Invoke(t, "", write...).Stderr, "box.enabled is false")

	s.Env = nil
	d := LaunchDaemon(t, s, "--config", file)
	d.Connect()
	d.Must("box_init", Fields{"local": Fields{"host_root": "./data/box"}}, nil)
	expect.Equal(t, "the workspace is beside LangBot's config", Exists(s.Dir+"/langbot/data/box/default"), true)
}

func TestServeRefusesToStartUnsafely(t *testing.T) {
	const noToken = "LANGBOT_BOX_CONTROL_TOKEN="
	for says, c := range map[string]struct {
		Setting
		args []string
	}{
		"--allow-no-token":  {Setting{Env: []string{noToken}}, nil},
		"could run":         {Setting{Env: []string{noToken}, Daemon: &Stranger}, []string{"--host", "0.0.0.0"}},
		"32 characters":     {Setting{Env: []string{noToken + "short"}}, nil},
		"TRUSTED_INSTANCE":  {Setting{}, []string{"-s"}},
		`field "mountroot"`: {Setting{Operator: "mountroot: /srv"}, nil},
	} {
		got := c.Invoke(t, "", append([]string{"serve", "--ws-control-port", "0"}, c.args...)...)
		expect.Equal(t, "the status", got.Code, 1)
		expect.Mentions(t, got.Stderr, says)
	}
}

func TestHostNeedsATokenAndTheOperatorsPermission(t *testing.T) {
	d := LaunchDaemon(t, Setting{Env: []string{"LANGBOT_BOX_CONTROL_TOKEN="}}, "--allow-no-token")
	d.Connect()
	expect.Mentions(t, d.Call("box_init", Fields{"backend": "host"}, nil), "BoxValidationError:", "CONTROL_TOKEN")
	expect.Mentions(t, d.Call("box_exec", d.Spec(Fields{"cmd": "true", "backend": "host"}), nil), "BoxValidationError:", "CONTROL_TOKEN")

	expect.Mentions(t, StartDaemon(t, Setting{Engine: "host", Operator: "allow_host: no"}).Status().Error, "allow_host")
	expect.Equal(t, "unsafe_direct_execution", StartDaemon(t, Setting{Engine: "host"}).Status().Backend.Unsafe, true)
}

func TestNohup(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin", Wrapper: []string{"nohup"}})
	expect.NoError(t, d.Process.Process.Signal(syscall.SIGHUP))
	d.Prints("sleep 0.1; echo still here", "still here")
}

func TestStdioEndsWithItsInput(t *testing.T) {
	s := Setting{Engine: "builtin", Env: []string{"LANGBOT_BOX_TRUSTED_INSTANCE_UUID=" + Instance}}
	got := s.Invoke(t, `{"seq_id":1,"action":"__ping"}`+"\n", "box", "-s", "--ws-control-port", "0")
	expect.Equal(t, "the status", got.Code, 0)
	expect.Equal(t, "the output", got.Stdout, `{"seq_id":1,"code":0,"message":"success","data":{},"chunk_status":"continue"}`+"\n")
}

func TestDoctor(t *testing.T) {
	_, broken := (&Setting{Operator: "typo: 1"}).Examine(t)
	expect.Mentions(t, broken["start"].Text, "typo")

	report, findings := (&Setting{Engine: "builtin"}).Examine(t)
	expect.Equal(t, "OK", report.OK, true)
	for code, want := range map[string]string{"engine.builtin": "ok", "engine.containerd": "info", "limits": "ok", "network": "ok"} {
		expect.Equal(t, code, findings[code].Severity, want)
	}
}

// Inside a user namespace of its own, the test can forbid further ones without touching the machine.
var withoutUserNamespaces = []string{"unshare", "--user", "--map-root-user", "sh", "-ec", `echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"`, "sh"}

func TestLocalNeverTakesHost(t *testing.T) {
	s := Setting{Wrapper: withoutUserNamespaces}
	d := StartDaemon(t, s) // init succeeds
	expect.Equal(t, "available", d.Status().Backend.Available, false)
	expect.Mentions(t, d.Status().Error, "containerd does not answer", "sysctl -w user.max_user_namespaces")
	expect.Mentions(t, d.Call("box_exec", d.Spec(Fields{"cmd": "true"}), nil), "BoxBackendUnavailableError:")
	d.Prints("echo asked for", "asked for", Fields{"backend": "host"}) // Host was available, and was still not selected.

	report, findings := s.Examine(t)
	expect.Equal(t, "OK", report.OK, false)
	expect.Mentions(t, findings["engine.builtin"].Text, "sysctl -w")
}

func TestGVisorIsRefusedWithTheCause(t *testing.T) {
	s := Setting{Operator: "containerd: {runtime: /usr/bin/runsc}"}
	expect.Mentions(t, s.Invoke(t, "", "run", "--backend", "docker", "true").Stderr, "containerd.runtime cannot be gVisor")
}

func TestLimitsThatCannotHoldAreNotReported(t *testing.T) {
	s := Setting{Engine: "builtin", Daemon: &Stranger}
	d := StartDaemon(t, s)
	d.Prints("echo ok", "ok")
	backend := d.Status().Backend
	expect.Equal(t, "enforced", backend.Enforced["memory_mb"] || backend.Enforced["pids_limit"] || backend.Enforced["cpus"], false)
	expect.Mentions(t, backend.Cgroups, "may not make cgroups", "as root")
	expect.Mentions(t, d.Logged(), "some limits are not enforced")
	expect.Equal(t, "the status after a timeout", d.Exec("sleep 300", Fields{"timeout_sec": 1}).Status, "timed_out")
	_, findings := s.Examine(t)
	expect.Equal(t, "doctor on limits", findings["limits"].Severity, "warning")

	s.Operator = "require_limits: true"
	expect.Mentions(t, StartDaemon(t, s).Status().Error, "require_limits")
}

func TestJailReadOnlyPaths(t *testing.T) {
	home := Scratch(t) // of another user, as with nvm
	expect.NoError(t, errors.Join(os.Chown(home, Stranger.UID, Stranger.GID), os.Chmod(home, 0o750)))
	tools := home + "/tools"
	WriteFile(t, tools+"/bin/greet", "#!/bin/sh\necho hello")
	expect.NoError(t, os.Chmod(tools+"/bin/greet", 0o755))
	ForEach(t, Engines[:2], func(t *testing.T, s Setting) {
		s.Operator = "jail:\n  read_only_paths: [" + tools + "]"
		d := StartDaemon(t, s)
		d.Prints("greet", "hello")
		expect.Mentions(t, d.Exec("touch "+tools+"/x").Stderr, "Read-only")
		expect.Mentions(t, d.Exec("cat /etc/shadow").Stderr, "No such file")
		d.Prints(`python -c "import ssl; print(ssl.create_default_context().cert_store_stats()['x509_ca'] > 10)"`, "True")
		d.Prints(`node -p '1 + 1'`, "2")
	})
}

// As on WSL. A user namespace can mount /proc only with the same flag.
func TestAHostWhoseProcIsNoatime(t *testing.T) {
	s := Setting{Engine: "builtin", Wrapper: []string{"unshare", "-m", "sh", "-ec", `mount -o remount,bind,noatime /proc; exec "$@"`, "sh"}}
	StartDaemon(t, s).Prints("grep -c ' /proc proc .*noatime' /proc/mounts", "1")
}

func TestHostPathsAreOpenedWithTheOwnersPermissions(t *testing.T) {
	private := Scratch(t)
	expect.NoError(t, os.MkdirAll(private+"/roots-own/open", 0o777))
	expect.NoError(t, os.Chmod(private+"/roots-own", 0o700))
	d := StartDaemon(t, Setting{Engine: "builtin", Owner: &Stranger})
	expect.Mentions(t, d.Call("box_create_session", d.Spec(Fields{"host_path": private + "/roots-own/open"}), nil), "BoxValidationError:", "permission denied")
	expect.Mentions(t, d.Call("box_create_session", d.Spec(Fields{"host_path": d.Dir + "/state/runs"}), nil), "BoxValidationError:")
	d.Create()
	expect.Equal(t, "the owner of a workspace that was made", Shell(t, `stat -c %u "$1"`, d.Workspace), "54321")
}

func TestSeveralBackendsAtOnce(t *testing.T) {
	d := StartDaemon(t, Setting{Socket: SharedContainerd(t).Socket, Env: []string{"LANGBOX_JAIL_ENGINE=builtin"}})
	expect.Equal(t, "what local takes", d.Exec("true").Engine, "containerd")
	expect.Equal(t, "the engine asked for", d.Exec("true", Fields{"session_id": "j", "backend": "nsjail"}).Engine, "builtin")
	expect.Mentions(t, d.Call("box_create_session", d.Spec(Fields{"backend": "nsjail"}), nil), "already exists with backend=docker")
}
