package jsonscan

import (
	"testing"

	"langbox/internal/expect"
)

func TestEntriesAreCountedExactly(t *testing.T) {
	for text, entries := range map[string]int{
		`[0]`:                               1,
		`{"a": [], "b": { }}`:               2,
		`[[[[1]]]]`:                         4,
		`{"a": ",[{\",[{\\", "b": [1, {}]}`: 4,
		`["cut short\`:                      1,
	} {
		expect.NoError(t, CheckEntries([]byte(text), entries))
		expect.Mentions(t, CheckEntries([]byte(text), entries-1), "entries together")
	}
	expect.Mentions(t, CheckEntries([]byte(`{"spec": {"args": [{"a": "b"}, {"a": "b"}]}}`), 5), `"args"`)
}
