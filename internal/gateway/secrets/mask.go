package secrets

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

const (
	chunkSize = 32 << 10

	// The end of a text is compared with a value in steps of these sizes. See [isCut].
	firstStep = 8
	laterStep = 16

	// tokenBytes are the bytes of most keys, and of their encoded forms.
	tokenBytes = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/=_-.~%\\"
)

// A mask overwrites values with as many asterisks, so that a response keeps its length.
type mask struct {
	forms   [][]byte
	longest int
	inForm  [256]bool // which bytes can be part of a form
}

func newMask(values []string) *mask {
	m := &mask{}
	for _, value := range values {
		for _, form := range formsOf(value) {
			m.forms, m.longest = append(m.forms, []byte(form)), max(m.longest, len(form))
		}
		for _, b := range []byte(tokenBytes + value) {
			m.inForm[b] = true
		}
	}
	return m
}

// formsOf returns a value as it is, in one case, and as it appears inside a URL, a JSON string and base64.
func formsOf(value string) []string {
	quoted, _ := json.Marshal(value) // A string always has an encoding.
	inJSON := string(quoted[1 : len(quoted)-1])
	inQuery, inPath := url.QueryEscape(value), url.PathEscape(value)
	forms := []string{
		value, strings.ToLower(value), strings.ToUpper(value), inQuery, inPath,
		url.QueryEscape(inQuery), url.QueryEscape(inPath), // A redirect can have the request's URL as a parameter.
		inJSON, strings.ReplaceAll(inJSON, "/", `\/`), strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(value),
	}
	for offset := range 3 {
		// These are the characters that depend on nothing but the value, if offset bytes of a group come before it.
		encoded := base64.StdEncoding.EncodeToString([]byte("  "[:offset] + value))
		forms = append(forms, encoded[(offset*8+5)/6:(offset+len(value))*8/6])
	}
	slices.Sort(forms)
	return slices.Compact(forms)
}

// apply masks data in place. If nothing follows the data, it also masks a form that the end has cut.
func (m *mask) apply(data []byte, last bool) {
	// Forms can overlap, so all are found before any is overwritten.
	var spans [][]byte
	for _, form := range m.forms {
		for rest := data; len(rest) > 0; rest = rest[1:] {
			i := bytes.Index(rest, form)
			if i < 0 {
				break
			}
			rest = rest[i:]
			spans = append(spans, rest[:len(form)])
		}
	}
	if last {
		spans = append(spans, data[m.findCut(data):])
	}
	for _, span := range spans {
		copy(span, strings.Repeat("*", len(span)))
	}
}

// lastWord returns where the end of data starts that could be an unfinished form, whatever the values are.
func (m *mask) lastWord(data []byte) int {
	start := len(data)
	for start > 0 && len(data)-start < m.longest-1 && m.inForm[data[start-1]] {
		start--
	}
	return start
}

// findCut returns the start of a form that the end of data has cut, or else the length of data.
func (m *mask) findCut(data []byte) int {
	for start := m.lastWord(data); start < len(data); start++ {
		if slices.ContainsFunc(m.forms, func(form []byte) bool { return isCut(data[start:], form) }) {
			return start
		}
	}
	return len(data)
}

// isCut reports whether text looks like the start of form. It compares only whole steps. If it compared each byte,
// a sandbox that can make a server send text could guess a value one character at a time, by watching what is masked.
func isCut(text, form []byte) bool {
	first := min(firstStep, len(form)/2)
	if len(text) < first || len(text) >= len(form) {
		return false
	}
	compared := len(text) - (len(text)-first)%laterStep
	return bytes.HasPrefix(form, text[:compared])
}

func (m *mask) header(header http.Header) {
	for name, texts := range header {
		for i, text := range texts {
			data := []byte(text)
			m.apply(data, true)
			texts[i] = string(data)
		}
		// A name has lost its case, and may be listed again in the header Trailer.
		lower := bytes.ToLower([]byte(name))
		if slices.ContainsFunc(m.forms, func(form []byte) bool { return bytes.Contains(lower, bytes.ToLower(form)) }) {
			delete(header, name)
		}
	}
}

// A stream masks data that arrives in pieces.
type stream struct {
	*mask
	buffer []byte
	recent []byte // the end of the data so far, not masked
	sent   int    // how many bytes of recent have been sent; a form may have begun in them
}

// next returns the masked data that can be sent, which is valid until the next call. Unless this is the last piece,
// it holds back the end, where a value may have begun. What it holds back does not depend on how much of a value
// matches. Otherwise a sandbox could guess a value as [isCut] says, by watching which characters are late.
func (s *stream) next(piece []byte, last bool) []byte {
	s.buffer = append(append(s.buffer[:0], s.recent...), piece...)
	data := s.buffer
	start, end := s.sent, len(data)
	if !last {
		end = max(start, s.lastWord(data))
	}
	s.sent = min(end, s.longest)
	s.recent = append(s.recent[:0], data[end-s.sent:]...)
	s.apply(data, last)
	return data[start:end]
}

// A pieceReader reads the pieces that a function returns.
type pieceReader struct {
	next  func() ([]byte, error)
	piece []byte
	err   error
}

func (r *pieceReader) Read(p []byte) (int, error) {
	for len(r.piece) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.piece, r.err = r.next()
	}
	n := copy(p, r.piece)
	r.piece = r.piece[n:]
	return n, nil
}

// reader masks a body. If the body breaks off, what was held back is dropped.
func (m *mask) reader(body io.Reader) io.Reader {
	s, buffer := stream{mask: m}, make([]byte, chunkSize)
	return &pieceReader{next: func() ([]byte, error) {
		n, err := body.Read(buffer)
		return s.next(buffer[:n], err == io.EOF), err //nolint:errorlint // a reader returns EOF itself
	}}
}
