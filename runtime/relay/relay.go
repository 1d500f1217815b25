package relay

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"langbox/box"
	"langbox/internal/jsonscan"
)

const (
	// maxReply is the largest message that LangBot's relay client accepts. A larger message makes that client disconnect.
	maxReply = 1 << 20

	maxWaiting = 16
	readSize   = 64 << 10
)

// ErrExited ends an attachment whose process has exited or been stopped.
var ErrExited = errors.New("the process has exited")

// ErrSuspended ends an attachment whose process continues under the next daemon.
var ErrSuspended = errors.New("the runtime is restarting")

// An Attachment connects one client to a process. Only one attachment of a process is active at a time.
type Attachment struct {
	process *Process
	ctx     context.Context
	cancel  context.CancelCauseFunc
	deliver func([]byte) error
	scanner *jsonscan.Scanner

	reattached bool // the client was attached under an earlier daemon

	mu        sync.Mutex
	active    chan struct{} // closed, with mu held, when the attachment becomes active
	early     [][]byte      // guarded by mu; messages sent while waiting
	earlySize int           // guarded by mu
}

// Attach queues a client. The client becomes active when earlier clients have left, and stays
// active until ctx ends. Each line of output is passed to deliver at most once. Output waits while
// deliver runs, so deliver must return when the attachment ends. [Attachment.Refuse] calls deliver too.
func (p *Process) Attach(ctx context.Context, deliver func([]byte) error) (*Attachment, error) {
	return p.attach(ctx, deliver, false)
}

// Reattach is [Process.Attach] for a client that was attached under an earlier daemon, and still awaits its replies.
func (p *Process) Reattach(ctx context.Context, deliver func([]byte) error) (*Attachment, error) {
	return p.attach(ctx, deliver, true)
}

// Name identifies the process across restarts of the daemon. It is empty for a process that ends with the daemon.
func (p *Process) Name() string { return p.spool.path }

func (p *Process) attach(ctx context.Context, deliver func([]byte) error, reattached bool) (*Attachment, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting == maxWaiting {
		return nil, box.ErrCapacity.Errorf("%d clients are waiting for this process already", maxWaiting)
	}
	p.waiting++
	a := &Attachment{process: p, deliver: deliver, reattached: reattached, active: make(chan struct{}), scanner: newScanner()}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	go a.run()
	return a, nil
}

func (a *Attachment) run() {
	p := a.process
	select {
	case p.activeSlot <- struct{}{}:
		defer func() { <-p.activeSlot }()
		p.mu.Lock()
		p.waiting--
		p.client = a
		close(p.attached)
		p.mu.Unlock()
		a.activate()
	case <-a.ctx.Done():
		p.mu.Lock()
		p.waiting--
		p.mu.Unlock()
		return
	}
	select {
	case <-a.ctx.Done():
	case <-p.outputDone:
		select {
		case <-p.exited:
			a.cancel(ErrExited)
		case <-p.suspended:
			a.cancel(ErrSuspended)
		case <-a.ctx.Done():
		}
	}
	p.deactivate(a)
}

func (p *Process) deactivate(a *Attachment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.client == a {
		p.client, p.attached = nil, make(chan struct{})
	}
}

func (p *Process) currentClient() (client *Attachment, attached <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.client, p.attached
}

func (p *Process) disconnectClient() {
	if client, _ := p.currentClient(); client != nil {
		client.cancel(ErrExited)
	}
}

// Context ends when the attachment does.
func (a *Attachment) Context() context.Context { return a.ctx }

// Close ends the attachment. The process keeps running.
func (a *Attachment) Close() { a.cancel(nil) }

func withID(message []byte, old jsonscan.Value, id []byte) []byte {
	if bytes.Equal(old.Text, id) {
		return message
	}
	return slices.Concat(message[:old.Offset], id, message[old.Offset+len(old.Text):])
}

// The keys of a JSON-RPC message that the relay looks at.
const (
	idKey = iota
	methodKey
)

func newScanner() *jsonscan.Scanner { return jsonscan.New("id", "method") }

// readOutput forwards the process's output, one line at a time.
func (p *Process) readOutput() {
	defer close(p.outputDone)
	reader, scanner := bufio.NewReaderSize(p.spool.before(p.process.Stdout()), readSize), newScanner()
	for {
		scanner.Reset()
		line, size, err := readLine(reader, scanner)
		keep := func() {
			buffered, _ := reader.Peek(reader.Buffered()) // Peeking at buffered bytes cannot fail.
			if err != nil {
				p.spool.keep(line) // The rest of the line is still in the pipe.
			} else {
				p.spool.keep(line, []byte("\n"), buffered)
			}
		}
		if p.isSuspended() {
			keep()
			return
		}
		if len(bytes.TrimSpace(line)) > 0 || size > len(line) {
			if client := p.awaitClient(keep); client != nil {
				p.spool.clear()
				p.forward(client, line, size, scanner)
			} else if p.isSuspended() {
				return
			}
		}
		if err != nil {
			p.spool.clear()
			return
		}
	}
}

func (p *Process) isSuspended() bool {
	select {
	case <-p.suspended:
		return true
	default:
		return false
	}
}

// readLine returns a line and its length without the line ending. For a line
// longer than maxReply, it returns only the length.
func readLine(reader *bufio.Reader, scanner *jsonscan.Scanner) (line []byte, size int, err error) {
	for {
		piece, err := reader.ReadSlice('\n')
		_, _ = scanner.Write(piece)
		more := errors.Is(err, bufio.ErrBufferFull)
		switch size += len(piece); {
		case size > maxReply+len("\r\n"):
			line = nil
		case line == nil && !more:
			line = piece // the usual case needs no copy
		default:
			line = append(line, piece...)
		}
		if !more {
			ending := piece
			if line != nil {
				ending = line // CR and LF can be in different pieces.
			}
			return bytes.TrimRight(line, "\r\n"), size - len(ending) + len(bytes.TrimRight(ending, "\r\n")), err
		}
	}
}

func (p *Process) forward(client *Attachment, line []byte, size int, scanner *jsonscan.Scanner) {
	id, isReply := scanner.Value(idKey), scanner.Value(methodKey).Text == nil
	clientID, theirs := p.requests.resolve(client, id.Text, isReply)
	if !theirs {
		return
	}
	if size == len(line) {
		if line = withID(line, id, clientID); !utf8.Valid(line) {
			line = bytes.ToValidUTF8(line, []byte("\uFFFD")) // Invalid UTF-8 would make the client disconnect.
		}
		size = len(line)
	}
	if size > maxReply {
		problem := fmt.Sprintf("the server's message of %d bytes exceeds the limit of %d bytes", size, maxReply)
		p.note("Not relayed: %s.", problem)
		switch {
		case id.Text == nil:
			return
		case !isReply:
			// The server waits for a reply. The send has a timeout, because the server may be blocked on writing and not reading.
			ctx, cancel := context.WithTimeout(client.ctx, time.Second)
			defer cancel()
			_ = p.send(ctx, append(failure(id.Text, problem), '\n'))
			return
		}
		line = failure(clientID, problem)
	}
	if err := client.deliver(line); err != nil {
		client.cancel(err)
	}
}

// failure returns the JSON-RPC error that stands in for a message which cannot be relayed.
func failure(id []byte, problem string) []byte {
	return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":{"code":-32603,"message":"langbox: %s"}}`, bytes.ToValidUTF8(id, nil), problem)
}

// awaitClient returns nil if the process exits or is suspended while nobody is attached. It calls idle before it waits.
func (p *Process) awaitClient(idle func()) *Attachment {
	for {
		client, attached := p.currentClient()
		if client != nil && client.ctx.Err() == nil {
			return client
		}
		if client != nil {
			p.deactivate(client)
			continue
		}
		select {
		case <-p.exited:
			return nil
		default:
			idle()
		}
		select {
		case <-attached:
		case <-p.suspended:
			return nil
		case <-p.exited:
			return nil
		}
	}
}
