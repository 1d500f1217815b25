package secrets

import (
	"bytes"
	"encoding/base64"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"langbox/box"
	"langbox/internal/expect"
)

func TestAValueIsReadAsAPersonWroteIt(t *testing.T) {
	secret := Secret{File: t.TempDir() + "/key"}
	for content, want := range map[string]string{
		"the-value\n": "the-value", "\ufeff the-value\r\n": "the-value", "\xff\xfet\x00h\x00e\x00-\x00v\x00a\x00l\x00u\x00e\x00": "the-value",
		"": "", "short": "", "the-value\nX-Other: 1": "", "the-value\x00": "", strings.Repeat("x", maxValue+1): "",
	} {
		expect.NoError(t, os.WriteFile(secret.File, []byte(content), 0o600))
		value, err := secret.Read()
		if expect.Equal(t, "the value", value, want); want == "" {
			expect.Equal(t, "the error", err.Error(), secret.File+" must hold one line of 8 to 8192 ASCII characters")
		}
	}
	secret.File += ".fifo"
	expect.NoError(t, syscall.Mkfifo(secret.File, 0o600))
	_, err := secret.Read()
	expect.Mentions(t, err, "not a regular file")
}

func TestASecretIsKeptToItsUsersAndWorkspaces(t *testing.T) {
	all := []Secret{
		{Env: "A", File: "both", Users: []int{1}, Workspaces: []string{"w"}},
		{Env: "A", File: "workspace", Workspaces: []string{"w"}},
		{Env: "B", File: "user", Users: []int{1}},
	}
	placeholders := map[string]bool{}
	files := func(uid int, workspace string) (files []string) {
		for _, grant := range Grants(all, "seed", uid, workspace, box.Server{}) {
			files, placeholders[grant.Placeholder] = append(files, grant.File), true
		}
		return files
	}
	expect.Equal(t, "both match", files(1, "w"), []string{"both", "user"})
	expect.Equal(t, "another user", files(2, "w"), []string{"workspace"})
	expect.Equal(t, "another workspace", files(1, ""), []string{"user"})
	expect.Equal(t, "neither matches", files(2, "x"), nil)
	expect.Equal(t, "distinct placeholders", len(placeholders), 4)
}

func TestASecretIsKeptToItsServers(t *testing.T) {
	all := []Secret{
		{Env: "A", File: "general"}, {Env: "A", File: "own", Servers: []string{"Weather"}},
		{Env: "A", File: "second", Servers: []string{"weather"}}, {Env: "B", File: "by id", Servers: []string{"7be0"}},
	}
	for server, want := range map[box.Server][]string{
		{}: {"general"}, {ID: "1", Name: "other"}: {"general"}, {ID: "7be0", Name: "weather"}: {"own", "by id"},
	} {
		var files []string
		for _, grant := range Grants(all, "seed", 1, "w", server) {
			files = append(files, grant.File)
		}
		expect.Equal(t, "the secrets of "+server.Name, files, want)
	}
}

func TestAStreamIsMaskedHoweverItIsCut(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	values := []string{"abababab", "ab/ab+a b", "babababa-longer"}
	m := newMask(values)
	words := append(slices.Clone(values), "a", "b", "ab", " ", "\n", "}")
	for range 2000 {
		var whole, got []byte
		for range random.IntN(12) {
			whole = append(whole, words[random.IntN(len(words))]...)
		}
		s := stream{mask: m}
		for piece := range slices.Chunk(whole, 1+random.IntN(20)) {
			got = append(got, s.next(piece, false)...)
		}
		got = append(got, s.next(nil, true)...)
		m.apply(whole, true)
		expect.Equal(t, "the stream", string(got), string(whole))
		if slices.ContainsFunc(values, func(value string) bool { return bytes.Contains(got, []byte(value)) }) {
			t.Fatalf("a value is left in %q", got)
		}
	}
}

func TestEncodedValuesAreMasked(t *testing.T) {
	const value = `k3y/"with+odd=bytes`
	m := newMask([]string{value})
	texts := []string{`k3y%2F%22with%2Bodd%3Dbytes`, `k3y/\"with+odd=bytes`, `k3y\/\"with+odd=bytes`}
	texts = append(texts, strings.ToUpper(value))
	for _, user := range []string{"", "a:", "ab:", "abc:"} {
		texts = append(texts, base64.StdEncoding.EncodeToString([]byte(user+value)))
	}
	for _, text := range texts {
		data := []byte(text)
		if m.apply(data, false); bytes.Count(data, []byte("*")) < len(value) {
			t.Errorf("%s became %s", text, data)
		}
	}
}

func TestWhatAStreamHoldsBackTellsNothingOfTheValue(t *testing.T) {
	m := newMask([]string{"secret-value"})
	for _, guess := range []string{"s", "x", "secr", "xxxx"} {
		expect.Equal(t, "what is sent of "+guess, string((&stream{mask: m}).next([]byte("> "+guess), false)), "> ")
	}
	expect.Equal(t, "an event", string((&stream{mask: m}).next([]byte("data: s\n\n"), false)), "data: s\n\n")
}

const longValue = "Key-0123456789/abcdefghijklmnopqrstuvwxyz+ABCDEFGHIJ"

func readSocket(value string, frames ...[]byte) ([]byte, error) {
	return io.ReadAll(newWebSocket(struct {
		io.Reader
		io.WriteCloser
	}{Reader: bytes.NewReader(slices.Concat(frames...))}, newMask([]string{value})))
}

func TestNoEndShowsMoreThanTheStartOfAValue(t *testing.T) {
	const text, closing = 1, finBit | 8
	m := newMask([]string{longValue})
	for _, form := range m.forms {
		for size := firstStep; size < len(form); size++ {
			echo, masked := []byte("key="+string(form[:size])), []byte("key="+strings.Repeat("*", size))
			got, err := io.ReadAll(m.reader(iotest.OneByteReader(bytes.NewReader(echo))))
			expect.NoError(t, err)
			expect.Equal(t, "a body that ends", string(got), string(masked))

			got, _ = io.ReadAll(m.reader(io.MultiReader(bytes.NewReader(echo), iotest.ErrReader(io.ErrUnexpectedEOF))))
			expect.Equal(t, "a body that breaks off", string(got), "key="[:min(len(got), len("key="))])

			header := http.Header{"Echo": {string(echo)}}
			m.header(header)
			expect.Equal(t, "a header", header.Get("Echo"), string(masked))

			for _, first := range []byte{finBit | text, closing} {
				got, _ = readSocket(longValue, frame(first, echo))
				expect.Equal(t, "a last frame", got, frame(first, masked))
				got, _ = readSocket(longValue, frame(first, append(echo, '.'))[:2+len(echo)])
				expect.Equal(t, "the bytes of a frame that breaks off", len(got), 0)
			}
			got, _ = readSocket(longValue, frame(text, echo), frame(closing, nil))
			expect.Equal(t, "a message that is never finished", bytes.Contains(got, form[:1]), false)
		}
	}
}

func TestAValueIsMaskedAcrossMessages(t *testing.T) {
	const message = finBit | 1
	shown := longValue[:firstStep-1] + strings.Repeat("*", len(longValue)-firstStep+1)
	var sent, want []byte
	for i := range longValue {
		sent = append(sent, frame(message, []byte{longValue[i]})...)
		want = append(want, frame(message, []byte{shown[i]})...)
	}
	got, err := readSocket(longValue, sent)
	expect.NoError(t, err)
	expect.Equal(t, "the messages", string(got), string(want))
}

func TestAMaskedEndConfirmsNoSingleCharacter(t *testing.T) {
	m := newMask([]string{longValue})
	isMasked := func(text string) bool {
		data := []byte(text)
		m.apply(data, true)
		return string(data) != text
	}
	var confirmed []int
	for size := 1; size <= len(longValue); size++ {
		if isMasked(longValue[:size]) != isMasked(longValue[:size-1]+"_") {
			confirmed = append(confirmed, size)
		}
	}
	expect.Equal(t, "the lengths at which a guess can be tested", confirmed, []int{8, 24, 40, len(longValue)})
	expect.Equal(t, "another key of the same kind is masked", isMasked(longValue[:12]+strings.Repeat("z", 30)), false)
}

func TestAValueIsMaskedAcrossTheFramesOfAMessage(t *testing.T) {
	const text, ping = 1, finBit | 9
	read := func(frames ...[]byte) ([]byte, error) { return readSocket("secret-value", frames...) }
	got, err := read(frame(text, []byte("secret-")), frame(ping, []byte("secret-value")), frame(0, []byte("value s")), frame(finBit, nil), frame(finBit|text, nil))
	expect.NoError(t, err)
	expect.Equal(t, "the frames", got, slices.Concat(
		frame(ping, []byte("************")), frame(text, []byte("************ ")), frame(finBit, []byte("s")), frame(finBit|text, nil)))

	got, err = read(frame(finBit|0x40|text, []byte("compressed")))
	expect.Equal(t, "what a compressed frame gives", len(got), 0)
	expect.Mentions(t, err, "compressed")
}
