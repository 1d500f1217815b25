// Package jsonscan reads short top-level values from a stream of one JSON object, in bounded memory.
// A message that is too large to keep can so still be answered by its id. The JSON is not validated.
package jsonscan

import (
	"bytes"
	"slices"
)

const maxValue = 512

// A Value is the text of a top-level string, number or literal.
type Value struct {
	Text   []byte // nil if absent, not a scalar, or too long
	Offset int    // of Text in the stream
}

// A Scanner is an [io.Writer] that never fails.
type Scanner struct {
	Size  int    // of the stream so far
	Bytes []byte // the stream; nil once Size has passed the limit

	limit  int
	keys   []string
	values []Value // for each of keys

	depth    int
	inString bool
	escaped  bool
	inValue  bool // between a top-level colon and the comma that follows
	ended    bool
	token    []byte // the top-level key or value being read
	start    int    // the offset of token
	wanted   int    // the index in keys of the value being read, or -1
}

// New returns a scanner that keeps a stream of up to limit bytes, and the values of keys in a stream of any size.
// Keys are compared byte for byte, without decoding escapes.
func New(limit int, keys ...string) *Scanner {
	return &Scanner{limit: limit, keys: keys, values: make([]Value, len(keys)), wanted: -1}
}

// Value returns what has been seen for one of the scanner's keys.
func (s *Scanner) Value(key string) Value { return s.values[slices.Index(s.keys, key)] }

func (s *Scanner) Write(p []byte) (int, error) {
	for i := 0; i < len(p) && !s.ended; i++ {
		switch c := p[i]; {
		case s.inString:
			s.keep(c, i)
			s.inString = s.escaped || c != '"'
			s.escaped = !s.escaped && c == '\\'
		case c == ' ' || c == '\t' || c == '\r' || c == '\n':
		case s.depth == 0:
			s.depth, s.ended = 1, c != '{'
		case c == '{' || c == '[':
			s.depth++
		case s.depth > 1 && (c == '}' || c == ']'):
			s.depth--
		case s.depth == 1 && (c == ':' || c == ',' || c == '}'):
			s.endToken()
			s.inValue, s.ended = c == ':', c == '}'
		default:
			s.keep(c, i)
			s.inString = c == '"'
		}
	}

	if s.Size += len(p); s.Size <= s.limit {
		s.Bytes = append(s.Bytes, p...)
	} else {
		s.Bytes = nil
	}
	return len(p), nil
}

func (s *Scanner) keep(c byte, at int) {
	if s.depth > 1 || len(s.token) > maxValue {
		return
	}
	if len(s.token) == 0 {
		s.start = s.Size + at
	}
	s.token = append(s.token, c)
}

func (s *Scanner) endToken() {
	switch {
	case !s.inValue:
		s.wanted = slices.IndexFunc(s.keys, func(key string) bool { return string(s.token) == `"`+key+`"` })
	case s.wanted >= 0 && len(s.token) > 0 && len(s.token) <= maxValue:
		s.values[s.wanted] = Value{bytes.Clone(s.token), s.start}
	}
	s.token = s.token[:0]
}
