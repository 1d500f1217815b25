package keeper

import (
	"bytes"
	"encoding/json"
	"fmt"
	"time"

	"langbox/internal/jsonscan"
	"langbox/rpc/wire"
)

// A Protocol is what a keeper must know of the messages that it passes.
type Protocol struct {
	id, method string // the keys of a request
	command    string // the method that may run for long, and that the client waits long for
	failed     string // the format of an error reply, with the id, the exception and the text

	// patience is the age up to which a call delays a restart.
	patience time.Duration
	// grace is how long a call that was in flight in a crash can still get its reply. With 0, calls end with the daemon.
	grace time.Duration
}

// The protocols.
var (
	Control = &Protocol{
		id: "seq_id", method: "action", command: "box_exec", patience: callTimeout,
		failed: `{"seq_id":%s,"code":1,"message":"%s: %s","data":{},"chunk_status":"continue"}`,
	}

	// A restart does not end an MCP call, but it breaks the network connections that the call may be using.
	MCP = &Protocol{
		id: "id", method: "method", command: "tools/call", patience: 30 * time.Second, grace: 10 * time.Second,
		failed: `{"jsonrpc":"2.0","id":%s,"error":{"code":-32603,"message":"langbox: %[3]s"}}`,
	}
)

const (
	// callTimeout is the longest that LangBot waits for a reply.
	callTimeout = 300 * time.Second
	// uploadPause is the time after a chunk within which LangBot sends the next chunk, or the request that uses the file.
	uploadPause = time.Second

	actionPing  = wire.ActionPing
	actionInit  = "box_init"
	actionChunk = "__file_chunk"
)

// A problem is why the keeper answers a request itself.
type problem struct{ exception, text string }

var (
	interrupted = problem{
		"BoxRuntimeUnavailableError", "the daemon ended during this call, which may have had its effect and is not repeated",
	}
	heldTooMuch = problem{"BoxCapacityExceededError", "the daemon is restarting, and too many requests are waiting for it"}
	oversized   = problem{"BoxValidationError", fmt.Sprintf("the message exceeds the limit of %d bytes", wire.MaxMessage)}
)

func (p *Protocol) failure(id []byte, why problem) []byte {
	return fmt.Appendf(nil, p.failed, bytes.ToValidUTF8(id, nil), why.exception, why.text)
}

// head returns a message's id, or nil, and its method, which is "" for a reply.
func (p *Protocol) head(message *jsonscan.Scanner) (id []byte, method string) {
	return message.Value(p.id).Text, string(bytes.Trim(message.Value(p.method).Text, `"`))
}

func succeeded(reply *jsonscan.Scanner) bool { return string(reply.Value("code").Text) == "0" }

func pong(id []byte) []byte {
	return fmt.Appendf(nil, `{"seq_id":%s,"code":0,"message":"success","data":{},"chunk_status":"continue"}`, id)
}

// cancelledBy returns the id of the request that a message cancels, or nil.
func cancelledBy(method string, message []byte) []byte {
	var cancellation struct {
		Data struct {
			SeqID json.RawMessage `json:"seq_id"`
		}
		Params struct{ RequestID json.RawMessage }
	}
	switch method {
	case "__cancel_action":
		_ = json.Unmarshal(message, &cancellation) // A malformed message cancels nothing.
		return cancellation.Data.SeqID
	case "notifications/cancelled":
		_ = json.Unmarshal(message, &cancellation)
		return cancellation.Params.RequestID
	}
	return nil
}
