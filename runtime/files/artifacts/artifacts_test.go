package artifacts

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"langbox/box"
	"langbox/internal/expect"
)

func entry(path, content string) string {
	name, _ := json.Marshal(path)
	return fmt.Sprintf(`{"path": %s, "size": %d, "sha256": "%x", "executable": false}`, name, len(content), sha256.Sum256([]byte(content)))
}

func manifest(total int, entries ...string) string {
	return fmt.Sprintf(`{"total_bytes": %d, "algorithm": "sha256-tree-v1", "files": [%s]}`, total, strings.Join(entries, ", "))
}

// The digest is that of Python's json.dumps with sort_keys, no spaces and ensure_ascii off.
func TestTheDigestIsPythons(t *testing.T) {
	m, err := parse([]byte(manifest(3, entry("z <&> \u2028 \x7f \"\b\x01\n 技能", "ab"), entry("a/b", "c"))))
	expect.NoError(t, err)
	expect.Equal(t, "the digest", m.Digest, "sha256:8ff60274b87e759a874fd9fc9180a43362ca193ffa9c3b69d842da66c23f8a01")
}

func TestBadManifests(t *testing.T) {
	good := entry("a", "x")
	for says, texts := range map[string][]string{
		"clean relative path": {manifest(1, entry("../a", "x")), manifest(1, entry("/a", "x")), manifest(1, entry("a//b", "x")), manifest(1, entry(`a\b`, "x")),
			manifest(1, entry(".", "x")), manifest(1, entry("a\x00", "x")), manifest(1, entry(strings.Repeat("a/", maxDepth)+"a", "x"))},
		"listed twice":         {manifest(2, good, good), manifest(2, entry("a/b", "x"), good)},
		"file and a directory": {manifest(2, good, entry("a/b/c", "x"))},
		"total_bytes":          {manifest(2, good), `{"algorithm": "sha256-tree-v1", "files": []}`},
		"needs a size":         {manifest(1, strings.Replace(good, `, "executable": false`, "", 1)), manifest(-1, strings.Replace(good, `"size": 1`, `"size": -1`, 1))},
		"unknown field":        {manifest(1, strings.Replace(good, "{", `{"link": "x", `, 1))},
		"more than 2048":       {manifest(0, strings.Split(strings.Repeat(entry("a", "")+"\n", maxFiles)+good, "\n")...)},
		"not content_dige":     {manifest(1, good)},
	} {
		for _, text := range texts {
			_, err := ParseManifest([]byte(text), "sha256:0")
			expect.Mentions(t, err, says)
			expect.Equal(t, "the class", box.ClassOf(err), box.ErrInvalid)
		}
	}
}

func FuzzManifest(f *testing.F) {
	f.Add(manifest(3, entry("a/b", "x"), entry("\"\n技", "yz")))
	f.Add(manifest(0))
	f.Fuzz(func(t *testing.T, text string) {
		m, err := parse([]byte(text))
		if err != nil {
			return
		}
		again, err := ParseManifest(m.canonical(), m.Digest)
		expect.NoError(t, err)
		expect.Equal(t, "the files", again.files, m.files)
		for _, file := range m.files {
			expect.Equal(t, file.Path+" stays inside", filepath.IsLocal(file.Path), true)
		}
	})
}

// single returns the manifest and source of a tree with one file.
func single(t *testing.T, content string) (*Manifest, Source) {
	m, err := parse([]byte(manifest(len(content), entry("dir/file", content))))
	expect.NoError(t, err)
	return m, func(string) (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(content)), nil }
}

func TestTheCacheLeavesTheDisksReserve(t *testing.T) {
	c := &Cache{Dir: t.TempDir(), Reserve: 1 << 30}
	m, source := single(t, "a")
	_, err := c.Add(t.Context(), "tenant", m, source, Limits{Bytes: 10})
	expect.Mentions(t, err, "ceiling.free_disk_mb")
	expect.Equal(t, "the trees", len(c.trees), 0)
}

func TestTheCacheEvictsOnlyWhatIsUnpinned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &Cache{Dir: t.TempDir()}
		add := func(content string) (*Tree, error) {
			m, source := single(t, content)
			time.Sleep(time.Second)
			return c.Add(t.Context(), "tenant", m, source, Limits{Bytes: 10, TTL: time.Minute})
		}
		held := func(want ...string) {
			t.Helper()
			synctest.Wait()
			var got []string
			for _, content := range []string{"aaa", "bbb", "ccc", "ddd"} {
				m, _ := single(t, content)
				if tree := c.trees[Key{"tenant", m.Digest}]; tree != nil {
					got = append(got, content)
				}
			}
			expect.Equal(t, "the trees", got, want)
			directories, _ := os.ReadDir(c.Dir)
			expect.Equal(t, "their directories", len(directories), len(want))
		}
		pinned, err := add("aaa")
		expect.NoError(t, err)
		for _, content := range []string{"bbb", "ccc", "bbb", "ddd"} {
			tree, err := add(content)
			expect.NoError(t, err)
			tree.Unpin()
		}
		held("aaa", "bbb", "ddd")
		_, err = add("12345678")
		expect.Equal(t, "a tree that does not fit", box.ClassOf(err), box.ErrCapacity)
		held("aaa", "bbb", "ddd")
		expect.Equal(t, "another tenant's view", c.Pin(Key{"other", pinned.key.Digest}), nil)
		time.Sleep(time.Hour)
		held("aaa")
		pinned.Unpin()
		time.Sleep(time.Minute)
		held()
	})
}

func TestAnArchiveMustMatchItsManifest(t *testing.T) {
	type file struct {
		name, content string
		mode          fs.FileMode
	}
	good := file{"dir/file", "text", 0o777}
	for says, files := range map[string][]file{
		"<nil>":              {{"dir/", "", fs.ModeDir}, good},
		"does not exist":     {},
		"differs":            {{"dir/file", "test", 0}},
		"differs from":       {{"dir/file", "text, and more", 0}},
		"not in the mani":    {good, {"../extra", "", 0}},
		"there twice":        {good, good},
		"not a regular file": {{"dir/file", "text", fs.ModeSymlink}},
	} {
		var archive bytes.Buffer
		writer := zip.NewWriter(&archive)
		for _, f := range files {
			header := &zip.FileHeader{Name: f.name}
			header.SetMode(f.mode)
			to, err := writer.CreateHeader(header)
			expect.NoError(t, err)
			_, _ = io.WriteString(to, f.content)
		}
		expect.NoError(t, writer.Close())
		c := &Cache{Dir: t.TempDir()}
		m, _ := single(t, "text")
		source, err := Zip(io.NewSectionReader(bytes.NewReader(archive.Bytes()), 0, int64(archive.Len())), m)
		if err == nil {
			_, err = c.Add(t.Context(), "tenant", m, source, Limits{Bytes: 10})
		}
		expect.Mentions(t, err, says)
		left, _ := os.ReadDir(c.Dir)
		expect.Equal(t, says+": whether a tree is kept", len(left) > 0, err == nil)
	}
}

func TestAZipsIndexIsBounded(t *testing.T) {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for i := range 5000 {
		_, err := w.Create(fmt.Sprintf("%01000d/", i))
		expect.NoError(t, err)
	}
	expect.NoError(t, w.Close())
	_, err := Zip(io.NewSectionReader(bytes.NewReader(archive.Bytes()), 0, int64(archive.Len())), &Manifest{})
	expect.Mentions(t, err, "list of entries exceeds")
	expect.Equal(t, "the class", box.ClassOf(err), box.ErrInvalid)
}
