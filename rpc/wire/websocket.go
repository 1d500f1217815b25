package wire

import (
	"context"
	"errors"
	"io"

	"github.com/coder/websocket"

	"langbox/internal/jsonscan"
)

// WebSocket returns a transport with one message in each text message.
func WebSocket(conn *websocket.Conn) Transport {
	conn.SetReadLimit(-1) // The library's own limit would close the connection.
	return webSocket{conn}
}

type webSocket struct{ conn *websocket.Conn }

func (w webSocket) Read(ctx context.Context) ([]byte, error) {
	_, reader, err := w.conn.Reader(ctx)
	if err != nil {
		return nil, err
	}
	var message collector
	if _, err := message.ReadFrom(reader); err != nil {
		return nil, err
	}
	return message.result()
}

func (w webSocket) Write(ctx context.Context, message []byte) error {
	return w.conn.Write(ctx, websocket.MessageText, message)
}

func (w webSocket) Stream(ctx context.Context, message *io.SectionReader) error {
	frames, err := w.conn.Writer(ctx, websocket.MessageText)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(frames, message, make([]byte, maxWaiting))
	return errors.Join(err, frames.Close())
}

// A collector gathers a message. Past the limit, it keeps only the seq_id to answer.
type collector struct {
	size    int
	bytes   []byte
	scanner *jsonscan.Scanner // set once the limit is passed
}

func (c *collector) add(piece []byte) {
	if c.size += len(piece); c.size <= MaxMessage {
		c.bytes = append(c.bytes, piece...)
		return
	}
	if c.scanner == nil {
		c.scanner = jsonscan.New("seq_id")
		_, _ = c.scanner.Write(c.bytes)
		c.bytes = nil
	}
	_, _ = c.scanner.Write(piece)
}

func (c *collector) ReadFrom(reader io.Reader) (int64, error) {
	piece := make([]byte, 2048)
	for {
		n, err := reader.Read(piece)
		c.add(piece[:n])
		if err == io.EOF { //nolint:errorlint // the library wraps the EOF of a cut connection
			return int64(c.size), nil
		}
		if err != nil {
			return int64(c.size), err
		}
	}
}

func (c *collector) result() ([]byte, error) {
	if c.scanner != nil {
		return nil, &OversizedError{SeqID: c.scanner.Value(0).Text}
	}
	return c.bytes, nil
}
