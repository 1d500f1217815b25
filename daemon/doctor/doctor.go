// Package doctor checks which features work on this machine, by trying each feature.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"langbox/box"
	"langbox/daemon"
	"langbox/daemon/service"
)

// A Severity says how much a finding matters.
type Severity string

// The severities.
const (
	OK      Severity = "ok"
	Info    Severity = "info"    // something optional is missing
	Warning Severity = "warning" // sandboxes run, but a feature or a limit is missing
	Error   Severity = "error"   // no sandbox runs, or chats are not kept apart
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
	text := strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; ")
	r.OK, r.Findings = r.OK && severity != Error, append(r.Findings, Finding{code, severity, text})
}

// addFailure adds a warning, unless the check failed only because it did not run as root.
func (r *Report) addFailure(code string, err error, fix string) {
	if errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
		r.add(code, Info, "%v: run `sudo langbox doctor` to check it", err)
	} else {
		r.add(code, Warning, "%v%s", err, fix)
	}
}

// Examine checks the machine and the service. It always returns a report. An error is a failure to clean up.
func Examine(ctx context.Context, o *daemon.Options, image string) (*Report, error) {
	r := &Report{OK: true}
	defer r.examineService(ctx, service.FindSocket(o.Socket), o.Version)
	d, err := daemon.Open(o)
	if err != nil {
		r.add("start", Error, "%v", err)
		return r, nil
	}

	r.examineEngines(ctx, d, image)
	r.examineOperator(ctx, d.Settings)
	r.examineGateway(ctx, d)
	return r, d.Close(ctx)
}

// examineEngines probes every backend, and then checks the backend that `local` selects in detail.
func (r *Report) examineEngines(ctx context.Context, d *daemon.Daemon, image string) {
	if err := d.State.Prepare(); err != nil {
		r.add("state", Error, "%v", err)
		return
	}
	r.add("state", OK, "%s", d.State.Root)
	for _, backend := range d.Backends {
		severity, text := judgeEngine(ctx, d, backend, image)
		r.add("engine."+backend.Traits().Engine, severity, "%s", text)
	}

	choice := d.ChooseLocal(ctx, d.Owner, image)
	switch {
	case choice.Err != nil:
		r.add("local", Error, "no engine with isolation works: fix one of the engines above")
		return
	case choice.Interim:
		r.add("local", Warning, "backend local uses %s for now: %s", choice.Backend.Traits().Engine, choice.Passed)
	default:
		r.add("local", OK, "backend local uses %s", choice.Backend.Traits().Engine)
	}
	if e, cgroups := choice.Abilities.Enforced, choice.Abilities.Cgroups; e.All() {
		r.add("limits", OK, "memory, PIDs and CPU are enforced by %s", cgroups)
	} else {
		r.add("limits", Warning, "enforced: memory %t, PIDs %t, CPU %t; %s", e.Memory, e.PIDs, e.CPU, cgroups)
	}

	r.examineCeiling(d.CeilingUse())
	r.examineStorage(d)
	r.examineJail(ctx, d)
}

func judgeEngine(ctx context.Context, d *daemon.Daemon, backend box.Backend, image string) (Severity, string) {
	if _, err := d.Probe(ctx, backend); err != nil {
		return Info, err.Error()
	}
	if store, ok := backend.(box.ImageStore); ok {
		if err := store.CheckImage(ctx, image); err != nil {
			return Warning, fmt.Sprintf("%v: run `sudo langbox image pull %s`, "+
				"or import the image with `sudo langbox image import FILE`", err, image)
		}
	}
	if !backend.Traits().Isolated {
		return OK, "works, but has no isolation; it is used only if box.backend is host"
	}
	return OK, fmt.Sprint("works, as backend ", backend.Traits().Family)
}
