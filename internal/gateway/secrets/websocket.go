package secrets

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

// The fields of a WebSocket frame's first two bytes, from RFC 6455.
const (
	finBit      = 0x80
	reservedBit = 0x70
	controlBit  = 0x08
	opcodeBits  = 0x0f
	maxShortLen = 125
	len16       = 126
	len64       = 127
)

// A webSocket masks the messages that a server sends. A value can span frames, so the messages get new frames.
type webSocket struct {
	from    *bufio.Reader
	message stream
	buffer  []byte
	opcode  byte   // for the next frame that is sent: the message's type, and then 0
	final   bool   // the frame that is being read ends its message
	left    uint64 // the unread bytes of that frame
}

func newWebSocket(conn io.ReadWriteCloser, m *mask) io.ReadWriteCloser {
	ws := &webSocket{from: bufio.NewReader(conn), message: stream{mask: m}, buffer: make([]byte, chunkSize)}
	return struct {
		io.Reader
		io.WriteCloser
	}{&pieceReader{next: ws.next}, conn}
}

// next returns the next frame for the sandbox, or nothing if more must be read first.
func (ws *webSocket) next() ([]byte, error) {
	if ws.left == 0 {
		first, size, err := ws.readHeader()
		if err != nil {
			return nil, err
		}
		if first&controlBit != 0 { // A control frame can come between the frames of a message.
			if _, err := io.ReadFull(ws.from, ws.buffer[:size]); err != nil {
				return nil, err
			}
			ws.message.apply(ws.buffer[:size], true)
			return frame(first, ws.buffer[:size]), nil
		}
		ws.opcode, ws.final, ws.left = ws.opcode|first&opcodeBits, first&finBit != 0, size
	}
	piece := ws.buffer[:min(ws.left, chunkSize)]
	if _, err := io.ReadFull(ws.from, piece); err != nil {
		return nil, err
	}
	ws.left -= uint64(len(piece))
	first, last := ws.opcode, ws.final && ws.left == 0
	if piece = ws.message.next(piece, last); last {
		first |= finBit
	} else if len(piece) == 0 {
		return nil, nil
	}
	ws.opcode = 0
	return frame(first, piece), nil
}

func (ws *webSocket) readHeader() (first byte, size uint64, err error) {
	var head [2]byte
	if _, err := io.ReadFull(ws.from, head[:]); err != nil {
		return 0, 0, err
	}
	switch first, size = head[0], uint64(head[1]); {
	case first&reservedBit != 0 || size > len64 || size > maxShortLen && first&controlBit != 0:
		err = errors.New("the server sent a compressed, masked or invalid frame")
	case size == len16:
		var short uint16
		err = binary.Read(ws.from, binary.BigEndian, &short)
		size = uint64(short)
	case size == len64:
		err = binary.Read(ws.from, binary.BigEndian, &size)
	}
	return first, size, err
}

func frame(first byte, payload []byte) []byte {
	header := []byte{first, byte(len(payload))}
	switch size := len(payload); {
	case size >= 1<<16:
		header = binary.BigEndian.AppendUint64([]byte{first, len64}, uint64(size))
	case size > maxShortLen:
		header = binary.BigEndian.AppendUint16([]byte{first, len16}, uint16(size))
	}
	return append(header, payload...)
}
