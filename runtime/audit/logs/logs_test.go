package logs

import (
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"

	"langbox/internal/expect"
)

var process = Name{Session: "s", Process: "p"}

func all(Name) bool { return true }

func stderrOf(l *Log) (text string) {
	for _, entry := range l.Entries {
		if entry.Stderr {
			text += entry.Text
		}
	}
	return text
}

func TestAFollowerGetsEveryByteOrAGap(t *testing.T) {
	var s Store
	s.Begin(process, Run{})
	r, w := rand.New(rand.NewPCG(1, 2)), s.Stderr(process)
	var position uint64
	gaps := 0
	for round := range 200 {
		written := strings.Repeat(fmt.Sprintln("汉", round), 1+r.IntN(1<<r.IntN(15)))
		for rest := written; rest != ""; {
			n, _ := io.WriteString(w, rest[:1+r.IntN(len(rest))])
			rest = rest[n:]
		}
		var logs []Log
		logs, position = s.Read(position, all)
		got := stderrOf(&logs[0])
		if !strings.HasSuffix(written, got) || logs[0].Gap != (got != written) || len(got) > 32<<10 || !utf8.ValidString(logs[0].Entries[0].Text) {
			t.Fatalf("round %d: got %d of %d bytes, and the gap is %t", round, len(got), len(written), logs[0].Gap)
		}
		if logs[0].Gap {
			gaps++
		}
	}
	expect.Equal(t, "some rounds overflowed", gaps > 0, true)
}

func TestOnlyAUsersOwnEndedLogsOfTheSameKindMakeRoom(t *testing.T) {
	var s Store
	running, others := Name{Session: "running"}, Name{UID: 1, Session: "s"}
	s.Begin(running, Run{})
	s.Refuse(running, "a command was refused")
	s.Refuse(others, "refused")
	s.Begin(process, Run{})
	s.End(process, "exited with 1", true)
	for i := range 1000 {
		s.Refuse(Name{Session: fmt.Sprint(i, strings.Repeat("x", 2*maxName))}, strings.Repeat("x", 2*maxNote))
	}
	logs, _ := s.Read(0, all)
	expect.Equal(t, "the number of logs", len(logs), 3+256)
	expect.Equal(t, "the oldest", []Name{logs[0].Name, logs[1].Name, logs[2].Name}, []Name{running, others, process})
	expect.Equal(t, "their statuses", []string{logs[0].Status, logs[2].Status}, []string{"", "exited with 1"})
	expect.Equal(t, "the next", []any{logs[3].Session[:4], len(logs[3].Session), len(logs[3].Status)}, []any{"744x", maxName, maxNote})
}

func TestTail(t *testing.T) {
	for n, want := range []string{"", "[end]", "\n\ntwo\n[end]", "one\n\ntwo\n[end]", "[start]one\n\ntwo\n[end]"} {
		l := Log{Entries: []Entry{{Text: "[start]"}, {Text: "one\n\ntw", Stderr: true}, {Text: "o\n", Stderr: true}, {Text: "[end]"}}}
		l.Tail(n)
		got := ""
		for _, entry := range l.Entries {
			got += entry.Text
		}
		expect.Equal(t, fmt.Sprint(n, " lines"), []any{strings.TrimSpace(got), l.Gap}, []any{strings.TrimSpace(want), n < 4})
	}
}
