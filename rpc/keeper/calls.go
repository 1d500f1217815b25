package keeper

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/coder/websocket"

	"langbox/rpc/wire"
)

// maxCalls limits the table, because an MCP server need not answer.
const maxCalls = 4096

// A callTable has the requests that were sent to a daemon, until their replies come.
type callTable struct {
	mu    sync.Mutex
	calls []*call // guarded by mu; oldest first
	init  []byte  // guarded by mu; the last box_init that succeeded
}

type call struct {
	id     []byte
	init   []byte // the whole request, if it is a box_init
	sent   time.Time
	ended  chan struct{}
	failed bool // guarded by the table's mu; the keeper has answered
}

func (t *callTable) open(id []byte, method string, request []byte) {
	c := &call{id: id, sent: time.Now(), ended: make(chan struct{})}
	if method == actionInit {
		c.init = request
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	// A client may use the id of a failed call again.
	t.calls = slices.DeleteFunc(t.calls, func(old *call) bool { return old.failed && bytes.Equal(old.id, id) })
	t.calls = append(t.calls[max(0, len(t.calls)+1-maxCalls):], c)
}

// close removes a call. It reports false if the client has had an answer already.
func (t *callTable) close(id []byte, succeeded bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	i := slices.IndexFunc(t.calls, func(c *call) bool { return bytes.Equal(c.id, id) })
	if i < 0 {
		return true
	}
	c := t.calls[i]
	t.calls = slices.Delete(t.calls, i, i+1)
	if c.failed {
		return false
	}
	if c.init != nil && succeeded {
		t.init = c.init
	}
	close(c.ended)
	return true
}

// fail reports whether the call still had no answer. The call stays in the table, so that a late reply is dropped.
func (t *callTable) fail(c *call) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.failed || !slices.Contains(t.calls, c) {
		return false
	}
	c.failed, c.init = true, nil
	close(c.ended)
	return true
}

func (t *callTable) list() []*call {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.calls)
}

// repeatInit gives a new daemon the client's config, as LangBot does on a new connection.
func (t *callTable) repeatInit(ctx context.Context, daemon *websocket.Conn) error {
	t.mu.Lock()
	request := t.init
	t.mu.Unlock()
	if request == nil {
		return nil
	}
	_ = daemon.Write(ctx, websocket.MessageText, request) // The read shows a broken connection.
	switch kind, reply, err := daemon.Read(ctx); {
	case err != nil || kind == websocket.MessageBinary: // This daemon is ending too.
		return errors.Join(ErrAway, err)
	case !succeeded(wire.Scan(reply)):
		return fmt.Errorf("the daemon now refuses LangBot's config: %s", reply)
	}
	return nil
}
