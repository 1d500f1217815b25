package managed

import (
	"bytes"
	"encoding/json"
	"fmt"
	"sync"
)

// maxOpenCalls bounds the ledger, as a cancelled request is never answered.
const maxOpenCalls = 4096

// A ledger knows which attachment each unanswered request came from.
//
// Every client counts its ids from the start. So while an earlier client's
// request is still open, a new one with the same id reaches the process under
// an alias, and each answer can be told from the other in whatever order they come.
type ledger struct {
	// epoch is set if the process may have open requests from an earlier daemon's
	// clients. Nobody knows their ids, so every new request goes under an alias.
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
func (l *ledger) open(client *Attachment, id []byte) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.calls == nil {
		l.calls = map[string]call{}
	}
	sent := id
	if earlier, ok := l.calls[key(id)]; ok && earlier.client != client || l.epoch != "" && !client.returning {
		sent = fmt.Appendf(nil, `"langbox-%s%d"`, l.epoch, l.serial)
	}
	if slot := l.serial % maxOpenCalls; slot == len(l.recent) {
		l.recent = append(l.recent, key(sent))
	} else {
		if oldest := l.recent[slot]; l.calls[oldest].serial == l.serial-maxOpenCalls {
			delete(l.calls, oldest)
		}
		l.recent[slot] = key(sent)
	}
	l.calls[key(sent)] = call{client, id, sent, l.serial}
	l.serial++
	return sent
}

// sentAs returns the id under which an open request of client's went to the process.
func (l *ledger) sentAs(client *Attachment, id []byte) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range l.calls {
		if c.client == client && key(c.id) == key(id) {
			return c.sent
		}
	}
	return id
}

// settle returns the id by which client knows a message of the process, or
// false if the message is the reply to another's request.
func (l *ledger) settle(client *Attachment, id []byte, isReply bool) (clientID []byte, theirs bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c, known := l.calls[key(id)]
	if isReply {
		delete(l.calls, key(id))
	}
	if known && c.client == client {
		return c.id, true
	}
	// In an epoch, a reply with an id that we did not give is for a request from before it.
	return id, !isReply || !known && (l.epoch == "" || client.returning || id == nil || string(id) == "null")
}

// key is the same for two spellings of one string.
func key(id []byte) string {
	var text string
	if bytes.ContainsRune(id, '\\') && json.Unmarshal(id, &text) == nil {
		return `"` + text + `"`
	}
	return string(id)
}
