package relay

import (
	"bytes"
	"encoding/json"
	"fmt"
	"sync"
)

// maxOpenCalls limits the table, because a cancelled request is never answered.
const maxOpenCalls = 4096

// A requestTable records which attachment sent each unanswered request.
//
// Every client starts with the same ids. If an earlier client's request is still
// open, a new request with the same id is sent to the process under an alias.
// The two replies can then be told apart in any order.
type requestTable struct {
	// epoch is set if the process may have open requests from the clients of an earlier daemon. The
	// ids of those requests are unknown, so every new request gets an alias.
	epoch string

	mu     sync.Mutex
	calls  map[string]call // guarded by mu; by the id that the process saw
	recent []string        // guarded by mu; a ring of those ids, by serial
	serial int             // guarded by mu
}

type call struct {
	client *Attachment
	id     []byte // as the client wrote it
	sent   []byte // as the process saw it
	serial int
}

// open records a request, and returns the id under which to send it.
func (t *requestTable) open(client *Attachment, id []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.calls == nil {
		t.calls = map[string]call{}
	}
	sent := id
	if earlier, ok := t.calls[key(id)]; ok && earlier.client != client || t.epoch != "" && !client.reattached {
		sent = fmt.Appendf(nil, `"langbox-%s%d"`, t.epoch, t.serial)
	}
	if slot := t.serial % maxOpenCalls; slot == len(t.recent) {
		t.recent = append(t.recent, key(sent))
	} else {
		if oldest := t.recent[slot]; t.calls[oldest].serial == t.serial-maxOpenCalls {
			delete(t.calls, oldest)
		}
		t.recent[slot] = key(sent)
	}
	t.calls[key(sent)] = call{client, id, sent, t.serial}
	t.serial++
	return sent
}

// sentAs returns the id that the process received for an open request of client.
func (t *requestTable) sentAs(client *Attachment, id []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.calls {
		if c.client == client && key(c.id) == key(id) {
			return c.sent
		}
	}
	return id
}

// resolve returns the id by which client knows a message from the process. It
// reports false for a reply to another client's request.
func (t *requestTable) resolve(client *Attachment, id []byte, isReply bool) (clientID []byte, theirs bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c, known := t.calls[key(id)]
	if isReply {
		delete(t.calls, key(id))
	}
	if known && c.client == client {
		return c.id, true
	}
	// If epoch is set, a reply with an unknown id answers a request from before the restart.
	return id, !isReply || !known && (t.epoch == "" || client.reattached || id == nil || string(id) == "null")
}

// key returns the same text for JSON strings that differ only in their escapes.
func key(id []byte) string {
	var text string
	if bytes.ContainsRune(id, '\\') && json.Unmarshal(id, &text) == nil {
		return `"` + text + `"`
	}
	return string(id)
}
