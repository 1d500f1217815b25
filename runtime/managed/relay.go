package managed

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
	// maxReply is the largest message that LangBot's relay client takes. It closes the link on a larger one.
	maxReply = 1 << 20

	maxWaiting = 16
	readSize   = 64 << 10
)

// ErrExited ends an attachment whose process has exited or been stopped.
var ErrExited = errors.New("the process has exited")

// ErrSuspended ends an attachment whose process goes on under the next daemon.
var ErrSuspended = errors.New("the runtime is restarting")

// An Attachment is one client's turn with a process.
type Attachment struct {
	process *Process
	ctx     context.Context
	cancel  context.CancelCauseFunc
	deliver func([]byte) error
	scanner *jsonscan.Scanner

	returning bool // it was attached under an earlier daemon

	mu        sync.Mutex
	seated    chan struct{} // closed, with mu held, once it is this client's turn
	early     [][]byte      // guarded by mu; sent before that
	earlySize int           // guarded by mu
}

// Attach queues a client, which gets the process once earlier ones have gone, until ctx ends.
// Each line of output is then passed to deliver, at most once; the process waits while deliver does,
// so the caller must make it return once the attachment has ended.
func (p *Process) Attach(ctx context.Context, deliver func([]byte) error) (*Attachment, error) {
	return p.attach(ctx, deliver, false)
}

// Reattach is [Process.Attach] for a client that was attached under an earlier daemon, and still awaits its replies.
func (p *Process) Reattach(ctx context.Context, deliver func([]byte) error) (*Attachment, error) {
	return p.attach(ctx, deliver, true)
}

// Name is the same under every daemon, and "" for a process that ends with this one.
func (p *Process) Name() string { return p.spool.path }

func (p *Process) attach(ctx context.Context, deliver func([]byte) error, returning bool) (*Attachment, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting == maxWaiting {
		return nil, box.ErrCapacity.Errorf("%d clients are waiting for this process already", maxWaiting)
	}
	p.waiting++
	a := &Attachment{process: p, deliver: deliver, returning: returning, seated: make(chan struct{}), scanner: newScanner()}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	go a.attend()
	return a, nil
}

func (a *Attachment) attend() {
	p := a.process
	select {
	case p.seat <- struct{}{}:
		defer func() { <-p.seat }()
		p.mu.Lock()
		p.waiting--
		p.client = a
		close(p.attached)
		p.mu.Unlock()
		a.sit()
	case <-a.ctx.Done():
		p.mu.Lock()
		p.waiting--
		p.mu.Unlock()
		return
	}
	select {
	case <-a.ctx.Done():
	case <-p.silent:
		select {
		case <-p.exited:
			a.cancel(ErrExited)
		case <-p.suspended:
			a.cancel(ErrSuspended)
		case <-a.ctx.Done():
		}
	}
	p.unseat(a)
}

func (p *Process) unseat(a *Attachment) {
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

func (p *Process) dismiss() {
	if client, _ := p.currentClient(); client != nil {
		client.cancel(ErrExited)
	}
}

// Context ends when the attachment does.
func (a *Attachment) Context() context.Context { return a.ctx }

// Close gives up the process, which keeps running.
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

// pump passes on the process's output, holding one line at a time.
func (p *Process) pump() {
	defer close(p.silent)
	reader, scanner := bufio.NewReaderSize(p.spool.before(p.process.Stdout()), readSize), newScanner()
	for {
		scanner.Reset()
		line, size, err := readLine(reader, scanner)
		keep := func() {
			buffered, _ := reader.Peek(reader.Buffered()) // which are there
			if err != nil {
				p.spool.keep(line) // its end is still in the pipe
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

// readLine returns a line and its length without the line ending.
// Of a line that is too long to be of use, it returns only the length.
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
				ending = line // its two bytes can be in different pieces
			}
			return bytes.TrimRight(line, "\r\n"), size - len(ending) + len(bytes.TrimRight(ending, "\r\n")), err
		}
	}
}

func (p *Process) forward(client *Attachment, line []byte, size int, scanner *jsonscan.Scanner) {
	id, isReply := scanner.Value(idKey), scanner.Value(methodKey).Text == nil
	clientID, theirs := p.ledger.settle(client, id.Text, isReply)
	if !theirs {
		return
	}
	if size == len(line) {
		if line = withID(line, id, clientID); !utf8.Valid(line) {
			line = bytes.ToValidUTF8(line, []byte("\uFFFD")) // or the client would close the link
		}
		size = len(line)
	}
	if size > maxReply {
		problem := fmt.Sprintf("the server's message of %d bytes exceeds the limit of %d bytes", size, maxReply)
		failure := func(id []byte) []byte {
			return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":{"code":-32603,"message":"langbox: %s"}}`, id, problem)
		}
		p.note("Not relayed: %s.", problem)
		switch {
		case id.Text == nil:
			return
		case !isReply:
			// It is the server that waits. It may not be reading, as it may be writing to us.
			ctx, cancel := context.WithTimeout(client.ctx, time.Second)
			defer cancel()
			_ = p.send(ctx, append(failure(id.Text), '\n'))
			return
		}
		line = bytes.ToValidUTF8(failure(clientID), nil)
	}
	if err := client.deliver(line); err != nil {
		client.cancel(err)
	}
}

// awaitClient returns nil if the process exits or is suspended while nobody is attached. It calls idle before it waits.
func (p *Process) awaitClient(idle func()) *Attachment {
	for {
		client, attached := p.currentClient()
		if client != nil && client.ctx.Err() == nil {
			return client
		}
		if client != nil {
			p.unseat(client)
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
