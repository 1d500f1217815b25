package relay

import (
	"io"
	"math"
	"os"
)

// A spool is a file with output that was read from the pipe and waits for a client. The output
// therefore survives if the daemon is killed. A spool without a path stores nothing.
type spool struct {
	path    string
	earlier *os.File         // the spool of an earlier daemon, if any
	unread  io.SectionReader // what is left of it
	written bool
}

// before returns a reader of the output that an earlier daemon stored, followed by output.
func (s *spool) before(output io.Reader) io.Reader {
	if file, err := os.Open(s.path); err == nil {
		s.earlier, s.unread, s.written = file, *io.NewSectionReader(file, 0, math.MaxInt64), true
	}
	return io.MultiReader(&s.unread, clearer{s}, output)
}

// A clearer is an empty reader that clears the spool. Once more output has been read, the spool no longer leads up to
// what is in the pipe, and after a crash the two would make one line with a gap.
type clearer struct{ *spool }

func (c clearer) Read([]byte) (int, error) {
	c.clear()
	return 0, io.EOF
}

// keep replaces the file's content. If that fails, the output is lost only if the daemon restarts.
func (s *spool) keep(line, buffered io.Reader) {
	if s.path == "" {
		return
	}
	file, err := os.OpenFile(s.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return
	}
	defer file.Close()
	unread := s.unread // The copy has its own position.
	if _, err := io.Copy(file, io.MultiReader(line, buffered, &unread)); err == nil {
		s.written = os.Rename(file.Name(), s.path) == nil || s.written
	}
}

// clear must be called before a delivery, so that no line is delivered twice.
func (s *spool) clear() {
	if s.written {
		s.written, _ = false, os.Remove(s.path)
	}
}

func (s *spool) close() { _ = s.earlier.Close() } // Closing a nil file is harmless.
