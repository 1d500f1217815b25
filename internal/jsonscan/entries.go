package jsonscan

import "fmt"

// CheckEntries refuses JSON whose lists and mappings have more than limit entries together, at any depth.
// Call it before decoding untrusted JSON: an entry of three bytes can take a hundred bytes once it is decoded.
func CheckEntries(data []byte, limit int) error {
	var text, field []byte // the latest string, and the key of the latest list or mapping
	var previous byte
	for i, entries := 0, 0; i < len(data); i++ {
		c := data[i]
		if c <= ' ' {
			continue
		}
		if previous == ',' || previous == '[' && c != ']' || previous == '{' && c != '}' {
			if entries++; entries > limit {
				return fmt.Errorf("lists and mappings may have %d entries together, and %.40q goes past that", limit, field)
			}
		}
		switch {
		case c == '"':
			start := i + 1
			for i++; i < len(data) && data[i] != '"'; i++ {
				if data[i] == '\\' {
					i++
				}
			}
			text = data[start:min(i, len(data))]
		case previous == ':' && (c == '[' || c == '{'):
			field = text
		}
		previous = c
	}
	return nil
}
