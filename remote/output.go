package remote

import (
	"bytes"
	"os"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	statusDigits = 3

	// readerPatience is how long unread output may hold up the end of a process that has been stopped.
	readerPatience = time.Second
)

// A trailer finds the end of a command's stream: a mark, and then the exit status.
type trailer struct {
	mark   []byte
	held   []byte // may be the start of the trailer
	found  bool
	status int
}

// scan returns what is now known to come before the trailer.
func (t *trailer) scan(chunk []byte) []byte {
	if t.found {
		return nil
	}
	if len(t.held) > 0 {
		chunk = append(t.held, chunk...)
	}
	at := bytes.Index(chunk, t.mark)
	if at < 0 {
		// The mark's first byte occurs nowhere else in it.
		if at = bytes.LastIndexByte(chunk, t.mark[0]); at < 0 || !bytes.HasPrefix(t.mark, chunk[at:]) {
			at = len(chunk)
		}
	}
	if t.held = bytes.Clone(chunk[at:]); len(t.held) >= len(t.mark)+statusDigits {
		status, _ := strconv.ParseUint(string(t.held[len(t.mark):][:statusDigits]), 10, 8)
		t.held, t.found, t.status = nil, true, int(status)
	}
	return chunk[:at]
}

// An output carries one stream of a command to its reader, through a pipe as a local command's.
type output struct {
	trailer
	reader, writer *os.File
	midLine        bool
	hurried        atomic.Bool
	abandoned      bool // by its reader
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
	if o.hurried.Load() {
		o.hurry()
	}
	_, err := o.writer.Write(data)
	o.abandoned, o.midLine = err != nil, data[len(data)-1] != '\n'
}

// hurry stops waiting long for the reader. It is safe to call during a write.
func (o *output) hurry() {
	o.hurried.Store(true)
	_ = o.writer.SetWriteDeadline(time.Now().Add(readerPatience))
}

// endLine keeps what follows from running into what came before.
func (o *output) endLine() {
	if o.held = nil; o.midLine {
		o.write([]byte("\n"))
	}
}

func (o *output) note(text string) {
	o.endLine()
	o.write([]byte("[langbox] " + text + "\n"))
}

func (o *output) close() {
	if o != nil {
		_, _ = o.reader.Close(), o.writer.Close() // perhaps for the second time
	}
}
