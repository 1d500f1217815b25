package wire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"strings"
	"testing"

	"langbox/internal/expect"
	"langbox/internal/jsonscan"
)

// Whatever is read from any input can be written, and is read back the same.
func FuzzStdio(f *testing.F) {
	const start, end = `{"type":"chunk_start","total_size":2}` + "\n", `{"type":"chunk_end"}` + "\n"
	f.Add(start+`{"type":"chunk_data","data":"{}","offset":0}`+"\n"+end, uint16(1))
	f.Add(start+`{"type":"chunk_data","data":null,"offset":-1}`+"\r\n"+end, uint16(0))
	f.Add("\n \n"+`{"a":"汉😀\\\""}`+"\n"+start, uint16(2000))
	f.Fuzz(func(t *testing.T, input string, times uint16) {
		from := Stdio(strings.NewReader(input), io.Discard)
		for {
			read, err := from.Read(t.Context())
			if err != nil {
				return
			}
			if read.Size > 3*len(input) { // an invalid byte becomes U+FFFD
				t.Fatalf("%d bytes came of %d", read.Size, len(input))
			}
			var out outgoing
			count := min(int(times), 4*pieceSize/(read.Size+1))
			expect.NoError(t, encode(&out, []string{strings.Repeat(string(read.Bytes), count)}))
			message, _ := out.Bytes()
			var pipe bytes.Buffer
			loop := Stdio(&pipe, &pipe)
			expect.NoError(t, loop.Write(t.Context(), message))
			back, err := loop.Read(t.Context())
			expect.NoError(t, err)
			expect.Equal(t, "the message", string(back.Bytes), string(message))
		}
	})
}

// A script is a transport that has its messages ready, and keeps the replies.
type script struct{ messages, replies [][]byte }

func (s *script) Read(context.Context) (*jsonscan.Scanner, error) {
	if len(s.messages) == 0 {
		return nil, io.EOF
	}
	message := newScanner()
	_, _ = message.Write(s.messages[0])
	s.messages = s.messages[1:]
	return message, nil
}

func (s *script) Stream(context.Context, io.Reader, int) error { return errors.ErrUnsupported }

func (s *script) Write(_ context.Context, message []byte) error {
	s.replies = append(s.replies, message)
	return nil
}

// No message ends the connection, or gets more than one reply, or one that is not JSON.
func FuzzEnvelope(f *testing.F) {
	for _, seed := range []string{
		`{"seq_id":1,"action":"x","data":{},"context":{"instance_uuid":"i","workspace_uuid":7,"placement_generation":"2"}}`,
		`{"seq_id":"a","action":"__cancel_action","data":{"seq_id":"a"}}`, `{"seq_id":1,"action":"x","data":NaN}`,
		`{"seq_id":1,"code":0,"data":null}`, `{"seq_id":nope,"action":"x"}`, `[`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		s := &script{messages: [][]byte{message, []byte(`{"seq_id":"last","action":"__ping"}`)}}
		peer := &Peer{Transport: s, Describe: error.Error, Log: slog.New(slog.DiscardHandler)}
		peer.Handle = func(_ context.Context, r *Request) (any, error) { return r.Data, nil }
		expect.Equal(t, "why Serve ended", peer.Serve(t.Context()), io.EOF)
		expect.Mentions(t, string(bytes.Join(s.replies, nil)), `{"seq_id":"last","code":0`)
		for i, reply := range s.replies {
			if i > 1 || !json.Valid(reply) || bytes.ContainsRune(reply, '\n') {
				t.Errorf("reply %d is %q", i, reply)
			}
		}
	})
}
