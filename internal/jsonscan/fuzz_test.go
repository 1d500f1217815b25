package jsonscan

import (
	"bytes"
	"encoding/json"
	"testing"

	"langbox/internal/expect"
)

// valuesOf returns what the standard decoder finds under a key of a valid object, spelt as it is here.
func valuesOf(text []byte, key string) (values []json.RawMessage) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return nil
	}
	for decoder.More() {
		name, _ := decoder.Token()
		plain := bytes.HasSuffix(text[:decoder.InputOffset()], []byte(`"`+key+`"`))
		var value json.RawMessage
		if decoder.Decode(&value) == nil && name == key && plain {
			values = append(values, value)
		}
	}
	return values
}

func FuzzScanner(f *testing.F) {
	for _, seed := range []string{`{"id":1}`, ` {"a":{"id":2},"id" : "x\"}" }`, `{"id":[1],"id":null}`, `{"\u0069d":1}`, `{"id":1 2,`, `[{"id":1}]`} {
		f.Add([]byte(seed), uint(5))
	}
	f.Fuzz(func(t *testing.T, text []byte, cut uint) {
		whole, pieces := New(0, "id"), New(0, "id")
		cut %= uint(len(text) + 1)
		_, _ = whole.Write(text)
		_, _ = pieces.Write(text[:cut])
		_, _ = pieces.Write(text[cut:])
		got := whole.Value("id")
		expect.Equal(t, "what is found in two pieces", pieces.Value("id"), got)
		if !json.Valid(text) {
			return
		}
		var want []byte
		for _, value := range valuesOf(text, "id") {
			if value[0] != '{' && value[0] != '[' && len(value) <= maxValue {
				want = value
			}
		}
		if !bytes.Equal(got.Text, want) || !bytes.HasPrefix(text[got.Offset:], want) {
			t.Errorf("found %q at %d, want %q", got.Text, got.Offset, want)
		}
	})
}
