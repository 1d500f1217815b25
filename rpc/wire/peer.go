// Package wire is LangBot's action protocol: numbered JSON requests and
// replies, in both directions, over a WebSocket or a pair of pipes.
package wire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/debug"
	"sync"

	"langbox/box"
	"langbox/internal/jsonscan"
	"langbox/internal/loose"
)

// Limits on a connection.
const (
	MaxMessage  = 16 << 20
	maxInFlight = 128

	maxBytesInFlight = 64 << 20
)

// Actions that are answered even when [maxInFlight] others are running.
const (
	ActionPing   = "__ping"
	actionCancel = "__cancel_action"
)

// A Transport carries whole messages. Write and Stream are not called concurrently.
type Transport interface {
	// Read returns an [*OversizedError] for a message that it skipped. Any other error ends the connection.
	Read(ctx context.Context) ([]byte, error)
	Write(ctx context.Context, message []byte) error
	// Stream is Write for a message that is not in memory.
	Stream(ctx context.Context, message *io.SectionReader) error
}

// An OversizedError reports a message of more than [MaxMessage] bytes.
type OversizedError struct {
	SeqID json.RawMessage // nil if the message has no seq_id
}

func (*OversizedError) Error() string {
	return fmt.Sprintf("the message exceeds the limit of %d bytes", MaxMessage)
}

// A Context names the workspace for which a request is made.
type Context struct {
	Instance   loose.String `json:"instance_uuid"`
	Workspace  loose.String `json:"workspace_uuid"`
	Generation loose.Int    `json:"placement_generation"`
}

// A Request is a call from the other side.
type Request struct {
	Action  string
	Data    json.RawMessage
	Context *Context // nil if it has none

	// AwaitTurn must be called, once, before a handler builds a reply that may be long.
	// It waits until the connection has no other such reply, so that they cannot pile up in memory.
	AwaitTurn func()
}

// A Failure is the other side's reply to a call that failed.
type Failure string

func (f Failure) Error() string { return string(f) }

// incoming is a request if it has an action, and a reply if it has a code.
type incoming struct {
	SeqID   json.RawMessage `json:"seq_id"`
	Action  string          `json:"action"`
	Data    json.RawMessage `json:"data"`
	Context json.RawMessage `json:"context"`
	Code    *int            `json:"code"`
	Message string          `json:"message"`
}

type request struct {
	SeqID   int      `json:"seq_id"`
	Action  string   `json:"action"`
	Data    any      `json:"data"`
	Context *Context `json:"context,omitempty"`
}

type reply struct {
	SeqID       json.RawMessage `json:"seq_id"`
	Code        int             `json:"code"`
	Message     string          `json:"message"`
	Data        any             `json:"data"`
	ChunkStatus string          `json:"chunk_status"`
}

var errCancelled = errors.New("the caller cancelled the request")

// A Peer is one end of a connection. Set its fields before Serve.
type Peer struct {
	Transport Transport
	Handle    func(context.Context, *Request) (any, error) // returns a value that marshals to a JSON object
	Describe  func(error) string                           // turns an error into a reply's message
	Log       *slog.Logger
	NewFile   func() (*os.File, error) // makes the file in which a long reply waits for its reader; may be nil

	turn    sync.Mutex // held from [Request.AwaitTurn] until that reply is written; taken before writing
	writing sync.Mutex

	mu      sync.Mutex
	serving map[*served]struct{}      // guarded by mu
	calls   map[string]chan *incoming // guarded by mu
	lastSeq int                       // guarded by mu
	closed  bool                      // guarded by mu
}

type served struct {
	seqID   string
	size    int
	context Context
	cancel  context.CancelCauseFunc
	hasTurn bool
}

// Serve answers requests until the transport fails. It then cancels the running requests, and waits for them.
func (p *Peer) Serve(ctx context.Context) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(box.ErrShuttingDown.Errorf("the connection closed"))
	defer p.failCalls()
	for {
		message, err := p.Transport.Read(ctx)
		if oversized, ok := errors.AsType[*OversizedError](err); ok {
			p.Log.Warn("message skipped", "error", err)
			if oversized.SeqID != nil {
				p.answer(ctx, oversized.SeqID, nil, box.ErrInvalid.Errorf("%w", err), nil)
			}
			continue
		}
		if err != nil {
			return err
		}
		var m incoming
		switch err := loose.Decode(message, &m); {
		case err == nil && m.Action != "":
			p.dispatch(ctx, &m, len(message), &handlers)
		case err == nil && m.Code != nil:
			p.route(&m)
		default:
			p.refuse(ctx, message, err)
		}
	}
}

// refuse answers a request that cannot be decoded, if its seq_id can be found. For example, Python can write NaN.
func (p *Peer) refuse(ctx context.Context, message []byte, err error) {
	p.Log.Warn("message skipped: not a JSON object with an action", "bytes", len(message), "error", err)
	scanner := jsonscan.New("seq_id", "action")
	_, _ = scanner.Write(message)
	if seqID := scanner.Value(0).Text; err != nil && seqID != nil && scanner.Value(1).Text != nil {
		p.answer(ctx, seqID, nil, box.ErrInvalid.Errorf("the request is malformed: %w", err), nil)
	}
}

func (p *Peer) dispatch(ctx context.Context, m *incoming, size int, handlers *sync.WaitGroup) {
	r := &Request{Action: m.Action, Data: m.Data}
	scope := Context{Generation: 1}
	if len(m.Context) > 0 && string(m.Context) != "null" {
		if err := loose.Decode(m.Context, &scope); err != nil {
			p.answer(ctx, m.SeqID, nil, box.ErrInvalid.Errorf("context: %w", err), nil)
			return
		}
		r.Context = &scope
	}
	if r.Action == ActionPing || r.Action == actionCancel {
		data, err := p.handleNow(ctx, r, scope)
		p.answer(ctx, m.SeqID, data, err, nil)
		return
	}
	work, cancel := context.WithCancelCause(ctx)
	s := &served{seqID: string(m.SeqID), size: size, context: scope, cancel: cancel}
	r.AwaitTurn = func() { p.awaitTurn(s) }
	if err := p.track(s); err != nil {
		cancel(nil)
		p.answer(ctx, m.SeqID, nil, err, nil)
		return
	}
	handlers.Go(func() {
		defer cancel(nil)
		defer p.endTurn(s)
		data, err := p.handle(work, r)
		if errors.Is(context.Cause(work), errCancelled) {
			p.untrack(s)
			s.built()
			return
		}
		p.answer(ctx, m.SeqID, data, err, s)
	})
}

func (p *Peer) handleNow(ctx context.Context, r *Request, scope Context) (any, error) {
	if r.Action == ActionPing {
		return p.handle(ctx, r)
	}
	var target struct {
		SeqID json.RawMessage `json:"seq_id"`
	}
	if err := loose.Decode(r.Data, &target); err != nil {
		return nil, err
	}
	var result struct {
		Cancelled bool `json:"cancelled"`
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for s := range p.serving {
		if s.seqID == string(target.SeqID) && s.context == scope {
			s.cancel(errCancelled)
			result.Cancelled = true
		}
	}
	return result, nil
}

// handle recovers from a panic, so that one request cannot end every session.
func (p *Peer) handle(ctx context.Context, r *Request) (data any, err error) {
	defer func() {
		if recovered := recover(); recovered != nil {
			p.Log.Error("fault in a request", "action", r.Action, "panic", recovered, "stack", string(debug.Stack()))
			err = errors.New("internal error: see the langbox log")
		}
	}()
	return p.Handle(ctx, r)
}

func (p *Peer) track(s *served) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.serving) == maxInFlight {
		return box.ErrCapacity.Errorf("%d requests are in flight on this connection already", maxInFlight)
	}
	size := s.size
	for other := range p.serving {
		size += other.size
	}
	if size > maxBytesInFlight {
		return box.ErrCapacity.Errorf("the requests in flight on this connection would exceed %d bytes", maxBytesInFlight)
	}
	if p.serving == nil {
		p.serving = map[*served]struct{}{}
	}
	p.serving[s] = struct{}{}
	return nil
}

func (p *Peer) untrack(s *served) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.serving, s)
}
