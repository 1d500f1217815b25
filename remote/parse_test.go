package remote

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"langbox/box"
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
		framed(0, `{"event":{"start":{"pid":33}}}`) + framed(0, `{"event":{"data":{"stdout":"aGk="}}}`) + framed(0, `{"event":{"keepalive":{}}}`) +
			framed(0, `{"event":{"end":{"exited":true}}}`) + framed(2, `{}`): "&{33}  <nil>; <nil> hi <nil>; <nil>  <nil>; <nil>  &{0}; EOF",
		framed(2, `{"error":{"code":"not_found","message":"a\nb"}}`): "envd: not_found: a b",
		framed(0, `{}`)[:6]:    "the connection to E2B failed: unexpected EOF",
		"":                     "the connection to E2B failed: EOF",
		"\x00\xff\xff\xff\xff": errMalformed.Error(),
		"<html>":               errMalformed.Error(),
	} {
		expect.Equal(f, stream, describeStream(strings.NewReader(stream)), want)
		f.Add(stream)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		expect.Equal(t, "read byte by byte", describeStream(iotest.OneByteReader(strings.NewReader(stream))), describeStream(strings.NewReader(stream)))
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

// listed writes a listing of entries that are each a kind, a space and a name.
func listed(entries ...string) (text string) {
	for _, entry := range entries {
		text += fmt.Sprintf("1 %c 4777 1 1.5 2.5 %s\x00", entry[0], entry[2:])
	}
	return text
}

// archived takes its entries as listed does.
func archived(entries ...string) []byte {
	var buffer bytes.Buffer
	archive := tar.NewWriter(&buffer)
	for _, entry := range entries {
		typeflag := map[byte]byte{'f': tar.TypeReg, 'l': tar.TypeSymlink, 'h': tar.TypeLink, 'p': tar.TypeFifo}[entry[0]]
		_ = archive.WriteHeader(&tar.Header{Typeflag: typeflag, Name: entry[2:], Linkname: "../1", Mode: 0o4777})
	}
	_ = archive.Close()
	return buffer.Bytes()
}

func FuzzListing(f *testing.F) {
	f.Add(listed("d 0", "d 0/a", "f 0/a/b c", "l 0/l", "f 0/l/below", "p 0/p", "d 1", "f /abs", "d .", "f 0/.."))
	f.Add(listed("d 0", "d 0/a", "f 0/a/b"))
	f.Fuzz(func(t *testing.T, text string) {
		l, err := parseListing(strings.NewReader(text), []string{"0"})
		if err != nil {
			return
		}
		for name, s := range l.entries {
			if !filepath.IsLocal(name) || name != path.Clean(name) || !box.Within(name, "0") || s.size < 0 || s.size > maxFileSize {
				t.Errorf("it took %q as %+v", name, s)
			}
		}
	})
}

// FuzzPull has a sandbox answer what it likes. Mount 0 is writable, and its neighbour 1 is not.
func FuzzPull(f *testing.F) {
	f.Add(listed("d 0", "f 0/new", "d 0/d", "l 0/d/l"), archived("f 0/new", "l 0/d/l", "f 0/../1/kept", "f 1/kept", "f /x"))
	f.Add(listed("d 0", "d 0/out", "f 0/out/kept", "d 1", "f 1/new"), archived("f 0/out/kept", "f 1/new"))
	f.Add(listed("d 0", "d 0/l", "f 0/l/new", "l 0/l", "f 0/h", "f 0/p"), archived("l 0/l", "f 0/l/new", "h 0/h", "p 0/p"))
	f.Fuzz(func(t *testing.T, text string, archive []byte) {
		copies, err := parseListing(strings.NewReader(text), []string{"0"})
		if err != nil {
			return
		}
		dir := t.TempDir()
		expect.NoError(t, errors.Join(os.Mkdir(dir+"/0", 0o755), os.Mkdir(dir+"/1", 0o755), os.WriteFile(dir+"/1/kept", []byte("kept"), 0o644), os.Symlink("../1", dir+"/0/out")))
		m := newMirror(nil, nil, dir)
		defer m.close()
		for _, name := range []string{"0", "1"} {
			source, err := os.Open(filepath.Join(dir, name))
			expect.NoError(t, err)
			m.mounts = append(m.mounts, mount{source: source, readOnly: name == "1", user: box.CurrentUser()})
		}
		for name, s := range m.mounts.scan().entries {
			if box.Within(name, "0") {
				m.records[name] = record{s, s}
			}
		}
		_ = m.unpack(bytes.NewReader(archive), copies, m.applyListing(copies))
		m.report("from", nil, copies.skipped)

		var outside []string
		expect.NoError(t, filepath.Walk(dir, func(name string, info fs.FileInfo, err error) error {
			switch name = strings.TrimPrefix(name, dir); {
			case err != nil:
			case !box.Within(name, "/0"):
				outside = append(outside, name)
			case info.Mode().Type() != fs.ModeSymlink && info.Mode()&^(fs.ModeDir|0o755) != 0:
				t.Errorf("%q has mode %v", name, info.Mode())
			}
			return err
		}))
		kept, _ := os.ReadFile(dir + "/1/kept")
		expect.Equal(t, "outside the mount", append(outside, string(kept)), []string{"", "/1", "/1/kept", "kept"})
	})
}

func TestListingThatIsCutShortDeletesNothingUnseen(t *testing.T) {
	var text strings.Builder
	text.WriteString(listed("d 0", "d 0/d", "f 0/result"))
	for i := range maxEntries {
		text.WriteString(listed(fmt.Sprint("f 0/d/", i)))
	}
	l, err := parseListing(strings.NewReader(text.String()), []string{"0"})
	expect.NoError(t, err)
	expect.Equal(t, "entries, left out, and known to be gone",
		[]any{len(l.entries), len(l.skipped), l.lacks("0/gone"), l.lacks("0/d/unseen")}, []any{maxEntries, 1, true, false})
	_, err = parseListing(strings.NewReader(""), []string{"0"})
	expect.Equal(t, "an empty listing", err, errBadListing)
}
