package wire

import (
	"context"
	"encoding/json"
	"errors"
	"strconv"
)

// ErrClosed fails a call whose connection has ended.
var ErrClosed = errors.New("the connection closed")

// Call sends a request to the other side, and decodes the data of its reply
// into result, unless that is nil. Serve must be running. If the other side
// refuses, the error is a [Failure].
func (p *Peer) Call(ctx context.Context, action string, scope *Context, data, result any) error {
	replies := make(chan *incoming, 1)
	seqID, err := p.expect(replies)
	if err != nil {
		return err
	}
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.calls, strconv.Itoa(seqID))
	}()
	var out outgoing
	if err := encode(&out, request{seqID, action, data, scope}); err != nil {
		return err
	}
	p.writing.Lock()
	// Cancelling a write would close the whole connection.
	err = out.send(context.WithoutCancel(ctx), p.Transport)
	p.writing.Unlock()
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case m, ok := <-replies:
		switch {
		case !ok:
			return ErrClosed
		case *m.Code != 0:
			return Failure(m.Message)
		case result == nil:
			return nil
		}
		return json.Unmarshal(m.Data, result)
	}
}

func (p *Peer) expect(replies chan *incoming) (seqID int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return 0, ErrClosed
	}
	if p.calls == nil {
		p.calls = map[string]chan *incoming{}
	}
	p.lastSeq++
	p.calls[strconv.Itoa(p.lastSeq)] = replies
	return p.lastSeq, nil
}

// route passes a reply to its call, or drops the reply if the call has ended.
func (p *Peer) route(m *incoming) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if replies := p.calls[string(m.SeqID)]; replies != nil {
		delete(p.calls, string(m.SeqID))
		replies <- m
	}
}

func (p *Peer) failCalls() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, replies := range p.calls {
		close(replies)
	}
	p.calls, p.closed = nil, true
}
