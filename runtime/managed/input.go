package managed

import (
	"bytes"
	"context"
	"encoding/json"

	"langbox/internal/jsonscan"
)

// Input is queued so that a client's socket goes on being read, pings and close
// included, while the process is busy or the client waits for its turn.
const (
	maxQueuedBytes = 4 << 20
	maxQueuedLines = 256
	maxEarlyBytes  = 64 << 10
)

// Send writes a message to the process as one line, and takes over message.
// It waits only once the queue is full. What a client sends while it waits
// for its turn is dropped if it leaves first. Send is not safe for concurrent use.
func (a *Attachment) Send(message []byte) error {
	if a.keepForLater(message) {
		return nil
	}
	select {
	case <-a.seated:
		return a.pass(message)
	case <-a.ctx.Done():
		return context.Cause(a.ctx)
	}
}

func (a *Attachment) keepForLater(message []byte) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	select {
	case <-a.seated:
		return false
	default:
	}
	if a.earlySize += cap(message) + 1; a.earlySize > maxEarlyBytes {
		return false
	}
	a.early = append(a.early, message)
	return true
}

// sit begins the client's turn.
func (a *Attachment) sit() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, message := range a.early {
		if a.ctx.Err() == nil {
			_ = a.pass(message) // fails only when the client leaves
		}
	}
	a.early = nil
	close(a.seated)
}

func (a *Attachment) pass(message []byte) error {
	message = bytes.TrimRight(message, "\r\n")
	if bytes.ContainsRune(message, '\n') {
		// In JSON, a raw line break can only be white space.
		message = bytes.ReplaceAll(bytes.ReplaceAll(message, []byte("\n"), []byte(" ")), []byte("\r"), []byte(" "))
	}
	a.scanner.Reset()
	_, _ = a.scanner.Write(message)
	switch id, method := a.scanner.Value(idKey), a.scanner.Value(methodKey).Text; {
	case id.Text != nil && method != nil:
		message = withID(message, id, a.process.ledger.open(a, id.Text))
	case string(method) == `"notifications/cancelled"`:
		message = a.aimCancellation(message)
	}
	return a.process.send(a.ctx, append(message, '\n'))
}

// aimCancellation names the request as the process knows it.
func (a *Attachment) aimCancellation(message []byte) []byte {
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
	return withID(message, id, a.process.ledger.sentAs(a, id.Text))
}

func weight(line []byte) int64 { return int64(min(len(line), maxQueuedBytes)) }

func (p *Process) send(ctx context.Context, line []byte) error {
	if err := p.room.Acquire(ctx, weight(line)); err != nil {
		return err
	}
	select {
	case p.input <- line:
		return nil
	case <-ctx.Done():
		p.room.Release(weight(line))
		return context.Cause(ctx)
	}
}

// feed writes each line whole, even if its sender has gone meanwhile.
func (p *Process) feed() {
	for {
		select {
		case line := <-p.input:
			_, _ = p.process.Stdin().Write(line) // if the process has stopped reading, its status will tell
			p.room.Release(weight(line))
		case <-p.released:
			return
		case <-p.suspended:
			return
		}
	}
}
