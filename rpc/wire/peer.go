// Package wire is LangBot's action protocol: numbered JSON requests and
// replies, in both directions, over a WebSocket or a pair of pipes.
package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"reflect"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"langbox/box"
	"langbox/internal/loose"
)

// Limits on the requests of a connection.
const (
	maxInFlight      = 128
	maxBytesInFlight = 64 << 20
)

// Actions that are answered even when [maxInFlight] others are running.
const (
	ActionPing   = "__ping"
	actionCancel = "__cancel_action"
)

var errCancelled = errors.New("the caller cancelled the request")

// building is held while a long reply is built, for any connection. JSON can take six bytes for a byte of output, and
// building a reply takes several copies. No client can keep the lock, because sending is not a part of it.
var building sync.Mutex

// A Request is a call from the other side.
type Request struct {
	Action  string
	Data    json.RawMessage
	Context *Context // nil if it has none

	seqID   json.RawMessage
	size    int
	cancel  context.CancelCauseFunc
	turn    *sync.Mutex
	hasTurn bool
}

// AwaitTurn must be called, once, before a handler builds a reply that may be long.
// It waits until the connection has no other such reply, so that they cannot pile up in memory.
func (r *Request) AwaitTurn() {
	r.turn.Lock()
	building.Lock()
	r.hasTurn = true
}

// A Peer is one end of a connection. Set its fields before Serve.
type Peer struct {
	Transport Transport
	Handle    func(context.Context, *Request) (any, error) // returns a value that marshals to a JSON object
	Describe  func(error) string                           // turns an error into a reply's message
	Log       *slog.Logger
	SpillDir  string // where a long reply waits for its reader; may be empty

	turn    sync.Mutex // held from [Request.AwaitTurn] until that reply is written; taken before writing
	writing sync.Mutex

	calls   sync.Map // of chan *incoming, by seq_id
	lastSeq atomic.Int64
	closed  atomic.Bool

	mu       sync.Mutex
	inFlight []*Request // guarded by mu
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
		if err != nil {
			return err
		}
		var m incoming
		switch err := loose.Decode(message.Bytes, &m); {
		case message.Size > MaxMessage:
			p.skip(ctx, message.Value("seq_id").Text, box.ErrInvalid.Errorf("%w", errOversized))
		case err != nil && message.Value("action").Text != nil: // For example, Python can write NaN.
			p.skip(ctx, message.Value("seq_id").Text, box.ErrInvalid.Errorf("the request is malformed: %w", err))
		case err == nil && m.Action != "":
			p.dispatch(ctx, &m, message.Size, &handlers)
		case err == nil && m.Code != nil:
			p.route(string(m.SeqID), &m)
		default:
			p.skip(ctx, nil, errors.New("not a JSON object with an action"))
		}
	}
}

// skip logs a message that cannot be decoded, and answers the message if its seq_id was found.
func (p *Peer) skip(ctx context.Context, seqID json.RawMessage, why error) {
	p.Log.Warn("message skipped", "error", why)
	if seqID != nil {
		p.answer(ctx, &Request{seqID: seqID}, nil, why)
	}
}

func (p *Peer) dispatch(ctx context.Context, m *incoming, size int, handlers *sync.WaitGroup) {
	r := &Request{Action: m.Action, Data: m.Data, seqID: m.SeqID, size: size, turn: &p.turn}
	if len(m.Context) > 0 && string(m.Context) != "null" {
		r.Context = &Context{Generation: 1}
		if err := loose.Decode(m.Context, r.Context); err != nil {
			p.answer(ctx, r, nil, box.ErrInvalid.Errorf("context: %w", err))
			return
		}
	}
	if r.Action == ActionPing || r.Action == actionCancel {
		data, err := p.handle(ctx, r)
		p.answer(ctx, r, data, err)
		return
	}

	work, cancel := context.WithCancelCause(ctx)
	r.cancel = cancel
	if err := p.track(r); err != nil {
		cancel(nil)
		p.answer(ctx, r, nil, err)
		return
	}
	handlers.Go(func() {
		defer cancel(nil)
		data, err := p.handle(work, r)
		if errors.Is(context.Cause(work), errCancelled) {
			err = errCancelled
		}
		p.answer(ctx, r, data, err)
	})
}

// handle recovers from a panic, so that one request cannot end every session.
func (p *Peer) handle(ctx context.Context, r *Request) (data any, err error) {
	defer func() {
		if recovered := recover(); recovered != nil {
			p.Log.Error("fault in a request", "action", r.Action, "panic", recovered, "stack", string(debug.Stack()))
			err = errors.New("internal error: see the langbox log")
		}
	}()
	if r.Action == actionCancel {
		return p.cancelAction(r)
	}
	return p.Handle(ctx, r)
}

func (p *Peer) cancelAction(r *Request) (any, error) {
	var target struct {
		SeqID json.RawMessage `json:"seq_id"`
	}
	if err := loose.Decode(r.Data, &target); err != nil {
		return nil, err
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	found := false
	for _, other := range p.inFlight {
		if bytes.Equal(other.seqID, target.SeqID) && reflect.DeepEqual(other.Context, r.Context) {
			other.cancel(errCancelled)
			found = true
		}
	}
	return map[string]bool{"cancelled": found}, nil
}

func (p *Peer) track(r *Request) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.inFlight) == maxInFlight {
		return box.ErrCapacity.Errorf("%d requests are in flight on this connection already", maxInFlight)
	}
	size := r.size
	for _, other := range p.inFlight {
		size += other.size
	}
	if size > maxBytesInFlight {
		return box.ErrCapacity.Errorf("the requests in flight on this connection would exceed %d bytes", maxBytesInFlight)
	}
	p.inFlight = append(p.inFlight, r)
	return nil
}

// answer ends a request. A cancelled request gets no reply.
func (p *Peer) answer(ctx context.Context, r *Request, data any, err error) {
	out := &outgoing{NewBuffer(p.SpillDir)}
	defer out.Close()
	if err == nil {
		err = encode(out, reply{r.seqID, 0, "success", data, "continue"})
	}
	if err != nil && !errors.Is(err, errCancelled) {
		// This fails only if the seq_id is not valid JSON.
		err = encode(out, reply{r.seqID, 1, p.Describe(err), struct{}{}, "continue"})
	}
	if r.hasTurn {
		building.Unlock()
		defer r.turn.Unlock()
	}

	p.writing.Lock()
	defer p.writing.Unlock()
	// If the request left the flight any earlier, a client that never reads could make replies accumulate.
	p.mu.Lock()
	p.inFlight = slices.DeleteFunc(p.inFlight, func(other *Request) bool { return other == r })
	p.mu.Unlock()
	if err == nil {
		_ = Send(ctx, p.Transport, &out.Buffer) // Serve notices a broken connection when it reads.
	}
}
