package relay

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"sync"

	"langbox/internal/jsonscan"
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
	calls  []call // guarded by mu; oldest first
	serial int    // guarded by mu
}

type call struct {
	client *Attachment
	id     []byte // as the client wrote it
	sent   []byte // as the process saw it
	key    string // of sent
}

// open records a request, and returns the id under which to send it.
func (t *requestTable) open(client *Attachment, id []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	sent := id
	if i := t.findLocked(id); i >= 0 && t.calls[i].client != client || t.epoch != "" && !client.resumed {
		sent = fmt.Appendf(nil, `"langbox-%s%d-%x"`, t.epoch, t.serial, id)
	}
	t.serial++
	t.calls = append(t.calls, call{client, id, sent, key(sent)})
	t.calls = t.calls[max(0, len(t.calls)-maxOpenCalls):]
	return sent
}

func (t *requestTable) findLocked(sent []byte) int {
	wanted := key(sent)
	return slices.IndexFunc(t.calls, func(c call) bool { return c.key == wanted })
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
	i := t.findLocked(id)
	if i < 0 {
		// If epoch is set, a reply with an unknown id answers a request from before the restart.
		stale := isReply && t.epoch != "" && id != nil && string(id) != "null"
		if stale && client.resumed {
			return unalias(id), true
		}
		return id, !stale
	}

	c := t.calls[i]
	if isReply {
		t.calls = slices.Delete(t.calls, i, i+1)
	}
	if c.client != client {
		return id, !isReply
	}
	return c.id, true
}

// alias matches an alias, which ends with the client's id because the next daemon does not have the table.
var alias = regexp.MustCompile(`^"langbox-\w+-([0-9a-f]+)"$`)

func unalias(sent []byte) []byte {
	if match := alias.FindSubmatch(sent); match != nil {
		if id, err := hex.AppendDecode(nil, match[1]); err == nil && json.Valid(id) {
			return id
		}
	}
	return sent
}

func withID(message []byte, old jsonscan.Value, id []byte) []byte {
	if bytes.Equal(old.Text, id) {
		return message
	}
	return slices.Concat(message[:old.Offset], id, message[old.Offset+len(old.Text):])
}

// key returns the same text for JSON strings that differ only in their escapes.
func key(id []byte) string {
	var text string
	if bytes.ContainsRune(id, '\\') && json.Unmarshal(id, &text) == nil {
		return `"` + text + `"`
	}
	return string(id)
}
