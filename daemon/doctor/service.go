package doctor

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os/exec"
	"slices"
	"strings"

	"langbox/daemon/configfile"
	"langbox/daemon/service"
	"langbox/rpc"
	"langbox/runtime/config"
)

// examineService asks the service for its health. The service may have other
// permissions than this process, and so other results.
func (r *Report) examineService(ctx context.Context, socket service.Socket, version string) {
	health, err := socket.Health(ctx)
	switch {
	case errors.Is(err, service.ErrAbsent) && unitIs(ctx, "is-enabled", "langbox.socket"):
		r.add("service", Warning, "%v: run `sudo systemctl restart langbox.socket`, and see `journalctl -u langbox`", err)
	case errors.Is(err, service.ErrAbsent):
		r.add("service", Info, "%v, so sessions end when LangBot stops: "+
			"install the package, or run `sudo systemctl enable --now langbox.socket`", err)
	case err != nil:
		r.add("service", Warning, "%v", err)
	case health.Engine == "":
		r.add("service", Error, "the service answers on %s, but no engine with isolation works: %s",
			socket, health.Problem)
	case !health.Limits:
		r.add("service", Warning, "the service answers on %s with %s, but cannot enforce every limit: %s",
			socket, health.Engine, health.Problem)
	case health.Interim != "":
		r.add("service", Warning, "the service answers on %s, and uses %s for now: %s",
			socket, health.Engine, health.Interim)
	case health.Version != version:
		r.add("service", Warning, "the service has version %s, but this program has version %s: "+
			"run `systemctl restart langbox`", health.Version, version)
	default:
		r.add("service", OK, "the service answers on %s with %s and every limit, and serves /metrics there",
			socket, health.Engine)
	}
	if health.Settings != nil {
		r.examineSettings(health.Settings)
	}
	for _, problem := range health.HookProblems {
		r.add("chats", Error, "%s", problem)
	}
	if health.FailedProcesses > 0 {
		r.add("processes", Warning, "managed processes, such as MCP servers, that have failed in the last day: %d; "+
			"run `langbox logs` to see why", health.FailedProcesses)
	}
}

// examineSettings compares the operator's file with the settings that the service has in force.
func (r *Report) examineSettings(inForce *service.Settings) {
	file := cmp.Or(inForce.File, configfile.OperatorPath)
	written, err := configfile.LoadOperator(inForce.File)
	if err != nil {
		r.add("settings", Warning, "the service keeps its old settings, because the file is now bad: %v", err)
		return
	}

	keys := slices.Concat(slices.Collect(maps.Keys(inForce.Sections)), slices.Collect(maps.Keys(written.Sections)))
	slices.Sort(keys)
	var differing []string
	for _, key := range slices.Compact(keys) {
		if inForce.Sections[key] != written.Sections[key] {
			differing = append(differing, key+": "+cmp.Or(inForce.Sections[key], "the default"))
		}
	}
	if len(differing) == 0 {
		r.add("settings", OK, "%s is in force", file)
		return
	}
	r.add("settings", Warning, "%s differs from the service's settings, and the checks above describe the file. "+
		"In force: %s. Run `sudo systemctl reload langbox`, or `langbox reload`", file, strings.Join(differing, "; "))
}

func unitIs(ctx context.Context, state, unit string) bool {
	return exec.CommandContext(ctx, "systemctl", "--quiet", state, unit).Run() == nil
}

// examineOperator checks the settings that only a daemon uses.
func (r *Report) examineOperator(ctx context.Context, operator *configfile.Operator) {
	if operator.Unreadable {
		r.add("operator", Info, "this user cannot read %s, so the checks above used the default settings, "+
			"and this user's own daemon does not start: run `sudo langbox doctor`", configfile.OperatorPath)
		return
	}
	if operator.Audit == config.AuditOff {
		r.add("audit", Info, "commands are not recorded: set `audit: digest` in the operator's file")
	} else {
		r.add("audit", OK, "each command is recorded (audit: %s): see `journalctl -u langbox LANGBOX_EVENT=command`",
			operator.Audit)
	}
	tcp, listens := &operator.TCP, unitIs(ctx, "is-active", "langbox-tcp.socket")
	if !listens && *tcp == (rpc.TCP{}) {
		return
	}
	token, tokenErr := tcp.Token()
	_, tlsErr := tcp.TLS()
	switch err := errors.Join(tokenErr, tlsErr, rpc.Credentials{Token: token}.Validate()); {
	case err != nil:
		r.addFailure("tcp", err, ": fix `tcp` in the operator's file")
	case listens && operator.User == "":
		r.add("tcp", Warning, "langbox-tcp.socket refuses every client: set `user` in the operator's file")
	case listens && token == "" && !unitGivesToken(ctx):
		r.add("tcp", Warning, "langbox-tcp.socket refuses every client: set tcp.token_file in the operator's file")
	default:
		r.add("tcp", OK, "control over TCP is set up; TLS: %t", tcp.CertFile != "")
	}
}

// unitGivesToken reads the unit's text, because `systemctl show` does not list credentials.
func unitGivesToken(ctx context.Context) bool {
	unit, _ := exec.CommandContext(ctx, "systemctl", "cat", "langbox.service").Output() // A missing unit has no text.
	for line := range strings.Lines(string(unit)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		isCredential := strings.Contains(key, "Credential") && strings.HasPrefix(value, "token")
		if isCredential || key == "EnvironmentFile" || strings.Contains(value, "LANGBOT_BOX_CONTROL_TOKEN=") {
			return true
		}
	}
	return false
}
