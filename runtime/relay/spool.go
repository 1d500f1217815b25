package relay

import (
	"bytes"
	"io"
	"os"
	"slices"
)

// A spool is a file with output that was read from the pipe and waits for a client. The output
// therefore survives if the daemon is killed. A spool without a path stores nothing.
type spool struct {
	path     string
	restored bytes.Reader // unread output from an earlier daemon
	written  bool
}

// before returns a reader of the output that an earlier daemon stored, followed by output.
func (s *spool) before(output io.Reader) io.Reader {
	left, err := os.ReadFile(s.path)
	s.restored.Reset(left)
	s.written = err == nil
	return io.MultiReader(&s.restored, output)
}

// keep replaces the file's content. If that fails, the output is lost only if the daemon restarts.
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

// clear must be called before a delivery, so that no line is delivered twice.
func (s *spool) clear() {
	if s.written {
		s.written, _ = false, os.Remove(s.path)
	}
}
