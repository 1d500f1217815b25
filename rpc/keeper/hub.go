package keeper

import (
	"context"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/proc"
)

// A notice is a message between a keeper and the daemon. Keepers outlive upgrades, so the values must not change.
type notice byte

// The daemon announces each stage of a drain, and a keeper repeats the notice once its calls in flight have ended.
const (
	awaitCalls   notice = 1 // nothing is held yet, so that one long command delays no other
	holdCommands notice = 2 // the calls that LangBot waits only 15 s for still get through
	holdAll      notice = 3 // the keeper sends nothing more after it has repeated this notice

	goodbye notice = 4 // the keeper's client has left
)

func (n notice) send(ctx context.Context, conn *websocket.Conn) error {
	return conn.Write(ctx, websocket.MessageBinary, []byte{byte(n)})
}

// readNotice returns 0 for a broken message. The next read then fails.
func readNotice(message io.Reader) notice {
	content, _ := io.ReadAll(io.LimitReader(message, 2))
	if len(content) != 1 {
		return 0
	}
	return notice(content[0])
}

const (
	// holdAllTimeout leaves the next daemon a third of the 15 s that LangBot waits for most calls.
	holdAllTimeout = 10 * time.Second
	// CloseTimeout is how long a close frame has to go out.
	CloseTimeout = 500 * time.Millisecond
)

// A Hub is the daemon's side of all keepers. It lasts through reloads. The zero Hub starts no keeper.
type Hub struct {
	Socket string // where the keepers of WebSockets reach the daemon
	Log    *slog.Logger
	// StartProcess starts a process that calls [ServeProcess] with stdin, and that outlives the daemon.
	StartProcess func(stdin *os.File) error

	leaving atomic.Bool

	starting sync.Mutex
	process  *net.UnixConn // guarded by starting; the input of the keepers' process, or nil

	mu    sync.Mutex
	links []*Link           // guarded by mu
	local []*websocket.Conn // guarded by mu; the clients whose keepers run in this process
}

// A Link is the daemon's end of a control connection or a relay.
type Link struct {
	*websocket.Conn
	hub      *Hub
	isKeeper bool
	stage    notice // the last that was announced; used only by Drain
	repeated chan notice
	released chan struct{}
}

// Link registers a connection, which comes from a keeper or straight from a client. The caller must release the link.
func (h *Hub) Link(conn *websocket.Conn, isKeeper bool) *Link {
	l := &Link{Conn: conn, hub: h, isKeeper: isKeeper, repeated: make(chan notice, 1), released: make(chan struct{})}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.links = append(h.links, l)
	return l
}

// Release closes the connection.
func (l *Link) Release() {
	_ = l.CloseNow() // The connection may be closed already.
	close(l.released)
	l.hub.mu.Lock()
	defer l.hub.mu.Unlock()
	l.hub.links = slices.DeleteFunc(l.hub.links, func(other *Link) bool { return other == l })
}

// Reader returns the next message that is not a notice.
func (l *Link) Reader(ctx context.Context) (websocket.MessageType, io.Reader, error) {
	for {
		kind, message, err := l.Conn.Reader(ctx)
		if err != nil || kind != websocket.MessageBinary || !l.isKeeper {
			return kind, message, err
		}
		got := readNotice(message)
		if got == goodbye {
			return kind, nil, io.EOF
		}
		select {
		case l.repeated <- got:
		default:
		}
	}
}

// CloseOnShutdown closes the connection when ctx ends. After a drain, the status tells a keeper to rejoin.
func (l *Link) CloseOnShutdown(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		status := websocket.StatusGoingAway
		if l.isKeeper && l.hub.Leaving() {
			status = websocket.StatusServiceRestart
		}
		_ = l.Close(status, shuttingDown) // This does nothing if the other side has left.
	})
}

const shuttingDown = "langbox is shutting down"

// Drain returns once the keepers have no call in flight, and hold further messages for the next daemon.
func (h *Hub) Drain() {
	h.announce(awaitCalls, callTimeout)
	h.announce(holdCommands, callTimeout)
	h.leaving.Store(true)
	h.announce(holdAll, holdAllTimeout)
}

// Leaving reports whether a keeper that comes now must wait for the next daemon.
func (h *Hub) Leaving() bool { return h.leaving.Load() }

// Resume lets keepers join again.
func (h *Hub) Resume() { h.leaving.Store(false) }

// announce waits until each keeper has repeated a stage, also a keeper that has joined meanwhile.
func (h *Hub) announce(stage notice, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	for ctx.Err() == nil {
		h.mu.Lock()
		links := slices.DeleteFunc(slices.Clone(h.links), func(l *Link) bool { return !l.isKeeper || l.stage >= stage })
		h.mu.Unlock()
		if len(links) == 0 {
			return
		}
		var waiting sync.WaitGroup
		for _, l := range links {
			l.stage = stage
			waiting.Go(func() { l.await(ctx, stage) })
		}
		waiting.Wait()
	}
}

func (l *Link) await(ctx context.Context, stage notice) {
	l.closeIfStalled(func(ctx context.Context) error { return stage.send(ctx, l.Conn) })
	for {
		select {
		case <-time.After(time.Second):
			l.closeIfStalled(l.Ping)
		case repeated := <-l.repeated:
			if repeated == stage {
				return
			}
		case <-l.released:
			return
		case <-ctx.Done():
			if stage == holdAll {
				_ = l.CloseNow() // Messages may be lost, so the keeper must take this for a crash.
			}
			return
		}
	}
}

// closeIfStalled keeps a client that reads nothing from delaying a restart. A closed link gets released.
func (l *Link) closeIfStalled(probe func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), holdAllTimeout)
	defer cancel()
	if probe(ctx) != nil {
		_ = l.CloseNow() // The link may be closed already.
	}
}

// Close disconnects the clients that cannot wait for the next daemon, and gives all close frames time to go out.
func (h *Hub) Close() {
	h.starting.Lock()
	defer h.starting.Unlock()
	if h.process != nil {
		_ = h.process.Close() // The process ends with its last client.
	}

	h.mu.Lock()
	for _, client := range h.local {
		go client.Close(websocket.StatusGoingAway, shuttingDown) //nolint:errcheck // the client may have gone
	}
	h.mu.Unlock()
	proc.Await(CloseTimeout, func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		return len(h.links)+len(h.local) == 0
	})
}
