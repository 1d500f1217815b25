package server

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"

	"langbox/internal/jsonscan"
)

const (
	maxHandshake = 64 << 10 // bytes of a message that is kept for a replay
	maxSkipped   = 4 << 20  // bytes that a server may print before its answer to a replay
	maxPending   = 4096
)

// A conversation is what langbox knows of the messages between a client and a server.
type conversation struct {
	Initialize  string          `json:"initialize"`  // the client's request, as a line
	Initialized string          `json:"initialized"` // the notification that ends the handshake
	Called      bool            `json:"called"`      // the server may hold state
	Pending     map[string]bool `json:"pending"`     // the ids of the requests that have no answer yet

	output *jsonscan.Scanner // of the line that the server is writing
}

// isReady reports whether the handshake is complete, and so can be replayed.
func (c *conversation) isReady() bool { return c.Initialized != "" }

func (c *conversation) isIdle(mayLoseState bool) bool {
	return c.isReady() && len(c.Pending) == 0 && (mayLoseState || !c.Called)
}

// sent takes a line from the client. It reports whether the next daemon must know of the line.
func (c *conversation) sent(line []byte) (matters bool) {
	message := jsonscan.New(maxHandshake, "id", "method")
	_, _ = message.Write(line)
	id, method := message.Value("id").Text, strings.Trim(string(message.Value("method").Text), `"`)
	if id != nil && method != "" && len(c.Pending) < maxPending { // a cancelled request is never answered
		if c.Pending == nil {
			c.Pending = map[string]bool{}
		}
		c.Pending[idKey(id)] = true
	}

	switch {
	case method == "initialize":
		c.Initialize, c.Initialized = string(message.Bytes), ""
	case method == "notifications/initialized" && c.Initialize != "":
		c.Initialized = string(message.Bytes)
		return true
	case method == "ping" || strings.HasSuffix(method, "/list") || strings.HasPrefix(method, "notifications/"):
	case !c.Called && (method != "" || id == nil): // what is left is an answer to the server's own request
		c.Called = true
		return true
	}
	return false
}

// received takes a piece of the server's output.
func (c *conversation) received(output []byte) {
	for line := range bytes.Lines(output) {
		if c.output == nil {
			c.output = jsonscan.New(0, "id", "method")
		}
		_, _ = c.output.Write(line)
		if !bytes.HasSuffix(line, []byte("\n")) {
			return
		}
		if c.output.Value("method").Text == nil {
			delete(c.Pending, idKey(c.output.Value("id").Text))
		}
		c.output = nil
	}
}

// idKey is the same for strings that differ only in their escapes.
func idKey(id []byte) string {
	var text string
	if json.Unmarshal(id, &text) == nil {
		return `"` + text + `"`
	}
	return string(id)
}

// replay repeats a handshake with a new process, and keeps the answer from the client.
// It reads one byte at a time, because what follows the answer is the client's.
func replay(initialize, initialized string, stdin io.Writer, stdout io.Reader) error {
	var c conversation
	c.sent([]byte(initialize))
	_, err := io.WriteString(stdin, initialize)
	next := make([]byte, 1)
	for count := 0; err == nil && len(c.Pending) > 0; count++ {
		if _, err = io.ReadFull(stdout, next); count > maxSkipped {
			return io.ErrShortBuffer
		}
		c.received(next)
	}
	if err == nil {
		_, err = io.WriteString(stdin, initialized)
	}
	return err
}
