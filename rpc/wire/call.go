package wire

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
)

// ErrClosed fails a call whose connection has ended.
var ErrClosed = errors.New("the connection closed")

// A Failure is the other side's reply to a call that failed.
type Failure string

func (f Failure) Error() string { return string(f) }

// Call sends a request to the other side, and decodes the data of its reply
// into result, unless that is nil. Serve must be running. If the other side
// refuses, the error is a [Failure].
func (p *Peer) Call(ctx context.Context, action string, scope *Context, data, result any) error {
	seqID, replies := strconv.FormatInt(p.lastSeq.Add(1), 10), make(chan *incoming, 1)
	p.calls.Store(seqID, replies)
	defer p.calls.Delete(seqID)
	if p.closed.Load() {
		return ErrClosed
	}

	var out outgoing
	if err := encode(&out, request{json.Number(seqID), action, data, scope}); err != nil {
		return err
	}
	p.writing.Lock()
	// Cancelling a write would close the whole connection.
	err := Send(context.WithoutCancel(ctx), p.Transport, &out.Buffer)
	p.writing.Unlock()
	if err != nil {
		return err
	}

	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case m := <-replies:
		switch {
		case m == nil:
			return ErrClosed
		case *m.Code != 0:
			return Failure(m.Message)
		case result == nil:
			return nil
		}
		return json.Unmarshal(m.Data, result)
	}
}

// route passes a reply to its call, or drops the reply if the call has ended.
func (p *Peer) route(seqID string, m *incoming) {
	if replies, ok := p.calls.LoadAndDelete(seqID); ok {
		replies.(chan *incoming) <- m
	}
}

func (p *Peer) failCalls() {
	p.closed.Store(true)
	for seqID := range p.calls.Range {
		p.route(seqID.(string), nil)
	}
}
