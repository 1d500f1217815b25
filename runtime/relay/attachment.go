package relay

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"langbox/box"
	"langbox/internal/jsonscan"
)

const (
	maxWaiting = 16       // clients
	maxRequest = 16 << 20 // the largest message from a client

	// Input is queued so that the client's socket is still read, including pings and close
	// frames, while the process is busy or another client is attached.
	maxQueuedBytes = 4 << 20
	maxQueuedLines = 256
	maxEarlyBytes  = 64 << 10
)

var (
	// ErrExited ends an attachment whose process has exited or been stopped.
	ErrExited = errors.New("the process has exited")
	// ErrSuspended ends an attachment whose process continues under the next daemon.
	ErrSuspended = errors.New("the runtime is restarting")
	// ErrOversized reports a client's message that was discarded. The attachment continues.
	ErrOversized = fmt.Errorf("the message exceeds the limit of %d bytes", maxRequest)
)

// An Attachment connects one client to a process. Only one attachment of a process is active at a time.
type Attachment struct {
	process *Process
	ctx     context.Context
	cancel  context.CancelCauseFunc
	deliver func([]byte) error
	resumed bool

	mu        sync.Mutex
	active    chan struct{}       // closed, with mu held, when the attachment becomes active
	early     []*jsonscan.Scanner // guarded by mu; messages sent while waiting
	earlySize int                 // guarded by mu
}

// Attach queues a client, which becomes active when earlier clients have left. A resumed client
// was attached under an earlier daemon, and still awaits its replies.
//
// Each line of output is passed to deliver at most once. Output waits while deliver runs,
// so deliver must return when the attachment ends. [Attachment.Send] can call deliver too.
func (p *Process) Attach(resumed bool, deliver func([]byte) error) (*Attachment, error) {
	if !p.places.TryAcquire(1) {
		return nil, box.ErrCapacity.Errorf("%d clients are waiting for this process already", maxWaiting)
	}
	a := &Attachment{process: p, deliver: deliver, resumed: resumed, active: make(chan struct{})}
	a.ctx, a.cancel = context.WithCancelCause(p.connected)
	// A client that need not wait is active at once, so that its messages count even if it leaves right after them.
	isActive := p.turn.TryAcquire(1)
	if isActive {
		a.activate()
	}
	go p.serve(a, isActive)
	return a, nil
}

func (p *Process) serve(a *Attachment, isActive bool) {
	defer p.places.Release(1)
	if !isActive {
		if p.turn.Acquire(a.ctx, 1) != nil {
			return
		}
		a.activate()
	}
	<-a.ctx.Done()
	p.client.Store(nil)
	p.turn.Release(1)
}

// Context ends when the attachment does.
func (a *Attachment) Context() context.Context { return a.ctx }

// Close ends the attachment. The process keeps running.
func (a *Attachment) Close() { a.cancel(nil) }

// Send writes a message to the process as one line. It blocks only when the queue is full. The messages of a
// waiting client are dropped if the client leaves before it becomes active. Send is not safe for concurrent use.
//
// For an oversized message, the side that would wait for an answer gets a JSON-RPC error.
func (a *Attachment) Send(from io.Reader) error {
	message := jsonscan.New(maxRequest, "id", "method")
	if _, err := io.CopyBuffer(message, from, make([]byte, 2048)); err != nil { // Most messages are short.
		return err
	}
	if message.Size <= maxRequest {
		return a.queue(message)
	}

	answer := a.process.refuse("client", message.Value("id").Text, message.Size, maxRequest)
	if answer != nil && message.Value("method").Text != nil {
		_ = a.deliver(answer) // If the client has left, the next read shows that.
	} else if answer != nil {
		message.Bytes = answer
		_ = a.queue(message)
	}
	return ErrOversized
}

func (a *Attachment) queue(message *jsonscan.Scanner) error {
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

func (a *Attachment) bufferIfWaiting(message *jsonscan.Scanner) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	const overhead = 256 // of a scanner
	if a.earlySize += message.Size + overhead; isClosed(a.active) || a.earlySize > maxEarlyBytes {
		return false
	}
	a.early = append(a.early, message)
	return true
}

// activate gives the client the output, and writes the messages that the client sent while it waited.
func (a *Attachment) activate() {
	a.process.client.Store(a)
	select {
	case a.process.attached <- struct{}{}:
	default:
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	for _, message := range a.early {
		_ = a.write(message) // This fails only if the client has left.
	}
	a.early = nil
	close(a.active)
}

func (a *Attachment) write(message *jsonscan.Scanner) error {
	line := message.Bytes
	switch id, method := message.Value("id"), message.Value("method").Text; {
	case id.Text != nil && method != nil:
		line = withID(line, id, a.process.requests.open(a, id.Text))
	case string(method) == `"notifications/cancelled"`:
		line = a.rewriteCancellation(line)
	}

	line = bytes.TrimRight(line, "\r\n")
	if bytes.ContainsRune(line, '\n') {
		// In JSON, a raw line break can only be white space.
		line = bytes.ReplaceAll(bytes.ReplaceAll(line, []byte("\n"), []byte(" ")), []byte("\r"), []byte(" "))
	}
	return a.process.send(a.ctx, append(line, '\n'))
}

// rewriteCancellation replaces the id in a cancellation with the id that the process received.
func (a *Attachment) rewriteCancellation(message []byte) []byte {
	var notice struct {
		Params json.RawMessage `json:"params"`
	}
	if json.Unmarshal(message, &notice) != nil {
		return message
	}
	params := jsonscan.New(0, "requestId")
	_, _ = params.Write(notice.Params)
	id := params.Value("requestId")
	id.Offset += bytes.Index(message, notice.Params)
	return withID(message, id, a.process.requests.sentAs(a, id.Text))
}

// refuse notes an oversized message. It returns the JSON-RPC error that stands in for it, or nil if it has no id.
func (p *Process) refuse(sender string, id []byte, size, limit int) []byte {
	problem := fmt.Sprintf("the %s's message of %d bytes exceeds the limit of %d bytes", sender, size, limit)
	p.note("Not relayed: %s.", problem)
	if id == nil {
		return nil
	}
	const failure = `{"jsonrpc":"2.0","id":%s,"error":{"code":-32603,"message":"langbox: %s"}}`
	return fmt.Appendf(nil, failure, bytes.ToValidUTF8(id, nil), problem)
}
