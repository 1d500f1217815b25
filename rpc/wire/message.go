package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"

	"langbox/internal/jsonscan"
	"langbox/internal/loose"
	"langbox/internal/spill"
)

const (
	// MaxMessage is the size of the largest message, in either direction.
	MaxMessage = 16 << 20
	// maxWaiting is the longest reply that waits in memory for a client that does not read.
	maxWaiting = 128 << 10
)

var errOversized = fmt.Errorf("the message exceeds the limit of %d bytes", MaxMessage)

// A Transport carries whole messages. Write and Stream are not called concurrently.
type Transport interface {
	// Read returns a scanner that has seen the next message. An error ends the connection.
	Read(ctx context.Context) (*jsonscan.Scanner, error)
	Write(ctx context.Context, message []byte) error
	// Stream is Write for a message that is not in memory.
	Stream(ctx context.Context, message io.Reader, size int) error
}

// scanned are the keys that tell requests from replies, also in JSON-RPC, and the type of a stdio chunk. They suffice
// to answer a message that is oversized or malformed.
var scanned = []string{"seq_id", "action", "code", "id", "method", "type"}

func newScanner() *jsonscan.Scanner { return jsonscan.New(MaxMessage, scanned...) }

// Scan is what [Transport.Read] would return for a message, but without its bytes. It takes further pieces.
func Scan(message []byte) *jsonscan.Scanner {
	scanner := jsonscan.New(0, scanned...)
	_, _ = scanner.Write(message)
	return scanner
}

// A Context names the workspace for which a request is made.
type Context struct {
	Instance   loose.String `json:"instance_uuid"`
	Workspace  loose.String `json:"workspace_uuid"`
	Generation loose.Int    `json:"placement_generation"`
}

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
	SeqID   json.Number `json:"seq_id"`
	Action  string      `json:"action"`
	Data    any         `json:"data"`
	Context *Context    `json:"context,omitempty"`
}

type reply struct {
	SeqID       json.RawMessage `json:"seq_id"`
	Code        int             `json:"code"`
	Message     string          `json:"message"`
	Data        any             `json:"data"`
	ChunkStatus string          `json:"chunk_status"`
}

// An outgoing is an encoded message.
type outgoing struct{ spill.Buffer }

func encode(out *outgoing, v any) error {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}

// Write takes the whole message, because an encoder writes once.
func (o *outgoing) Write(line []byte) (int, error) {
	message := bytes.TrimSuffix(line, []byte("\n"))
	if len(message) > MaxMessage {
		return 0, errOversized
	}
	_, _ = o.Buffer.Write(message)
	return len(line), nil
}

// NewBuffer returns the place where a message waits for its reader. A long message waits in dir, which may be empty.
func NewBuffer(dir string) spill.Buffer { return spill.Buffer{Dir: dir, Limit: maxWaiting} }

// Send writes a message without reading a long one into memory.
func Send(ctx context.Context, transport Transport, buffer *spill.Buffer) error {
	if buffer.Len() > maxWaiting {
		return transport.Stream(ctx, buffer.Reader(), buffer.Len())
	}
	message, err := buffer.Bytes()
	if err != nil {
		return err
	}
	return transport.Write(ctx, message)
}
