package relay

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"

	"langbox/internal/jsonscan"
)

// Input is queued so that the client's socket is still read, including pings and close
// frames, while the process is busy or another client is attached.
const (
	maxQueuedBytes = 4 << 20
	maxQueuedLines = 256
	maxEarlyBytes  = 64 << 10
)

// Send writes a message to the process as one line. The caller must not use message afterwards. Send
// blocks only when the queue is full. Messages of a waiting client are dropped if the client leaves
// before it becomes active. Send is not safe for concurrent use.
func (a *Attachment) Send(message []byte) error {
	if a.bufferIfWaiting(message) {
		return nil
	}
	select {
	case <-a.active:
		return a.write(message)
	case <-a.ctx.Done():
		return context.Cause(a.ctx)
	}
}

// Refuse discards a client's message of more than limit bytes. The side that would wait for an answer gets a JSON-RPC error.
func (a *Attachment) Refuse(message io.Reader, limit int) error {
	scanner := newScanner()
	size, err := io.Copy(scanner, message)
	if err != nil {
		return err
	}
	problem := fmt.Sprintf("the client's message of %d bytes exceeds the limit of %d bytes", size, limit)
	a.process.note("Not relayed: %s.", problem)
	switch id := scanner.Value(idKey).Text; {
	case id == nil:
		return nil
	case scanner.Value(methodKey).Text == nil:
		return a.Send(failure(id, problem))
	default:
		return a.deliver(failure(id, problem))
	}
}

func (a *Attachment) bufferIfWaiting(message []byte) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	select {
	case <-a.active:
		return false
	default:
	}
	if a.earlySize += cap(message) + 1; a.earlySize > maxEarlyBytes {
		return false
	}
	a.early = append(a.early, message)
	return true
}

// activate writes the messages that the client sent while it waited, and lets further messages through.
func (a *Attachment) activate() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, message := range a.early {
		if a.ctx.Err() == nil {
			_ = a.write(message) // This fails only if the client leaves.
		}
	}
	a.early = nil
	close(a.active)
}

func (a *Attachment) write(message []byte) error {
	message = bytes.TrimRight(message, "\r\n")
	if bytes.ContainsRune(message, '\n') {
		// In JSON, a raw line break can only be white space.
		message = bytes.ReplaceAll(bytes.ReplaceAll(message, []byte("\n"), []byte(" ")), []byte("\r"), []byte(" "))
	}
	a.scanner.Reset()
	_, _ = a.scanner.Write(message)
	switch id, method := a.scanner.Value(idKey), a.scanner.Value(methodKey).Text; {
	case id.Text != nil && method != nil:
		message = withID(message, id, a.process.requests.open(a, id.Text))
	case string(method) == `"notifications/cancelled"`:
		message = a.rewriteCancellation(message)
	}
	return a.process.send(a.ctx, append(message, '\n'))
}

// rewriteCancellation replaces the id in a cancellation with the id that the process received.
func (a *Attachment) rewriteCancellation(message []byte) []byte {
	var notice struct {
		Params json.RawMessage `json:"params"`
	}
	if json.Unmarshal(message, &notice) != nil {
		return message
	}
	scanner := jsonscan.New("requestId")
	_, _ = scanner.Write(notice.Params)
	id := scanner.Value(0)
	id.Offset += bytes.Index(message, notice.Params)
	return withID(message, id, a.process.requests.sentAs(a, id.Text))
}

func weight(line []byte) int64 { return int64(min(len(line), maxQueuedBytes)) }

func (p *Process) send(ctx context.Context, line []byte) error {
	if err := p.inputSpace.Acquire(ctx, weight(line)); err != nil {
		return err
	}
	select {
	case p.input <- line:
		return nil
	case <-ctx.Done():
		p.inputSpace.Release(weight(line))
		return context.Cause(ctx)
	}
}

// writeInput writes each line completely, even if the sender has left.
func (p *Process) writeInput() {
	for {
		select {
		case line := <-p.input:
			_, _ = p.process.Stdin().Write(line) // If the process has stopped reading, its exit status reports that.
			p.inputSpace.Release(weight(line))
		case <-p.released:
			return
		case <-p.suspended:
			return
		}
	}
}
