package e2b

import (
	"bytes"
	"os"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	statusDigits = 3

	// drainTimeout is how long unread output may delay the end of a stopped process.
	drainTimeout = time.Second
)

// A trailer finds the end of a command's stream: a mark, and then the exit status.
type trailer struct {
	mark    []byte
	pending []byte // may be the start of the trailer
	found   bool
	status  int
}

// scan returns what is now known to come before the trailer.
func (t *trailer) scan(chunk []byte) []byte {
	if t.found {
		return nil
	}
	if len(t.pending) > 0 {
		chunk = append(t.pending, chunk...)
	}
	at := bytes.Index(chunk, t.mark)
	if at < 0 {
		// The mark's first byte occurs nowhere else in it.
		if at = bytes.LastIndexByte(chunk, t.mark[0]); at < 0 || !bytes.HasPrefix(t.mark, chunk[at:]) {
			at = len(chunk)
		}
	}
	if t.pending = bytes.Clone(chunk[at:]); len(t.pending) >= len(t.mark)+statusDigits {
		status, _ := strconv.ParseUint(string(t.pending[len(t.mark):][:statusDigits]), 10, 8)
		t.pending, t.found, t.status = nil, true, int(status)
	}
	return chunk[:at]
}

// An output carries one stream of a command to its reader, through a pipe, as for a local command.
type output struct {
	trailer
	reader, writer *os.File
	midLine        bool
	draining       atomic.Bool
	abandoned      bool // The reader has stopped reading.
}

func newOutput(token string) (o *output, err error) {
	o = &output{trailer: trailer{mark: []byte("\xff" + token)}}
	o.reader, o.writer, err = os.Pipe()
	return o, err
}

func (o *output) take(chunk []byte) { o.write(o.scan(chunk)) }

func (o *output) write(data []byte) {
	if len(data) == 0 || o.abandoned {
		return
	}
	if o.draining.Load() {
		o.drain()
	}
	_, err := o.writer.Write(data)
	o.abandoned, o.midLine = err != nil, data[len(data)-1] != '\n'
}

// drain limits the wait for the reader to drainTimeout. It is safe to call during a write.
func (o *output) drain() {
	o.draining.Store(true)
	_ = o.writer.SetWriteDeadline(time.Now().Add(drainTimeout))
}

// endLine makes the next output start on a new line.
func (o *output) endLine() {
	if o.pending = nil; o.midLine {
		o.write([]byte("\n"))
	}
}

func (o *output) close() {
	_, _ = o.reader.Close(), o.writer.Close() // They may be closed already.
}
