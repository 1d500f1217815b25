package e2b

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"langbox/remote/internal/rest"
)

// A Connect stream is a sequence of envelopes: a flag byte, a big-endian length, and JSON.
const (
	headerSize  = 5
	messageFlag = 0x00
	lastFlag    = 0x02
	maxEnvelope = 4 << 20 // an error can echo a whole command line
)

func envelope(message any) []byte {
	body, _ := json.Marshal(message) // Our own types always marshal.
	return append(binary.BigEndian.AppendUint32([]byte{messageFlag}, uint32(len(body))), body...)
}

// An event is a message about a process. A keepalive is the zero value.
type event struct {
	Start *struct{ PID int }
	Data  struct{ Stdout, Stderr []byte }
	End   *struct{ ExitCode int }
}

// An rpcError is an error at the end of a stream. The HTTP status is still 200.
type rpcError struct{ Code, Message string }

func (e *rpcError) Error() string { return "envd: " + rest.Printable(e.Code+": "+e.Message) }

var errMalformed = errors.New("envd sent something that is not a Connect stream")

// readEvent returns [io.EOF] at a stream's normal end, and rest.ErrBroken if the connection fails.
func readEvent(r io.Reader) (event, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return event{}, truncated(err)
	}
	flag, size := header[0], binary.BigEndian.Uint32(header[1:])
	if flag != messageFlag && flag != lastFlag || size > maxEnvelope {
		return event{}, errMalformed
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return event{}, truncated(err)
	}
	var message struct {
		Event event
		Error *rpcError
	}
	switch err := json.Unmarshal(body, &message); {
	case err != nil:
		return event{}, errMalformed
	case flag == messageFlag:
		return message.Event, nil
	case message.Error != nil:
		return event{}, message.Error
	default:
		return event{}, io.EOF
	}
}

// truncated hides an [io.EOF], so that the error does not look like a stream's normal end.
func truncated(err error) error { return fmt.Errorf("%w: %s", rest.ErrBroken, err.Error()) }
