package mirror

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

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
			isInside := filepath.IsLocal(name) && name == path.Clean(name) && box.Within(name, "0")
			if !isInside || s.size < 0 || s.size > MaxFileSize {
				t.Errorf("it took %q as %+v", name, s)
			}
		}
	})
}

// FuzzPull has a sandbox answer what it likes. Mount 0 is writable, and its neighbour 1 is not.
func FuzzPull(f *testing.F) {
	f.Add(listed("d 0", "f 0/new", "d 0/d", "l 0/d/l"),
		archived("f 0/new", "l 0/d/l", "f 0/../1/kept", "f 1/kept", "f /x"))
	f.Add(listed("d 0", "d 0/out", "f 0/out/kept", "d 1", "f 1/new"), archived("f 0/out/kept", "f 1/new"))
	f.Add(listed("d 0", "d 0/l", "f 0/l/new", "l 0/l", "f 0/h", "f 0/p"), archived("l 0/l", "f 0/l/new", "h 0/h", "p 0/p"))
	f.Fuzz(func(t *testing.T, text string, archive []byte) {
		copies, err := parseListing(strings.NewReader(text), []string{"0"})
		if err != nil {
			return
		}
		dir := t.TempDir()
		expect.NoError(t, errors.Join(os.Mkdir(dir+"/0", 0o755), os.Mkdir(dir+"/1", 0o755),
			os.WriteFile(dir+"/1/kept", []byte("kept"), 0o644), os.Symlink("../1", dir+"/0/out")))
		m := &Mirror{scratch: dir, records: map[string]record{}}
		defer func() { m.mounts.close() }()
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
		p := m.newPull(copies)
		p.applyListing()
		_ = p.unpack(bytes.NewReader(archive))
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

func TestAFileThatIsReplacedAfterTheScanIsSkipped(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	source, err := os.Open(dir)
	expect.NoError(t, errors.Join(err, os.Mkdir(dir+"/parent", 0o755)))
	defer source.Close()
	m := &Mirror{mounts: mounts{{source: source, user: box.CurrentUser()}}}
	expect.NoError(t, os.WriteFile(outside+"/file", []byte("secret"), 0o644))
	for _, name := range []string{"fifo", "link", "parent/file"} {
		expect.NoError(t, os.WriteFile(dir+"/"+name, []byte("old"), 0o644))
	}
	host := m.mounts.scan()
	for _, name := range []string{"fifo", "link", "parent/file", "parent"} {
		expect.NoError(t, os.Remove(dir+"/"+name))
	}
	expect.NoError(t, os.Symlink(outside+"/file", dir+"/link"))
	expect.NoError(t, os.Symlink(outside, dir+"/parent"))
	expect.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o644))
	writer, err := os.OpenFile(dir+"/fifo", os.O_RDWR, 0) // While a writer is open, a read blocks.
	expect.NoError(t, err)
	defer writer.Close()

	expect.NoError(t, m.pack(io.Discard, host, []string{"0/fifo", "0/link", "0/parent/file"}))
	expect.Equal(t, "the number of skipped files", len(host.skipped), 3)
}

// unreadable is a pod that has one file of mode 0, which its agent leaves out of an archive.
type unreadable struct{ Copies }

func (unreadable) List(_ context.Context, _ string, _ []string, read func(io.Reader) error) error {
	return read(strings.NewReader(strings.Repeat("0", 64) + listed("d 0") + "1 f 0 1 1.5 2.5 0/locked\x00"))
}

func (unreadable) Fetch(_ context.Context, _ []string, read func(io.Reader) error) error {
	return read(bytes.NewReader(archived()))
}

func TestAFileThatTheSandboxCannotReadIsNamed(t *testing.T) {
	source, err := os.Open(t.TempDir())
	expect.NoError(t, err)
	defer source.Close()
	shape := &box.Shape{Dir: t.TempDir(), Owner: box.CurrentUser()}
	m, err := Open(shape, []box.Bind{{Source: source, Target: box.WorkspacePath}}, unreadable{}, 0)
	expect.NoError(t, err)
	defer m.Close()

	expect.NoError(t, m.Pull(t.Context()))
	expect.Mentions(t, fmt.Sprint(m.TakeNotes()), `"/workspace/locked" was not copied from the sandbox`)
}

// crowded is a sandbox that has the entries in text, and then too many more to list.
type crowded struct {
	text       string
	gone, sent []string
}

func (c *crowded) List(_ context.Context, _ string, _ []string, read func(io.Reader) error) error {
	return read(strings.NewReader(strings.Repeat("0", 64) + c.text + strings.Repeat(listed("f 0/big/x/y"), MaxLines)))
}

func (c *crowded) Fetch(_ context.Context, _ []string, read func(io.Reader) error) error {
	return read(bytes.NewReader(archived()))
}

func (c *crowded) Apply(_ context.Context, batch Batch, _ []string, read func(io.Reader) error) error {
	var buffer bytes.Buffer
	err := batch.Pack(&buffer)
	c.gone, c.sent = slices.Sorted(slices.Values(batch.Gone)), nil
	for archive := tar.NewReader(&buffer); ; {
		header, end := archive.Next()
		if end != nil {
			return errors.Join(err, read(strings.NewReader(c.text)))
		}
		c.sent = append(c.sent, header.Name)
	}
}

func TestAPushDestroysNothingThatATruncatedListingMissed(t *testing.T) {
	dir := t.TempDir()
	onHost := func(script string) { expect.NoError(t, exec.Command("sh", "-ec", "cd $0; "+script, dir).Run()) }
	source, err := os.Open(dir)
	expect.NoError(t, err)
	defer source.Close()
	sandbox := &crowded{text: listed("d 0", "d 0/a", "d 0/b", "d 0/a/d", "d 0/b/d")}
	shape := &box.Shape{Dir: t.TempDir(), Owner: box.CurrentUser()}
	m, err := Open(shape, []box.Bind{{Source: source, Target: box.WorkspacePath}}, sandbox, 0)
	expect.NoError(t, err)
	defer m.Close()
	onHost("mkdir -p a/d b/d; touch a/d/changed a/d/removed")
	expect.NoError(t, m.Push(t.Context()))

	onHost("echo host | tee a/d/changed a/d/new top; rm -r a/d/removed b; mkdir -p c/d; touch c/d/new")
	expect.NoError(t, m.Push(t.Context()))
	expect.Equal(t, "what was removed", sandbox.gone, []string{"0/c/d/new", "0/top"})
	expect.Equal(t, "what was sent", sandbox.sent, []string{"0/c", "0/c/d", "0/c/d/new", "0/top"})
	expect.Mentions(t, fmt.Sprint(m.TakeNotes()), `"/workspace/a/d/changed" was not copied to the sandbox`)
}
