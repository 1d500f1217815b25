package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"

	"langbox/cmd/langbox/internal/hook"
	"langbox/internal/config"
	"langbox/rpc"
	"langbox/service"
)

// ExamineService asks the service, which may run as another user and see another machine than we do.
func (r *Report) ExamineService(ctx context.Context, socket service.Socket, version string) {
	health, err := socket.Health(ctx)
	switch {
	case errors.Is(err, service.ErrAbsent) && unitIs(ctx, "is-enabled", "langbox.socket"):
		r.add("service", Warning, "%v: run `sudo systemctl restart langbox.socket`, and see `journalctl -u langbox`", err)
	case errors.Is(err, service.ErrAbsent):
		r.add("service", Info, "%v, so `langbox stdio` serves in process and sessions end with it: "+
			"install the package, or run `sudo systemctl enable --now langbox.socket`", err)
	case err != nil:
		r.add("service", Warning, "%v", err)
	case health.Engine == "":
		r.add("service", Error, "it answers on %s, and has no isolating engine: %s", socket, health.Problem)
	case !health.Limits:
		r.add("service", Warning, "it answers on %s with %s, and cannot enforce every limit: %s", socket, health.Engine, health.Problem)
	case health.Version != version:
		r.add("service", Warning, "it runs %s, and this is %s: run `systemctl restart langbox`", health.Version, version)
	default:
		r.add("service", OK, "it answers on %s with %s and every limit, and serves /metrics there", socket, health.Engine)
	}
}

func unitIs(ctx context.Context, state, unit string) bool {
	return exec.CommandContext(ctx, "systemctl", "--quiet", state, unit).Run() == nil
}

// ExamineOperator looks at the settings that only a daemon acts on.
func (r *Report) ExamineOperator(ctx context.Context, operator *config.Operator) {
	if operator.Audit == config.AuditOff {
		r.add("audit", Info, "commands leave no record: set `audit: digest` in the operator's file")
	} else {
		r.add("audit", OK, "each command leaves a %s record: `journalctl -u langbox LANGBOX_EVENT=command`", operator.Audit)
	}
	tcp, listens := &operator.TCP, unitIs(ctx, "is-active", "langbox-tcp.socket")
	if !listens && *tcp == (config.TCP{}) {
		return
	}
	token, tokenErr := tcp.Token()
	_, tlsErr := tcp.TLS()
	info, _ := os.Stat(string(tcp.TokenFile))
	switch err := errors.Join(tokenErr, tlsErr, rpc.Credentials{Token: token}.Validate()); {
	case errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0:
		r.add("tcp", Info, "%v: run `sudo langbox doctor` to check it", err)
	case err != nil:
		r.add("tcp", Warning, "%v: repair `tcp` in the operator's file", err)
	case listens && operator.User == "":
		r.add("tcp", Warning, "langbox-tcp.socket refuses every client: set `user` in the operator's file")
	case listens && token == "" && !unitGivesToken(ctx):
		r.add("tcp", Warning, "langbox-tcp.socket refuses every client: set tcp.token_file in the operator's file")
	case info != nil && info.Mode()&0o004 != 0:
		r.add("tcp", Warning, "every user can read the token: run `chmod o= %s`", tcp.TokenFile)
	default:
		r.add("tcp", OK, "control over TCP is set up; TLS: %t", tcp.CertFile != "")
	}
}

// unitGivesToken goes by the unit's text, as systemctl shows no credential.
func unitGivesToken(ctx context.Context) bool {
	unit, _ := exec.CommandContext(ctx, "systemctl", "cat", "langbox.service").Output() // none gives none
	for line := range strings.Lines(string(unit)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		if strings.Contains(key, "Credential") && strings.HasPrefix(value, "token") || key == "EnvironmentFile" || strings.Contains(value, "LANGBOT_BOX_CONTROL_TOKEN=") {
			return true
		}
	}
	return false
}

// ExamineLangBot says whether the LangBot at path starts binary.
func (r *Report) ExamineLangBot(ctx context.Context, path, binary string) {
	env, err := hook.Find(ctx, path)
	if err != nil {
		r.add("hook", Warning, "%v", err)
		return
	}
	fix := fmt.Sprintf("run `langbox langbot install %s`", path)
	switch present, current := env.Installed(binary); {
	case current:
		r.add("hook", OK, "LangBot starts %s", binary)
	case present:
		r.add("hook", Warning, "%q starts another binary than %s: %s", env.File, binary, fix)
	default:
		r.add("hook", Warning, "LangBot starts its own runtime, as it does again after its environment is rebuilt: %s", fix)
	}
}
