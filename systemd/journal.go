package systemd

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"

	"github.com/coreos/go-systemd/v22/journal"
)

// Journal returns a handler that sends each attribute to the journal, as the field
// LANGBOX_<KEY>. It returns nil if standard error is not connected to the journal.
func Journal(level slog.Level) slog.Handler {
	if connected, _ := journal.StderrIsJournalStream(); !connected || !journal.Enabled() {
		return nil
	}
	return &journalHandler{level: level, send: journal.Send}
}

type journalHandler struct {
	level slog.Level
	attrs []slog.Attr
	send  func(message string, priority journal.Priority, fields map[string]string) error
}

func (h *journalHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.level }

func (h *journalHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	next := *h
	next.attrs = slices.Concat(h.attrs, attrs)
	return &next
}

// WithGroup ignores the name, because the journal's fields are flat.
func (h *journalHandler) WithGroup(string) slog.Handler { return h }

func (h *journalHandler) Handle(_ context.Context, record slog.Record) error {
	quoted := strconv.QuoteToGraphic(record.Message) // net/http logs its errors as messages
	message := []byte(quoted[1 : len(quoted)-1])
	fields := map[string]string{"SYSLOG_IDENTIFIER": "langbox", "LANGBOX_EVENT": record.Message}
	add := func(key string, value slog.Value) {
		text := value.Resolve().String()
		fields["LANGBOX_"+strings.ToUpper(key)] = text
		// A terminal shows the message, so untrusted text is quoted there.
		if quoted := strconv.QuoteToGraphic(text); len(quoted) != len(text)+2 || strings.ContainsAny(text, " =") {
			text = quoted
		}
		message = append(message, " "+key+"="+text...)
	}
	for _, attr := range h.attrs {
		add(attr.Key, attr.Value)
	}
	for attr := range record.Attrs {
		add(attr.Key, attr.Value)
	}
	return h.send(string(message), priority(record.Level), fields)
}

func priority(level slog.Level) journal.Priority {
	switch {
	case level >= slog.LevelError:
		return journal.PriErr
	case level >= slog.LevelWarn:
		return journal.PriWarning
	case level >= slog.LevelInfo:
		return journal.PriInfo
	}
	return journal.PriDebug
}
