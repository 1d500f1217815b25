package jsonscan

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"

	"langbox/internal/expect"
)

func randomValue(r *rand.Rand, depth int) any {
	texts := []string{"", "id", `"id":1,`, `\`, `\"`, "}]", "汉\n"}
	switch kind := r.IntN(6); {
	case kind == 0 && depth > 0:
		return randomObject(r, depth-1)
	case kind == 1 && depth > 0:
		return []any{randomValue(r, depth-1), randomValue(r, depth-1)}
	case kind == 2:
		return r.IntN(2000) - 1000
	case kind == 3:
		return nil
	}
	return texts[r.IntN(len(texts))]
}

func randomObject(r *rand.Rand, depth int) map[string]any {
	object := map[string]any{}
	for range r.IntN(5) {
		object[[]string{"a", "id", "ids", `"id"`, "z"}[r.IntN(5)]] = randomValue(r, depth)
	}
	return object
}

func TestAgreesWithTheStandardDecoder(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		text, err := json.MarshalIndent(randomObject(r, 3), "", strings.Repeat(" ", r.IntN(2)))
		expect.NoError(t, err)
		var decoded map[string]json.RawMessage
		expect.NoError(t, json.Unmarshal(text, &decoded))
		want := string(decoded["id"])
		if strings.HasPrefix(want, "{") || strings.HasPrefix(want, "[") {
			want = ""
		}
		scanner := New(0, "z", "id")
		for rest := text; len(rest) > 0; {
			n := 1 + r.IntN(len(rest))
			_, _ = scanner.Write(rest[:n])
			rest = rest[n:]
		}
		got := scanner.Value("id")
		if string(got.Text) != want || !strings.HasPrefix(string(text[got.Offset:]), want) {
			t.Fatalf("in %s: found %q at %d, want %q", text, got.Text, got.Offset, want)
		}
	}
}

func TestWhatIsNotAShortTopLevelValueIsAbsent(t *testing.T) {
	for _, text := range []string{`[{"id":1}]`, `log: {"id":1}`, `{"id":"` + strings.Repeat("x", maxValue) + `"}`} {
		scanner := New(0, "id")
		_, _ = scanner.Write([]byte(text))
		expect.Equal(t, text, scanner.Value("id").Text, nil)
	}
}
