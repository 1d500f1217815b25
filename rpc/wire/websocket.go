package wire

import (
	"context"
	"errors"
	"io"

	"github.com/coder/websocket"

	"langbox/internal/jsonscan"
)

// A Conn is the part of a [websocket.Conn] that carries messages.
type Conn interface {
	SetReadLimit(n int64)
	Reader(ctx context.Context) (websocket.MessageType, io.Reader, error)
	Write(ctx context.Context, kind websocket.MessageType, message []byte) error
	Writer(ctx context.Context, kind websocket.MessageType) (io.WriteCloser, error)
}

// WebSocket returns a transport with one message in each text message.
func WebSocket(conn Conn) Transport {
	conn.SetReadLimit(-1) // The library's own limit would close the connection.
	return webSocket{conn}
}

type webSocket struct{ conn Conn }

func (w webSocket) Read(ctx context.Context) (*jsonscan.Scanner, error) {
	_, reader, err := w.conn.Reader(ctx)
	if err != nil {
		return nil, err
	}
	message := newScanner()
	_, err = io.CopyBuffer(message, reader, make([]byte, 2048)) // Most messages are short.
	return message, err
}

func (w webSocket) Write(ctx context.Context, message []byte) error {
	return w.conn.Write(ctx, websocket.MessageText, message)
}

func (w webSocket) Stream(ctx context.Context, message io.Reader, _ int) error {
	frames, err := w.conn.Writer(ctx, websocket.MessageText)
	if err != nil {
		return err
	}
	_, err = io.Copy(frames, message)
	return errors.Join(err, frames.Close())
}
