// Package jsonscan reads short top-level values from a stream of one JSON object, in constant memory. With it, a message
// that is too large to keep can still be answered by its id. It does not validate the JSON.
package jsonscan

import "bytes"

const maxValue = 512

// A Value is the text of a top-level string, number or literal.
type Value struct {
	Text   []byte // nil if absent, not a scalar, or too long
	Offset int    // of Text in the stream
}

// A Scanner is an [io.Writer] that never fails.
type Scanner struct {
	keys   []string
	values []Value

	offset   int
	depth    int
	inString bool
	escaped  bool
	inValue  bool // between a top-level colon and the comma that follows
	ended    bool
	token    []byte // the top-level key or value being read
	start    int
	wanted   int // index in keys of the value being read, or -1
}

// New returns a scanner for the given keys. Keys are compared byte for byte, without decoding escapes.
func New(keys ...string) *Scanner {
	s := &Scanner{keys: keys, values: make([]Value, len(keys))}
	s.Reset()
	return s
}

// Reset readies the scanner for another object.
func (s *Scanner) Reset() {
	clear(s.values)
	*s = Scanner{keys: s.keys, values: s.values, token: s.token[:0], wanted: -1}
}

// Value returns what has been seen for the i'th key.
func (s *Scanner) Value(i int) Value { return s.values[i] }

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
	s.offset += len(p)
	return len(p), nil
}

func (s *Scanner) keep(c byte, at int) {
	if s.depth > 1 || len(s.token) > maxValue {
		return
	}
	if len(s.token) == 0 {
		s.start = s.offset + at
	}
	s.token = append(s.token, c)
}

func (s *Scanner) endToken() {
	token := s.token
	s.token = s.token[:0]
	if s.inValue {
		if s.wanted >= 0 && len(token) > 0 && len(token) <= maxValue {
			s.values[s.wanted] = Value{bytes.Clone(token), s.start}
		}
		return
	}
	s.wanted = -1
	for i, key := range s.keys {
		if len(token) == len(key)+2 && string(token[1:len(token)-1]) == key {
			s.wanted = i
		}
	}
}
