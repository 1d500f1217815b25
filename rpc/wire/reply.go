package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"sync"
)

// maxWaiting is the longest reply that waits in memory for a client that does not read.
const maxWaiting = 128 << 10

// building is held while a long reply is built, for any connection. JSON can take six bytes for a byte of output, and
// building a reply takes several copies. No client can keep the lock, because sending is not a part of it.
var building sync.Mutex

func (p *Peer) awaitTurn(s *served) {
	p.turn.Lock()
	building.Lock()
	s.hasTurn = true
}

// built says that the request's reply is encoded, or that it gets none.
func (s *served) built() {
	if s != nil && s.hasTurn {
		building.Unlock()
	}
}

func (p *Peer) endTurn(s *served) {
	if s.hasTurn {
		p.turn.Unlock()
	}
}

// answer removes the request from the in-flight set just before it writes the reply. If it did
// so earlier, a client that never reads could make replies accumulate.
func (p *Peer) answer(ctx context.Context, seqID json.RawMessage, data any, err error, s *served) {
	out := &outgoing{newFile: p.NewFile}
	defer func() { _ = out.file.Close() }() // closing a nil file is harmless
	if err == nil {
		err = encode(out, reply{seqID, 0, "success", data, "continue"})
	}
	if err != nil {
		err = encode(out, reply{seqID, 1, p.Describe(err), struct{}{}, "continue"})
	}
	s.built()

	p.writing.Lock()
	defer p.writing.Unlock()
	p.untrack(s)
	if err == nil { // Otherwise the seq_id is not valid JSON.
		_ = out.send(ctx, p.Transport) // Serve notices a broken connection when it reads.
	}
}

// An outgoing is an encoded message, in a file if the message is long and the disk takes it.
type outgoing struct {
	newFile func() (*os.File, error) // may be nil
	bytes   []byte
	file    *os.File
	size    int64
}

func encode(out *outgoing, v any) error {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}

// Write takes the whole message, because an encoder writes once.
func (o *outgoing) Write(line []byte) (int, error) {
	message := bytes.TrimSuffix(line, []byte("\n"))
	if len(message) > MaxMessage {
		return 0, &OversizedError{}
	}
	if len(message) <= maxWaiting || !o.spool(message) {
		o.bytes = bytes.Clone(message)
	}
	return len(line), nil
}

func (o *outgoing) spool(message []byte) bool {
	if o.newFile == nil {
		return false
	}
	file, err := o.newFile()
	if err != nil {
		return false
	}
	if _, err := file.Write(message); err != nil {
		_ = file.Close()
		return false
	}
	o.file, o.size = file, int64(len(message))
	return true
}

func (o *outgoing) send(ctx context.Context, transport Transport) error {
	if o.file != nil {
		return transport.Stream(ctx, io.NewSectionReader(o.file, 0, o.size))
	}
	return transport.Write(ctx, o.bytes)
}
