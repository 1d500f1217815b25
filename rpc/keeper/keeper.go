// Package keeper holds a client's connection open from one daemon to the next. A keeper passes whole messages between
// the client and the daemon, so the end of a daemon cannot tear a message. It never sends a request twice.
//
// The bridge is the keeper of LangBot's pipes. The keepers of LangBot's WebSockets run in a process of their own.
// A keeper reaches the daemon by a WebSocket on a unix socket, whose binary messages are a [notice] each.
package keeper

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/coder/websocket"

	"langbox/internal/jsonscan"
	"langbox/internal/proc"
	"langbox/internal/statedir"
	"langbox/rpc/wire"
)

const (
	joinInterval = 50 * time.Millisecond

	// The limits on the messages that wait for the next daemon.
	maxHeld      = 1024
	maxHeldBytes = 64 << 20
)

// ErrAway reports that no daemon can be joined yet.
var ErrAway = errors.New("the daemon is away")

// A Keeper holds one connection. Set its fields before Serve.
type Keeper struct {
	Client   wire.Transport
	Protocol *Protocol
	SpillDir string // where a long message waits for the client; may be empty

	// Join connects to the daemon. It is called again while its error is [ErrAway]. With again, an earlier daemon
	// has served the client.
	Join func(ctx context.Context, again bool) (*websocket.Conn, error)

	calls   callTable
	writing sync.Mutex // held while a message is written to the client

	sending   sync.Mutex      // guards the rest, and is held while a message is written to the daemon
	daemon    *websocket.Conn // nil while no daemon takes messages
	stage     notice          // how far that daemon is with its drain
	held      []*jsonscan.Scanner
	heldBytes int
	lastChunk time.Time // of an upload
}

// Serve returns when ctx ends, when the client has left, or when no daemon serves the client any longer.
func (k *Keeper) Serve(ctx context.Context) error {
	present, clientLeft := context.WithCancelCause(ctx)
	defer clientLeft(nil)
	daemon, err := k.join(ctx, present, false)
	if err != nil {
		return err
	}
	k.daemon = daemon
	go k.readClient(context.WithoutCancel(ctx), clientLeft)

	for err == nil {
		err = k.readDaemon(ctx, daemon)
		_ = daemon.CloseNow()
		k.sending.Lock()
		k.daemon = nil
		k.sending.Unlock()

		status := websocket.CloseStatus(err)
		if crashed := status == -1; present.Err() == nil && (crashed || status == websocket.StatusServiceRestart) {
			daemon, err = k.rejoin(ctx, present, crashed)
		}
	}
	if present.Err() != nil {
		if err = context.Cause(present); ctx.Err() != nil || errors.Is(err, io.EOF) {
			return nil
		}
	}
	return err
}

// join waits for a daemon for as long as sandboxes do, and while the client is present.
func (k *Keeper) join(ctx, present context.Context, again bool) (*websocket.Conn, error) {
	for deadline := time.Now().Add(statedir.TakeoverTimeout); ; {
		daemon, err := k.Join(ctx, again)
		if err == nil {
			daemon.SetReadLimit(wire.MaxMessage)
			if err = k.calls.repeatInit(ctx, daemon); err != nil {
				_ = daemon.CloseNow()
			}
		}
		if !errors.Is(err, ErrAway) || time.Now().After(deadline) || !proc.Sleep(present, joinInterval) {
			return daemon, err
		}
	}
}

// rejoin fails the calls that were lost with the last daemon, and gives the next daemon the messages that were held.
func (k *Keeper) rejoin(ctx, present context.Context, crashed bool) (*websocket.Conn, error) {
	inFlight := k.calls.list()
	failAll := func() {
		for _, c := range inFlight {
			if k.calls.fail(c) {
				k.write(ctx, k.Protocol.failure(c.id, interrupted))
			}
		}
	}
	if k.Protocol.grace == 0 {
		failAll()
	}

	daemon, err := k.join(ctx, present, true)
	if err != nil {
		return nil, err
	}
	if crashed {
		time.AfterFunc(k.Protocol.grace, failAll)
	}

	k.sending.Lock()
	go func() { // The daemon may not read on until its replies are read.
		defer k.sending.Unlock()
		held := k.held
		k.daemon, k.stage, k.held, k.heldBytes = daemon, 0, nil, 0
		for _, message := range held {
			k.sendLocked(ctx, message)
		}
	}()
	return daemon, nil
}

func (k *Keeper) readClient(ctx context.Context, left context.CancelCauseFunc) {
	for {
		message, err := k.Client.Read(ctx)
		k.sending.Lock()
		if err != nil {
			defer k.sending.Unlock()
			left(err)
			if k.daemon != nil {
				_ = goodbye.send(ctx, k.daemon) // The daemon answers by closing the connection.
			}
			return
		}
		k.takeLocked(ctx, message)
		k.sending.Unlock()
	}
}

// takeLocked sends, holds or answers a message of the client.
func (k *Keeper) takeLocked(ctx context.Context, message *jsonscan.Scanner) {
	id, method := k.Protocol.head(message)
	if cancelled := cancelledBy(method, message.Bytes); cancelled != nil {
		k.forgetLocked(cancelled)
	}
	isCommand := method == k.Protocol.command
	waits := k.daemon == nil || id != nil && method != "" && (k.stage == holdAll || k.stage == holdCommands && isCommand)

	switch {
	case message.Size > wire.MaxMessage:
		k.refuseLocked(ctx, message, oversized)
	case !waits:
		k.sendLocked(ctx, message)
	case method == actionPing && id != nil:
		k.write(ctx, pong(id))
	case len(k.held) == maxHeld || k.heldBytes+message.Size > maxHeldBytes:
		k.refuseLocked(ctx, message, heldTooMuch)
	default:
		k.held, k.heldBytes = append(k.held, message), k.heldBytes+message.Size
	}
}

func (k *Keeper) sendLocked(ctx context.Context, message *jsonscan.Scanner) {
	id, method := k.Protocol.head(message)
	if id != nil && method != "" {
		k.calls.open(id, method, message.Bytes)
	}
	if method == actionChunk {
		k.lastChunk = time.Now()
	}
	_ = k.daemon.Write(ctx, websocket.MessageText, message.Bytes) // Serve notices a broken connection when it reads.
}

// refuseLocked drops a message, and gives an error to the side that would wait for an answer.
func (k *Keeper) refuseLocked(ctx context.Context, message *jsonscan.Scanner, why problem) {
	switch id, method := k.Protocol.head(message); {
	case id == nil:
	case method != "":
		k.write(ctx, k.Protocol.failure(id, why))
	case k.daemon != nil:
		_ = k.daemon.Write(ctx, websocket.MessageText, k.Protocol.failure(id, why))
	}
}

// forgetLocked drops a request that the client has cancelled. Such a request gets no reply.
func (k *Keeper) forgetLocked(cancelled []byte) {
	k.calls.close(cancelled, false)
	k.held = slices.DeleteFunc(k.held, func(message *jsonscan.Scanner) bool {
		id, method := k.Protocol.head(message)
		return method != "" && bytes.Equal(id, cancelled)
	})
}

func (k *Keeper) readDaemon(ctx context.Context, daemon *websocket.Conn) error {
	for {
		kind, message, err := daemon.Reader(ctx)
		if err != nil {
			return err
		}
		if kind == websocket.MessageBinary {
			go k.drain(ctx, daemon, readNotice(message))
		} else if err := k.deliver(ctx, message); err != nil {
			return err
		}
	}
}

// deliver gives the client a message once all of it has come, unless it is a reply to a call that has failed.
func (k *Keeper) deliver(ctx context.Context, from io.Reader) error {
	message, head := wire.NewBuffer(k.SpillDir), wire.Scan(nil)
	defer message.Close()
	if _, err := io.CopyBuffer(io.MultiWriter(&message, head), from, make([]byte, 4096)); err != nil {
		return err
	}
	if id, method := k.Protocol.head(head); method != "" || k.calls.close(id, succeeded(head)) {
		k.writing.Lock()
		defer k.writing.Unlock()
		_ = wire.Send(context.WithoutCancel(ctx), k.Client, &message) // The reasons are those of write.
	}
	return nil
}

func (k *Keeper) write(ctx context.Context, message []byte) {
	k.writing.Lock()
	defer k.writing.Unlock()
	// Cancelling a write would tear the message. readClient notices a broken connection.
	_ = k.Client.Write(context.WithoutCancel(ctx), message)
}

// drain enters a stage, waits for the calls that are in flight then, and repeats the notice to the daemon.
func (k *Keeper) drain(ctx context.Context, daemon *websocket.Conn, stage notice) {
	k.sending.Lock()
	// An upload ends with its daemon, so the request that uses the upload must get through first.
	for stage == holdAll && k.daemon == daemon && time.Since(k.lastChunk) < uploadPause {
		k.sending.Unlock()
		time.Sleep(uploadPause / 10)
		k.sending.Lock()
	}
	if k.daemon == daemon {
		k.stage = stage
	}
	k.sending.Unlock()

	if stage != holdAll || k.Protocol.grace == 0 {
		for _, c := range k.calls.list() {
			proc.Wait(k.Protocol.patience-time.Since(c.sent), c.ended)
		}
	}

	k.sending.Lock()
	defer k.sending.Unlock()
	if stage == holdAll && k.daemon == daemon {
		k.daemon = nil
	}
	_ = stage.send(ctx, daemon) // The daemon may have stopped waiting.
}
