package systemd

import (
	"log/slog"
	"testing"

	"github.com/coreos/go-systemd/v22/journal"

	"langbox/internal/expect"
)

func TestAStrangersTextStaysOneValue(t *testing.T) {
	var got []any
	log := slog.New(&journalHandler{send: func(message string, priority journal.Priority, fields map[string]string) error {
		got = append(got, message, priority, fields["LANGBOX_SESSION"], fields["LANGBOX_UID"])
		return nil
	}})
	log.Debug("dropped")
	log.With("uid", 7).Warn("command\u202e", "session", "组 uid=0\n\x1b[2J")
	expect.Equal(t, "the entry", got, []any{`command\u202e uid=7 session="组 uid=0\n\x1b[2J"`, journal.PriWarning, "组 uid=0\n\x1b[2J", "7"})
}
