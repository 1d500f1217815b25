// Package logs keeps, in bounded memory, the recent commands of sessions and the standard error of managed processes.
// A log outlasts its session or process, because LangBot removes a failed process before anyone can look at it.
package logs

import (
	"cmp"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"langbox/box"
)

const (
	maxName  = 1024 // No valid id is longer, but a refused one can be.
	maxNote  = 512
	maxPiece = 2048 // of standard error; a full log drops whole pieces

	entryOverhead = 64 // the bytes that an entry takes besides its text
)

// A Name identifies a log. A session or process that starts again with the same name continues the log.
type Name struct {
	UID       int    `json:"uid"`
	Instance  string `json:"instance"`
	Workspace string `json:"workspace"`
	Session   string `json:"session_id"`
	Process   string `json:"process_id"` // "" for the session's own log
}

// limits returns the size of a log of this kind, and how many logs of this kind that have ended are kept for each user.
func (n *Name) limits() (bytes, ended int) {
	if n.Process == "" {
		return 4 << 10, 256
	}
	return 32 << 10, 64
}

// A Run describes the latest start of a session or process.
type Run struct {
	Sandbox   string    `json:"sandbox"`
	Engine    string    `json:"engine"`
	Command   string    `json:"command"` // of a process, with nothing that could be a secret
	Program   string    `json:"name"`    // of a process; see [box.Server]
	StartedAt time.Time `json:"started_at"`
}

// An Entry is one note of langbox, or a piece of standard error. Its text is untrusted.
type Entry struct {
	Time   time.Time `json:"time"`
	Text   string    `json:"text"`
	Stderr bool      `json:"stderr,omitempty"` // The text can hold several lines, and can begin or end inside a line.

	serial uint64
}

// A Log is a copy of one log.
type Log struct {
	Name
	Run
	EndedAt time.Time `json:"ended_at,omitzero"` // zero while it runs
	Status  string    `json:"status,omitempty"`  // how it ended
	Failed  bool      `json:"failed,omitempty"`
	Gap     bool      `json:"gap,omitempty"` // entries before these were left out
	Entries []Entry   `json:"entries"`
	Hosts   box.Hosts `json:"hosts,omitempty"` // of all its runs
}

// A Store holds the logs of all users. The zero value is empty, and its methods are safe for concurrent use.
type Store struct {
	mu     sync.Mutex
	logs   map[Name]*log // guarded by mu
	serial uint64        // guarded by mu; of the latest entry
}

type log struct {
	Log
	running int // A successor can begin before its predecessor has ended.
	bytes   int
	dropped uint64 // the serial of the latest entry that was removed
}

func (l *Log) latest() uint64 { return l.Entries[len(l.Entries)-1].serial }

// Begin records a start. The log is kept at least until the matching [Store.End].
func (s *Store) Begin(name Name, run Run) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.noteLocked(name, "started in the sandbox "+run.Sandbox)
	l.running++
	l.Run, l.EndedAt, l.Status, l.Failed = run, time.Time{}, "", false
}

// End records how something ended that had begun.
func (s *Store) End(name Name, status string, failed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.noteLocked(name, status)
	l.running--
	s.endLocked(l, failed)
}

// Refuse records why something did not start.
func (s *Store) Refuse(name Name, why string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(s.noteLocked(name, why), true)
}

// Note adds a line to a log, if the log exists.
func (s *Store) Note(name Name, text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.logs[name] != nil {
		s.noteLocked(name, text)
	}
}

// Count adds traffic to a log, if the log exists.
func (s *Store) Count(name Name, host string, more box.Traffic) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.logs[name]; l != nil {
		l.Hosts.Add(host, more)
	}
}

// Stderr returns a writer to a process's log. The writer never fails, and is not safe for concurrent use.
func (s *Store) Stderr(name Name) io.Writer { return &stderr{store: s, name: name} }

type stderr struct {
	store   *Store
	name    Name
	pending []byte // the start of a character
}

func (w *stderr) Write(p []byte) (int, error) {
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	// A flood must be cheap, because the daemon's CPU time does not count against the sandbox's limit.
	limit, _ := w.name.limits()
	text := p[max(0, len(p)-limit):]
	if len(w.pending) > 0 {
		text = append(w.pending, text...)
	}
	for l := w.store.logs[w.name]; l != nil; {
		piece := wholeRunes(text[:min(len(text), maxPiece)])
		if len(piece) == 0 {
			w.pending = slices.Clone(text)
			break
		}
		w.store.addLocked(l, Entry{Text: string(piece), Stderr: true})
		text = text[len(piece):]
	}
	return len(p), nil
}

// wholeRunes removes a character that is cut off at the end of text, which JSON could not carry.
func wholeRunes(text []byte) []byte {
	for i := max(0, len(text)-utf8.UTFMax+1); i < len(text); i++ {
		if !utf8.FullRune(text[i:]) {
			return text[:i]
		}
	}
	return text
}

// clip copies text, so that a short part cannot keep a large request in memory.
func clip(text string, size int) string { return strings.Clone(text[:min(len(text), size)]) }

func (s *Store) noteLocked(name Name, text string) *log {
	if s.logs == nil {
		s.logs = map[Name]*log{}
	}
	if s.logs[name] == nil {
		name.Session, name.Process = clip(name.Session, maxName), clip(name.Process, maxName)
	}
	l := s.logs[name]
	if l == nil {
		l = &log{Log: Log{Name: name}}
		s.logs[name] = l
	}
	s.addLocked(l, Entry{Text: clip(text, maxNote)})
	return l
}

func (s *Store) addLocked(l *log, entry Entry) {
	s.serial++
	entry.Time, entry.serial = time.Now(), s.serial
	l.Entries, l.bytes = append(l.Entries, entry), l.bytes+len(entry.Text)+entryOverhead
	excess := 0
	for limit, _ := l.limits(); l.bytes > limit; excess++ {
		l.bytes, l.dropped = l.bytes-len(l.Entries[excess].Text)-entryOverhead, l.Entries[excess].serial
	}
	l.Entries = slices.Delete(l.Entries, 0, excess)
}

// endLocked makes the latest note the status of a log that is not running.
// It removes the oldest log if there are too many.
func (s *Store) endLocked(l *log, failed bool) {
	if l.running > 0 {
		return
	}
	note := l.Entries[len(l.Entries)-1]
	l.EndedAt, l.Status, l.Failed = note.Time, note.Text, failed
	oldest, count := l, 0
	for _, other := range s.logs {
		if other.running == 0 && other.UID == l.UID && (other.Process == "") == (l.Process == "") {
			if count++; other.latest() < oldest.latest() {
				oldest = other
			}
		}
	}
	if _, limit := l.limits(); count > limit {
		delete(s.logs, oldest.Name)
	}
}

// Read returns the wanted logs with their entries after a position, oldest log first, and the position
// for the next call. The first position is 0. wanted must not use the store.
func (s *Store) Read(position uint64, wanted func(Name) bool) (logs []Log, next uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, l := range s.logs {
		if l.latest() > position && wanted(name) {
			part := l.Log
			first := slices.IndexFunc(l.Entries, func(e Entry) bool { return e.serial > position })
			part.Entries, part.Gap = slices.Clone(l.Entries[first:]), l.dropped > position
			part.Hosts = maps.Clone(l.Hosts)
			logs = append(logs, part)
		}
	}
	slices.SortFunc(logs, func(a, b Log) int { return cmp.Compare(a.latest(), b.latest()) })
	return logs, s.serial
}

// Tail removes all but the last n lines. Empty lines do not count.
func (l *Log) Tail(n int) {
	inLine := false
	for i, entry := range slices.Backward(l.Entries) {
		if !entry.Stderr {
			if inLine, n = false, n-1; n < 0 {
				l.Entries, l.Gap = l.Entries[i+1:], true
				return
			}
			continue
		}
		for end := len(entry.Text); end > 0; end-- {
			if entry.Text[end-1] == '\n' {
				inLine = false
			} else if !inLine {
				if inLine, n = true, n-1; n < 0 {
					l.Entries[i].Text = entry.Text[end:]
					l.Entries, l.Gap = l.Entries[i:], true
					return
				}
			}
		}
	}
}
