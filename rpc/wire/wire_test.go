package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func TestStdioRoundTripKeepsLinesShort(t *testing.T) {
	r := rand.New(rand.NewPCG(7, 8))
	for range 60 {
		alphabet := []string{`"`, `\`, "汉", "😀", "a", "\u2028", "\x00", "<"}[r.IntN(8):]
		var text strings.Builder
		for range r.IntN(1 << r.IntN(18)) {
			text.WriteString(alphabet[r.IntN(min(len(alphabet), 3))])
		}
		var out outgoing
		expect.NoError(t, encode(&out, map[string]string{"chunk_start": text.String()}))
		message, _ := out.Bytes()
		var pipe bytes.Buffer
		transport := Stdio(&pipe, &pipe)
		expect.NoError(t, transport.Write(t.Context(), message))
		for line := range bytes.Lines(pipe.Bytes()) {
			if len(line) >= 64<<10 {
				t.Fatalf("a line of %d bytes would kill LangBot's reader", len(line))
			}
		}
		got, err := transport.Read(t.Context())
		expect.NoError(t, err)
		expect.Equal(t, "the message", string(got.Bytes), string(message))
	}
}

func TestBrokenChunksEndTheConnection(t *testing.T) {
	const start, end = `{"type":"chunk_start","total_size":2}` + "\n", `{"type":"chunk_end"}` + "\n"
	for name, input := range map[string]string{
		"a wrong offset": start + `{"type":"chunk_data","data":"{}","offset":1}` + "\n" + end,
		"a wrong size":   start + `{"type":"chunk_data","data":"{ }","offset":0}` + "\n" + end,
		"no end":         start,
		"endless pieces": start + strings.Repeat(`{"type":"chunk_data","data":"","offset":0}`+"\n", maxPieces+1),
	} {
		_, err := Stdio(strings.NewReader(input), io.Discard).Read(t.Context())
		expect.Mentions(t, fmt.Sprint(name, ": ", err), "chunked message")
	}
}

// A remote is the other side of a peer, played by the test.
type remote struct {
	*testing.T
	Transport
	peer   *Peer
	hangUp func() error
}

func newRemote(t *testing.T) *remote {
	in, toPeer := io.Pipe()
	fromPeer, out := io.Pipe()
	r := &remote{T: t, Transport: Stdio(fromPeer, toPeer), hangUp: toPeer.Close}
	r.peer = &Peer{Transport: Stdio(in, out), Describe: error.Error, Log: slog.New(slog.DiscardHandler)}
	r.peer.Handle = func(ctx context.Context, request *Request) (any, error) {
		switch request.Action {
		case "wait":
			<-ctx.Done()
			return nil, context.Cause(ctx)
		case "panic":
			panic("oops")
		case "call back":
			var answer json.RawMessage
			return &answer, r.peer.Call(ctx, "chunk", request.Context, request.Data, &answer)
		}
		return struct{}{}, nil
	}
	served := make(chan error)
	go func() { served <- r.peer.Serve(context.Background()) }()
	t.Cleanup(func() {
		_, _ = toPeer.Close(), fromPeer.Close()
		expect.Equal(t, "why Serve ended", <-served, io.EOF)
	})
	return r
}

func (r *remote) send(format string, args ...any) {
	expect.NoError(r, r.Write(r.Context(), fmt.Appendf(nil, format, args...)))
}

func (r *remote) receive() string {
	message, err := r.Read(r.Context())
	expect.NoError(r, err)
	return string(message.Bytes)
}

func TestBadMessagesLeaveTheConnectionUp(t *testing.T) {
	r := newRemote(t)
	for _, junk := range []string{"{not json}", "[1]", `{"seq_id":1}`, `{"action":7}`, `{"seq_id":9,"code":0}`, strings.Repeat("[", 100_000)} {
		r.send("%s", junk)
	}
	r.send(`{"action":"x","data":{"pad":"%s"},"seq_id":2}`, strings.Repeat("x", MaxMessage))
	expect.Mentions(t, r.receive(), `"seq_id":2,"code":1`, "exceeds the limit of 16777216 bytes")
	r.send(`{"seq_id":3,"action":"x","context":{"placement_generation":"one"}}`)
	expect.Mentions(t, r.receive(), `"seq_id":3,"code":1`, "placement_generation must be a whole number")
	r.send(`{"seq_id":6,"action":"x","data":{"cpus":NaN}}`)
	expect.Mentions(t, r.receive(), `"seq_id":6,"code":1`, "malformed: invalid character 'N'")
	r.send(`{"seq_id":4,"action":"panic"}`)
	expect.Mentions(t, r.receive(), `"seq_id":4,"code":1`, "internal error")
	r.send(`{"seq_id":5,"action":"x"}`)
	expect.Equal(t, "a good reply", r.receive(), `{"seq_id":5,"code":0,"message":"success","data":{},"chunk_status":"continue"}`)
}

func TestPingAndCancelAreAnsweredWhenFull(t *testing.T) {
	r := newRemote(t)
	const scope = `"context":{"instance_uuid":"i","workspace_uuid":"w"}`
	for seq := range maxInFlight + 1 {
		r.send(`{"seq_id":%d,"action":"wait",%s}`, seq, scope)
	}
	expect.Mentions(t, r.receive(), `"seq_id":128,"code":1`, "in flight")
	r.send(`{"seq_id":200,"action":"__ping"}`)
	expect.Mentions(t, r.receive(), `"seq_id":200,"code":0`)
	r.send(`{"seq_id":201,"action":"__cancel_action","data":{"seq_id":7},"context":{"instance_uuid":"i","workspace_uuid":"other"}}`)
	expect.Mentions(t, r.receive(), `"cancelled":false`)
	r.send(`{"seq_id":202,"action":"__cancel_action","data":{"seq_id":7},%s}`, scope)
	expect.Mentions(t, r.receive(), `"cancelled":true`)
	expect.Eventually(t, "its place is free, with no reply sent", func() bool {
		r.send(`{"seq_id":203,"action":"x"}`)
		reply := r.receive()
		expect.Mentions(t, reply, `"seq_id":203`)
		return strings.Contains(reply, `"code":0`)
	})
}

func TestRequestsGoBothWays(t *testing.T) {
	r := newRemote(t)
	r.send(`{"seq_id":1,"action":"call back","data":{"a":1},"context":{"instance_uuid":"i","workspace_uuid":"w"}}`)
	expect.Equal(t, "the request", r.receive(), `{"seq_id":1,"action":"chunk","data":{"a":1},"context":{"instance_uuid":"i","workspace_uuid":"w","placement_generation":1}}`)
	r.send(`{"seq_id":1,"code":0,"data":{"b":2}}`)
	expect.Mentions(t, r.receive(), `"seq_id":1,"code":0`, `"data":{"b":2}`)

	unanswered := make(chan error)
	go func() { unanswered <- r.peer.Call(t.Context(), "chunk", nil, nil, nil) }()
	r.receive()
	expect.NoError(t, r.hangUp())
	expect.Equal(t, "the call ended with the connection", errors.Is(<-unanswered, ErrClosed), true)
}

func TestTheBytesInFlightAreLimited(t *testing.T) {
	r := newRemote(t)
	expect.NoError(t, r.peer.track(&Request{size: maxBytesInFlight - 3000})) // Really sending this much takes seconds.
	for i := range 3 {
		r.send(`{"seq_id":%d,"action":"wait","data":{"pad":"%s"}}`, i, strings.Repeat("x", 1000))
	}
	expect.Mentions(t, r.receive(), `"seq_id":2,"code":1`, "would exceed 67108864 bytes")
	r.send(`{"seq_id":9,"action":"x"}`)
	expect.Mentions(t, r.receive(), `"seq_id":9,"code":0`)
}
