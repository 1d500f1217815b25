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
)

const (
	// Escaping at most doubles the size of a piece. A line therefore stays below 64 KiB, the limit of LangBot's reader.
	pieceSize = 16 << 10
	maxPieces = 4096
)

// Stdio returns a transport with one message on each line. A long message is split into pieces. Read cannot be cancelled.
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

func (s *stdio) Read(context.Context) ([]byte, error) {
	line, err := s.readLine()
	if err != nil {
		return nil, err
	}
	var start chunk
	if bytes.Contains(line, []byte(chunkStart)) {
		_ = json.Unmarshal(line, &start) // The peer reports invalid JSON.
	}
	if start.Type != chunkStart {
		return line, nil
	}
	var message collector
	for pieces := 0; pieces <= maxPieces || message.size > MaxMessage; pieces++ {
		var next chunk
		if line, err = s.readLine(); err == nil {
			err = json.Unmarshal(line, &next)
		}
		switch {
		case err != nil:
			return nil, fmt.Errorf("in a chunked message: %v", err) //nolint:errorlint // an oversized piece is final too
		case next.Type == chunkEnd && start.TotalSize != nil && *start.TotalSize == message.size:
			return message.result()
		case next.Type != chunkData || next.Data == nil || next.Offset == nil || *next.Offset != message.size:
			return nil, errors.New("a chunked message has a wrong offset or size")
		}
		message.add([]byte(*next.Data))
	}
	return nil, fmt.Errorf("a chunked message has more than %d pieces", maxPieces)
}

// readLine returns the next line that is not blank.
func (s *stdio) readLine() ([]byte, error) {
	var line collector
	for {
		piece, err := s.in.ReadSlice('\n')
		line.add(bytes.TrimSuffix(piece, []byte("\n")))
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case line.scanner != nil || len(bytes.TrimSpace(line.bytes)) > 0:
			return line.result()
		case err != nil:
			return nil, err
		default:
			line = collector{}
		}
	}
}

// The buffer keeps the first error of a write, and Flush returns it.
func (s *stdio) Write(ctx context.Context, message []byte) error {
	if len(message) > pieceSize {
		return s.Stream(ctx, io.NewSectionReader(bytes.NewReader(message), 0, int64(len(message))))
	}
	_, _ = s.out.Write(message)
	_ = s.out.WriteByte('\n')
	return s.out.Flush()
}

func (s *stdio) Stream(_ context.Context, message *io.SectionReader) error {
	lines := json.NewEncoder(s.out)
	lines.SetEscapeHTML(false)
	size := int(message.Size())
	_ = lines.Encode(chunk{Type: chunkStart, TotalSize: &size})

	buffer := make([]byte, pieceSize+1) // the last byte shows whether a piece would end inside a character
	for offset := 0; offset < size; {
		ahead := buffer[:min(len(buffer), size-offset)]
		if _, err := message.ReadAt(ahead, int64(offset)); err != nil {
			return err
		}
		end := min(pieceSize, len(ahead))
		for back := 1; back < utf8.UTFMax && end < len(ahead) && !utf8.RuneStart(ahead[end]); back++ {
			end--
		}
		_ = lines.Encode(chunk{Type: chunkData, Data: new(string(ahead[:end])), Offset: &offset})
		offset += end
	}
	_ = lines.Encode(chunk{Type: chunkEnd})
	return s.out.Flush()
}
