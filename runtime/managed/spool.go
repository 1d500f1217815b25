package managed

import (
	"bytes"
	"io"
	"os"
	"slices"
)

// A spool holds, in a file, output that has left the pipe and waits for a client,
// so that a killed daemon does not take it along. With no path it holds nothing.
type spool struct {
	path     string
	restored bytes.Reader // what an earlier daemon left, and this one has not read
	written  bool
}

// before returns output with what an earlier daemon left in front.
func (s *spool) before(output io.Reader) io.Reader {
	left, err := os.ReadFile(s.path)
	s.restored.Reset(left)
	s.written = err == nil
	return io.MultiReader(&s.restored, output)
}

// keep replaces the content. A failure costs only that output, and only if the daemon is restarted.
func (s *spool) keep(parts ...[]byte) {
	if s.path == "" {
		return
	}
	rest := s.restored
	unread, _ := io.ReadAll(&rest)
	if os.WriteFile(s.path+".new", slices.Concat(append(parts, unread)...), 0o600) == nil {
		s.written = os.Rename(s.path+".new", s.path) == nil || s.written
	}
}

// clear must come before a delivery, as no line is ever delivered twice.
func (s *spool) clear() {
	if s.written {
		s.written, _ = false, os.Remove(s.path)
	}
}
