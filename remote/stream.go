package remote

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// A Connect stream is a row of envelopes: a flag byte, a big-endian length, and JSON.
const (
	headerSize  = 5
	messageFlag = 0x00
	lastFlag    = 0x02
	maxEnvelope = 4 << 20 // an error can echo a whole command line
)

func envelope(message any) []byte {
	body, _ := json.Marshal(message) // our own types
	return append(binary.BigEndian.AppendUint32([]byte{messageFlag}, uint32(len(body))), body...)
}

// An event is news of a process. A keepalive is the zero value.
type event struct {
	Start *struct{ PID int }
	Data  struct{ Stdout, Stderr []byte }
	End   *struct{ ExitCode int }
}

// An rpcError is how envd refuses a stream, which has status 200 all the same.
type rpcError struct{ Code, Message string }

func (e *rpcError) Error() string { return "envd: " + printable(e.Code+": "+e.Message) }

var errGarbled = errors.New("envd sent something that is not a Connect stream")

// readEvent returns [io.EOF] at a stream's orderly end, and an errBroken at any other.
func readEvent(r io.Reader) (event, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return event{}, cutShort(err)
	}
	flag, size := header[0], binary.BigEndian.Uint32(header[1:])
	if flag != messageFlag && flag != lastFlag || size > maxEnvelope {
		return event{}, errGarbled
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return event{}, cutShort(err)
	}
	var message struct {
		Event event
		Error *rpcError
	}
	switch err := json.Unmarshal(body, &message); {
	case err != nil:
		return event{}, errGarbled
	case flag == messageFlag:
		return message.Event, nil
	case message.Error != nil:
		return event{}, message.Error
	default:
		return event{}, io.EOF
	}
}

// cutShort keeps an [io.EOF] from passing for the orderly end.
func cutShort(err error) error { return fmt.Errorf("%w: %s", errBroken, err.Error()) }
