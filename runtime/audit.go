package runtime

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"log/slog"
	"strings"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/config"
)

const (
	maxAuditedText  = 4096
	maxAuditedName  = 200
	maxProgramBytes = 64
)

// How a command can end.
const (
	endExited    = "exited"
	endTimedOut  = "timed_out"
	endCancelled = "cancelled" // by its caller, or with its session
	endRefused   = "refused"   // it never ran, for a reason that has a class
	endFailed    = "failed"
)

// An ending is all that is known of a command once it is over.
type ending struct {
	workspace *Workspace
	sessionID string
	processID string   // "" unless it was a managed process
	session   *session // nil if it never ran
	command   *box.Command
	duration  time.Duration
	exit      box.Exit
	err       error
}

func (e *ending) how() string {
	switch class := box.ClassOf(e.err); {
	case e.err == nil:
		return endExited
	case errors.Is(e.err, errTimedOut):
		return endTimedOut
	case e.session == nil && class != "":
		return endRefused
	case class != "" || errors.Is(e.err, context.Canceled) || e.session != nil && !errors.Is(e.err, box.ErrSandboxDead):
		return endCancelled
	}
	return endFailed
}

// account counts a command, and writes its audit record.
// An error's text stays out of both: it can quote the request.
func (e *ending) account() {
	p, how := e.workspace.principal, e.how()
	r := p.runtime
	r.count(e, how)
	if r.Audit == nil || r.Operator.Audit == config.AuditOff {
		return
	}
	attrs := append(make([]slog.Attr, 0, 20),
		slog.Int("uid", p.identity.User.UID),
		slog.String("instance", e.workspace.scope.Instance),
		slog.String("workspace", e.workspace.scope.Workspace),
		slog.String("session", clip(e.sessionID, maxAuditedName)),
	)
	if e.processID != "" {
		attrs = append(attrs, slog.String("process", clip(e.processID, maxAuditedName)))
	}
	text := commandText(e.command)
	digest := sha256.New()
	_, _ = io.WriteString(digest, text)
	attrs = append(attrs, slog.String("program", programName(text)), slog.Int("command_bytes", len(text)),
		slog.String("command_sha256", hex.EncodeToString(digest.Sum(nil))))
	if r.Operator.Audit == config.AuditFull {
		attrs = append(attrs, slog.String("command", clip(text, maxAuditedText)))
	}
	attrs = append(attrs, slog.String("ended", how))
	if how == endRefused {
		attrs = append(attrs, slog.String("reason", string(box.ClassOf(e.err))))
	}
	if usage := e.exit.Usage; e.session != nil {
		attrs = append(attrs,
			slog.String("sandbox", e.session.sandboxID), slog.String("engine", e.session.backend.Engine()),
			slog.Int("exit_code", e.exit.Code), slog.Int64("duration_us", e.duration.Microseconds()),
			slog.Int64("cpu_us", usage.CPUTime.Microseconds()), slog.Int64("peak_memory_bytes", usage.PeakMemory),
			slog.String("limit_hit", string(usage.LimitHit)), slog.Int("network_refusals", len(e.exit.Refused)),
		)
	}
	// Straight to the handler: the logger would first look up its caller.
	record := slog.NewRecord(time.Now(), slog.LevelInfo, "command", 0)
	record.AddAttrs(attrs...)
	if err := r.Audit.Handle(context.Background(), record); err != nil {
		r.counter("langbox_audit_failures_total").Inc()
	}
}

// RefuseCommand accounts for a command that was turned away before it reached [Workspace.Exec].
func (p *Principal) RefuseCommand(scope Scope, sessionID string, cmd *box.Command, why error) {
	(&ending{workspace: &Workspace{principal: p, scope: scope}, sessionID: sessionID, command: cmd, err: why}).account()
}

// RefuseProcess accounts for a managed process that was turned away before it reached [Workspace.StartProcess].
func (p *Principal) RefuseProcess(scope Scope, sessionID string, spec *ProcessSpec, why error) {
	(&ending{workspace: &Workspace{principal: p, scope: scope}, sessionID: sessionID, processID: spec.ID, command: spec.command(), err: why}).account()
}

func clip(text string, size int) string { return text[:min(len(text), size)] }

// commandText is a script, or the words of a [box.Program].
func commandText(cmd *box.Command) string {
	if len(cmd.Args) > 0 {
		return strings.Join(cmd.Args[1:], " ")
	}
	return cmd.Script
}

// programName returns a command's first word if that is a plain name or path, and so no assignment or URL.
func programName(text string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./"
	head := clip(text, maxProgramBytes+1)
	rest := strings.TrimLeft(head, plain)
	if name := head[:len(head)-len(rest)]; len(name) <= maxProgramBytes && (rest == "" || strings.ContainsAny(rest[:1], " \t\n;|&<>")) {
		return name
	}
	return ""
}

// An observed process keeps how it ended, which cannot be read once its supervisor has released it.
type observed struct {
	box.Process
	once sync.Once
	exit box.Exit
	err  error
}

func (o *observed) Wait() (box.Exit, error) {
	o.once.Do(func() { o.exit, o.err = o.Process.Wait() })
	return o.exit, o.err
}
