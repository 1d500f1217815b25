// Package doctor checks which features work on this machine, by trying each feature.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/internal/gateway/netpolicy"
	"langbox/runtime"
)

// A Severity says how much a finding matters.
type Severity string

// The severities.
const (
	OK      Severity = "ok"
	Info    Severity = "info"    // something optional is missing
	Warning Severity = "warning" // sandboxes run, but a feature or a limit is missing
	Error   Severity = "error"   // no sandbox runs
)

// A Finding is one fact about the machine. Its code is stable, and its text has the fix.
type Finding struct {
	Code     string   `json:"code"`
	Severity Severity `json:"severity"`
	Text     string   `json:"text"`
}

// A Report is OK if no finding is an error.
type Report struct {
	OK       bool      `json:"ok"`
	Findings []Finding `json:"findings"`
}

func (r *Report) add(code string, severity Severity, format string, args ...any) {
	r.OK = r.OK && severity != Error
	r.Findings = append(r.Findings, Finding{code, severity, strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; ")})
}

// CannotStart returns the report for a langbox that failed to start with err.
func CannotStart(err error) *Report {
	report := &Report{}
	report.add("start", Error, "%v", err)
	return report
}

// Examine probes every backend, and then checks the backend that `local` selects in detail.
func Examine(ctx context.Context, r *runtime.Runtime, operator *configfile.Operator, owner box.User, image string) *Report {
	report := &Report{OK: true}
	if err := r.State.Prepare(); err != nil {
		report.add("state", Error, "%v", err)
		return report
	}
	report.add("state", OK, "%s", r.State.Root)
	for _, backend := range r.Backends {
		if _, err := r.Probe(ctx, backend); err != nil {
			report.add("engine."+backend.Traits().Engine, Info, "%v", err)
		} else if err := checkImage(ctx, backend, image); err != nil {
			report.add("engine."+backend.Traits().Engine, Warning, "%v: run `sudo langbox image pull %s`, or import the image with `sudo langbox image import FILE`", err, image)
		} else if backend.Traits().Isolated {
			report.add("engine."+backend.Traits().Engine, OK, "works, as backend %s", backend.Traits().Family)
		} else {
			report.add("engine."+backend.Traits().Engine, OK, "works, but has no isolation; it is used only if box.backend is host")
		}
	}
	choice := r.ChooseLocal(ctx, owner, image)
	if choice.Err != nil {
		report.add("local", Error, "no engine with isolation works: fix one of the engines above")
		return report
	}
	if choice.Interim {
		report.add("local", Warning, "backend local uses %s for now: %s", choice.Backend.Traits().Engine, choice.Passed)
	} else {
		report.add("local", OK, "backend local uses %s", choice.Backend.Traits().Engine)
	}
	if enforced := choice.Abilities.Enforced; enforced.All() {
		report.add("limits", OK, "memory, PIDs and CPU are enforced by %s", choice.Abilities.Cgroups)
	} else {
		report.add("limits", Warning, "enforced: memory %t, PIDs %t, CPU %t; %s", enforced.Memory, enforced.PIDs, enforced.CPU, choice.Abilities.Cgroups)
	}
	examineCeiling(r.CeilingUse(), report)
	examineStorage(r, operator, report)
	// The remaining checks run in a jail, because a container would need an image.
	if r.Choose(ctx, box.Nsjail).Err == nil {
		examineJail(ctx, r, owner, report)
	}
	return report
}

func examineCeiling(use box.CeilingUse, report *Report) {
	figures := fmt.Sprintf("sandboxes use %d of %d MB and %d of %d PIDs; the machine has %d MB available", use.Memory>>20, use.MaxMemory>>20, use.PIDs, use.MaxPIDs, use.FreeMemory>>20)
	switch {
	case use.MaxMemory == 0 || use.MaxPIDs == 0:
		report.add("ceiling", Warning, "in force for all sandboxes together: memory %t, PIDs %t; see the finding `limits`", use.MaxMemory > 0, use.MaxPIDs > 0)
	case use.Short != "":
		report.add("ceiling", Warning, "%s: %s", use.Short.Shortage(), figures)
	default:
		report.add("ceiling", OK, "%s", figures)
	}
}

func checkImage(ctx context.Context, backend box.Backend, image string) error {
	if checker, ok := backend.(box.ImageStore); ok {
		return checker.CheckImage(ctx, image)
	}
	return nil
}

func examineJail(ctx context.Context, r *runtime.Runtime, owner box.User, report *Report) {
	principal := r.NewPrincipal(runtime.Identity{User: owner, Workdir: "/"}, nil)
	defer principal.Close()
	inJail := func(network box.Network, script string) (string, error) {
		workspace, err := principal.Enter(ctx, runtime.Scope{Generation: 1})
		if err != nil {
			return "", err
		}
		spec := box.DefaultSpec()
		spec.Backend, spec.Network = box.Nsjail, network
		var out strings.Builder
		outcome, err := workspace.Run(ctx, &box.Request{
			Session: "doctor-" + string(network), Spec: spec, Timeout: time.Minute,
			Command: box.Command{Script: script, Dir: box.WorkspacePath}, Stdout: &out, Stderr: io.Discard,
		})
		if err == nil && outcome.TimedOut {
			err = errors.New("a command timed out")
		}
		return strings.TrimSpace(out.String()), err
	}

	switch missing, err := inJail(box.NetworkOff, `for p in python3 npx uvx; do command -v $p >/dev/null || printf '%s ' $p; done`); {
	case err != nil:
		report.add("programs", Warning, "%v", err)
	case missing == "":
		report.add("programs", OK, "python3, npx and uvx are available in a jail")
	default:
		severity := Info
		if strings.HasPrefix(missing, "python3") {
			severity = Warning // LangBot's file tools and attachments need python3.
		}
		report.add("programs", severity, "not found in a jail: %s. Install under /usr, or add the directory to jail.read_only_paths", missing)
	}

	if jail, ok := r.Choose(ctx, box.Nsjail).Backend.(interface{ MissingPaths() ([]string, error) }); ok {
		if paths, err := jail.MissingPaths(); err != nil {
			report.add("links", Warning, "%v", err)
		} else if len(paths) > 0 {
			report.add("links", Info, "some programs link to paths that a jail does not see: %s. "+
				"If a sandbox needs such a program, and the path holds no secret, add the path to jail.read_only_paths", strings.Join(paths, ", "))
		}
	}

	switch r.Operator.Network.Mode {
	case netpolicy.ModeOff:
		report.add("network", Info, "network.mode is off, so sessions that ask for the network are refused")
	case netpolicy.ModeHost:
		report.add("network", Warning, "network.mode is host, so sandboxes can reach this machine's own ports")
	default:
		if _, err := inJail(box.NetworkOn, ":"); err != nil {
			report.add("network", Warning, "`network: on` does not work: %v", err)
		} else {
			report.add("network", OK, "`network: on` is filtered")
		}
	}
}
