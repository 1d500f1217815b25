package e2b

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"langbox/internal/expect"
)

func framed(flag byte, body string) string {
	return string([]byte{flag, 0, 0, 0, byte(len(body))}) + body
}

func describeStream(r io.Reader) (text string) {
	for {
		news, err := readEvent(r)
		if err != nil {
			return text + err.Error()
		}
		text += fmt.Sprintf("%v %s %v; ", news.Start, news.Data.Stdout, news.End)
	}
}

func FuzzStream(f *testing.F) {
	for stream, want := range map[string]string{
		framed(0, `{"event":{"start":{"pid":33}}}`) + framed(0, `{"event":{"data":{"stdout":"aGk="}}}`) +
			framed(0, `{"event":{"keepalive":{}}}`) +
			framed(0, `{"event":{"end":{"exited":true}}}`) +
			framed(2, `{}`): "&{33}  <nil>; <nil> hi <nil>; <nil>  <nil>; <nil>  &{0}; EOF",
		framed(2, `{"error":{"code":"not_found","message":"a\nb"}}`): "envd: not_found: a b",
		framed(0, `{}`)[:6]:    "the connection failed: unexpected EOF",
		"":                     "the connection failed: EOF",
		"\x00\xff\xff\xff\xff": errMalformed.Error(),
		"<html>":               errMalformed.Error(),
	} {
		expect.Equal(f, stream, describeStream(strings.NewReader(stream)), want)
		f.Add(stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		expect.Equal(t, "read byte by byte", describeStream(iotest.OneByteReader(strings.NewReader(stream))),
			describeStream(strings.NewReader(stream)))
	})
}

func FuzzTrailer(f *testing.F) {
	f.Add("out\xffTOK\xff", uint8(137), uint8(0))
	f.Add("", uint8(0), uint8(6))
	f.Fuzz(func(t *testing.T, output string, status, chunkSize uint8) {
		const mark = "\xffTOKEN"
		if strings.Contains(output, mark) {
			return
		}
		scanner, got := trailer{mark: []byte(mark)}, ""
		for chunk := range slices.Chunk(fmt.Appendf(nil, "%s%s%03dlater", output, mark, status), int(chunkSize)+1) {
			got += string(scanner.scan(chunk))
		}
		expect.Equal(t, "output and status", []any{got, scanner.found, scanner.status}, []any{output, true, int(status)})
	})
}
