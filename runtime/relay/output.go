package relay

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"

	"langbox/internal/jsonscan"
	"langbox/internal/spill"
)

const (
	// maxReply is the largest message that LangBot's relay client accepts. A larger one makes that client disconnect.
	maxReply = 1 << 20
	// readSize is also the longest line that waits in memory, for its end or for a client.
	readSize = 64 << 10
)

// longLines bounds how many longer lines are in memory, for all processes together. A line is there only while a
// client reads it, so a process cannot keep a place.
var longLines = semaphore.NewWeighted(16)

// A line is one line of output.
type line struct {
	text    spill.Buffer // with the line ending; empty if the line is oversized
	scanner *jsonscan.Scanner
	size    int // without the line ending
}

// readOutput forwards the process's output, one line at a time.
func (p *Process) readOutput() {
	defer close(p.outputDone)
	reader := bufio.NewReaderSize(p.spool.before(p.process.Stdout()), readSize)
	defer p.spool.close()
	l := &line{text: spill.Buffer{Dir: p.spillDir, Limit: readSize}}
	keep := func() {
		buffered, _ := reader.Peek(reader.Buffered()) // Peeking at buffered bytes cannot fail.
		p.spool.keep(l.text.Reader(), bytes.NewReader(buffered))
	}
	defer l.text.Close()

	// An earlier daemon that has left no spool has crashed, and may have taken the start of the first line with it.
	mayBeTorn := p.requests.epoch != "" && p.spool.earlier == nil
	for err := error(nil); err == nil; l.text.Close() {
		err = l.read(reader)
		isFragment := mayBeTorn && !isClosed(p.suspended) && !l.isWhole()
		mayBeTorn = false
		if !isFragment && !p.pass(l, keep) {
			keep() // If the line is incomplete, its rest is still in the pipe.
			return
		}
	}
	p.spool.clear()
}

func (l *line) read(reader *bufio.Reader) error {
	l.scanner = jsonscan.New(0, "id", "method")
	for {
		piece, err := reader.ReadSlice('\n')
		_, _ = l.scanner.Write(piece)
		if l.scanner.Size <= maxReply+len("\r\n") {
			_, _ = l.text.Write(piece)
		} else {
			l.text.Close()
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			l.size = l.scanner.Size - len(piece) + len(bytes.TrimRight(piece, "\r\n"))
			return err
		}
	}
}

// isWhole tells a message from the end of a message, which is not valid JSON.
func (l *line) isWhole() bool {
	if l.size > maxReply {
		return l.scanner.Value("id").Text != nil // Such a line is only ever answered with an error.
	}
	text, err := l.text.Bytes()
	return err == nil && json.Valid(text)
}

// pass waits for a client, and forwards the line. It calls idle before it waits. It drops the line if the
// process exits with no client, and reports false if the line is left to the next daemon.
func (p *Process) pass(l *line, idle func()) bool {
	for !isClosed(p.suspended) {
		if client := p.client.Load(); client != nil && client.ctx.Err() == nil {
			long := l.text.Len() > readSize
			if long && longLines.Acquire(client.ctx, 1) != nil {
				continue
			}
			p.spool.clear()
			if err := p.forward(client, l); err != nil {
				client.cancel(err)
			}
			if long {
				longLines.Release(1)
			}
			return true
		}
		if isClosed(p.exited) {
			return true
		}
		idle()
		select {
		case <-p.attached:
		case <-p.suspended:
		case <-p.exited:
		}
	}
	return false
}

func (p *Process) forward(client *Attachment, l *line) error {
	id, isReply := l.scanner.Value("id"), l.scanner.Value("method").Text == nil
	clientID, theirs := p.requests.resolve(client, id.Text, isReply)
	if !theirs || l.size == 0 {
		return nil
	}
	message, err := l.text.Bytes()
	if err != nil {
		return err
	}

	size := l.size
	if len(message) > 0 {
		message = withID(bytes.TrimRight(message, "\r\n"), id, clientID)
		if !utf8.Valid(message) {
			message = bytes.ToValidUTF8(message, []byte("\uFFFD")) // Invalid UTF-8 would make the client disconnect.
		}
		size = len(message)
	}
	if size > maxReply && isReply {
		message = p.refuse("server", clientID, size, maxReply)
	} else if size > maxReply {
		p.answerServer(client.ctx, p.refuse("server", id.Text, size, maxReply))
		return nil
	}
	if len(bytes.TrimSpace(message)) == 0 {
		return nil
	}
	return client.deliver(message)
}

// answerServer has a timeout, because the server may be blocked on writing, and not reading. The answer may be nil.
func (p *Process) answerServer(ctx context.Context, answer []byte) {
	if answer != nil {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = p.send(ctx, append(answer, '\n'))
	}
}
