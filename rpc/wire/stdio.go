package wire

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	"langbox/internal/jsonscan"
)

const (
	// Escaping at most doubles the size of a piece, so a line stays below 64 KiB, the limit of LangBot's reader.
	pieceSize = 16 << 10
	maxPieces = 4096
)

// Stdio returns a transport with one message on each line. A long message is split into pieces.
// Read cannot be cancelled.
func Stdio(in io.Reader, out io.Writer) Transport {
	return &stdio{in: bufio.NewReaderSize(in, 64<<10), out: bufio.NewWriterSize(out, 64<<10)}
}

type stdio struct {
	in  *bufio.Reader
	out *bufio.Writer
}

type chunk struct {
	Type      string  `json:"type"`
	TotalSize *int    `json:"total_size,omitempty"`
	Data      *string `json:"data,omitempty"`
	Offset    *int    `json:"offset,omitempty"`
}

const (
	chunkStart = "chunk_start"
	chunkData  = "chunk_data"
	chunkEnd   = "chunk_end"
)

func (s *stdio) Read(context.Context) (*jsonscan.Scanner, error) {
	line, err := s.readLine()
	if err != nil {
		return nil, err
	}
	var start chunk
	if string(line.Value("type").Text) != `"`+chunkStart+`"` || json.Unmarshal(line.Bytes, &start) != nil {
		return line, nil //nolint:nilerr // The peer reports invalid JSON.
	}

	message := newScanner()
	for pieces := 0; pieces <= maxPieces || message.Size > MaxMessage; pieces++ {
		var next chunk
		if line, err = s.readLine(); err == nil {
			err = json.Unmarshal(line.Bytes, &next)
		}
		switch {
		case err != nil:
			return nil, fmt.Errorf("in a chunked message: %v", err) //nolint:errorlint // an EOF here is not a clean end
		case next.Type == chunkEnd && start.TotalSize != nil && *start.TotalSize == message.Size:
			return message, nil
		case next.Type != chunkData || next.Data == nil || next.Offset == nil || *next.Offset != message.Size:
			return nil, errors.New("a chunked message has a wrong offset or size")
		}
		_, _ = io.WriteString(message, *next.Data)
	}
	return nil, fmt.Errorf("a chunked message has more than %d pieces", maxPieces)
}

// readLine returns the next line that is not blank.
func (s *stdio) readLine() (*jsonscan.Scanner, error) {
	line := newScanner()
	for {
		piece, err := s.in.ReadSlice('\n')
		_, _ = line.Write(bytes.TrimSuffix(piece, []byte("\n")))
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case line.Size > MaxMessage || len(bytes.TrimSpace(line.Bytes)) > 0:
			return line, nil
		case err != nil:
			return nil, err
		default:
			line = newScanner()
		}
	}
}

func (s *stdio) Write(ctx context.Context, message []byte) error {
	if len(message) > pieceSize {
		return s.Stream(ctx, bytes.NewReader(message), len(message))
	}
	_, _ = s.out.Write(message) // The buffer keeps the first error of a write, and Flush returns it.
	_ = s.out.WriteByte('\n')
	return s.out.Flush()
}

func (s *stdio) Stream(_ context.Context, message io.Reader, size int) error {
	lines := json.NewEncoder(s.out)
	lines.SetEscapeHTML(false)
	_ = lines.Encode(chunk{Type: chunkStart, TotalSize: &size})

	reader := bufio.NewReaderSize(message, pieceSize+1)
	for offset := 0; offset < size; {
		// The last byte shows whether a piece would end inside a character.
		ahead, err := reader.Peek(min(pieceSize+1, size-offset))
		if err != nil {
			return err
		}
		end := min(pieceSize, len(ahead))
		for back := 1; back < utf8.UTFMax && end < len(ahead) && !utf8.RuneStart(ahead[end]); back++ {
			end--
		}
		_ = lines.Encode(chunk{Type: chunkData, Data: new(string(ahead[:end])), Offset: &offset})
		_, _ = reader.Discard(end) // Discarding buffered bytes cannot fail.
		offset += end
	}
	_ = lines.Encode(chunk{Type: chunkEnd})
	return s.out.Flush()
}
