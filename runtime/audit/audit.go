// Package audit writes a record of every command, and keeps the runtime's metrics and logs.
// An error's text goes only into the logs, which stay in memory, because it can quote the request.
package audit

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"time"

	"github.com/VictoriaMetrics/metrics"

	"langbox/box"
	"langbox/runtime/audit/logs"
)

const (
	maxText = 4096
	maxName = 200
)

// How a command can end.
const (
	exited    = "exited"
	timedOut  = "timed_out"
	cancelled = "cancelled" // by its caller, or with its session
	refused   = "refused"   // it never ran, for a reason that has a class
	failed    = "failed"
)

// A Source says who asked for a command.
type Source struct {
	UID                          int
	Instance, Workspace, Session string
	ExecUID                      *int // who ran `langbox exec`; nil if the client asked
}

// An Event is the end of a command or a managed process.
type Event struct {
	Source
	Process string // "" unless it was a managed process
	Command *box.Command
	Err     error

	// These are zero if the command never ran.
	box.Result
	Sandbox string
	Wait    time.Duration // from the request to the start
	Stopped bool          // a managed process was told to stop
}

func (e *Event) ran() bool { return e.Sandbox != "" }

func (e *Event) ended() string {
	switch class := box.ClassOf(e.Err); {
	case e.TimedOut && e.Err == nil:
		return timedOut
	case e.Err == nil:
		return exited
	case !e.ran() && class != "":
		return refused
	case errors.Is(e.Err, box.ErrSandboxDead) || errors.Is(e.Err, box.ErrKillFailed):
		return failed
	case e.ran() || errors.Is(e.Err, context.Canceled):
		return cancelled
	}
	return failed
}

// A Recorder takes events. Its methods are safe for concurrent use.
type Recorder struct {
	Logs logs.Store

	handler slog.Handler // nil if no records are written
	full    bool         // records and logs show the text of a command
	metrics *metrics.Set
}

// Record counts an event, and writes its audit record.
func (r *Recorder) Record(e *Event) {
	ended := e.ended()
	r.count(e, ended)
	r.log(e, ended)
	if r.handler == nil {
		return
	}
	attrs := e.attrs()
	if e.Process != "" {
		attrs = append(attrs, slog.String("process", clip(e.Process, maxName)))
	}
	if e.ExecUID != nil {
		attrs = append(attrs, slog.Int("exec_uid", *e.ExecUID))
	}
	text := commandText(e.Command)
	digest := sha256.Sum256([]byte(text)) // A reader of the journal can use the digest to confirm a guess at a command.
	attrs = append(attrs, slog.String("program", ProgramName(text)), slog.Int("command_bytes", len(text)),
		slog.String("command_sha256", hex.EncodeToString(digest[:])))
	if r.full {
		attrs = append(attrs, slog.String("command", clip(text, maxText)))
	}
	attrs = append(attrs, slog.String("ended", ended))
	if ended == refused {
		attrs = append(attrs, slog.String("reason", string(box.ClassOf(e.Err))))
	}
	if usage := e.Usage; e.ran() {
		attrs = append(attrs,
			slog.String("sandbox", e.Sandbox), slog.String("engine", e.Backend.Engine),
			slog.Int("exit_code", e.Code), slog.Int64("duration_us", e.Duration.Microseconds()),
			slog.Int64("cpu_us", usage.CPUTime.Microseconds()), slog.Int64("peak_memory_bytes", usage.PeakMemory),
			slog.String("limit_hit", string(usage.LimitHit)), slog.Int("network_refusals", len(e.Refused)),
		)
	}
	if e.Hosts != nil {
		attrs = append(attrs, hostsAttr(e.Hosts))
	}
	r.write("command", attrs)
}

// RecordBackground writes the audit record of traffic that is in the record of no command.
func (r *Recorder) RecordBackground(source Source, hosts box.Hosts) {
	if r.handler != nil {
		r.write("network", append(source.attrs(), hostsAttr(hosts)))
	}
}

func hostsAttr(hosts box.Hosts) slog.Attr {
	text, _ := json.Marshal(hosts) // Texts and numbers always have an encoding.
	return slog.String("hosts", string(text))
}

// RecordSecret counts a request that has a secret, and writes its audit record.
func (r *Recorder) RecordSecret(source Source, name, host string) {
	r.counter("langbox_secret_uses_total").Inc()
	if r.handler != nil {
		r.write("secret", append(source.attrs(), slog.String("secret", name), slog.String("host", host)))
	}
}

func (s *Source) attrs() []slog.Attr {
	return []slog.Attr{
		slog.Int("uid", s.UID), slog.String("instance", s.Instance), slog.String("workspace", s.Workspace),
		slog.String("session", clip(s.Session, maxName)),
	}
}

// write calls the handler directly, because a logger would first look up its caller.
func (r *Recorder) write(event string, attrs []slog.Attr) {
	record := slog.NewRecord(time.Now(), slog.LevelInfo, event, 0)
	record.AddAttrs(attrs...)
	if err := r.handler.Handle(context.Background(), record); err != nil {
		r.counter("langbox_audit_failures_total").Inc()
	}
}

func clip(text string, size int) string { return text[:min(len(text), size)] }

// commandText returns a script, or the words of a [box.Program].
func commandText(cmd *box.Command) string {
	if len(cmd.Args) > 0 {
		return strings.Join(cmd.Args[1:], " ")
	}
	return cmd.Script
}

var programForm = regexp.MustCompile(`^([\w+./-]{1,64})($|[ \t\n;|&<>])`)

// ProgramName returns a command's first word if that is a plain name or path.
// An assignment or a URL could hold a secret.
func ProgramName(text string) string {
	if match := programForm.FindStringSubmatch(text); match != nil {
		return match[1]
	}
	return ""
}
