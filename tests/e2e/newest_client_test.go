//go:build linux

package e2e

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	. "langbox/tests/harness"
)

func newArtifact(tb testing.TB, says string) Artifact {
	a := Artifact{Script: "#!/bin/sh\necho " + says + "\n"}
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	file, err := writer.Create("bin/run")
	expect.NoError(tb, err)
	_, _ = io.WriteString(file, a.Script)
	expect.NoError(tb, writer.Close())
	a.Manifest, err = json.Marshal(Fields{"algorithm": "sha256-tree-v1", "total_bytes": len(a.Script), "files": []Fields{
		{"path": "bin/run", "size": len(a.Script), "sha256": DigestOf([]byte(a.Script)), "executable": true},
	}})
	expect.NoError(tb, err)
	a.Digest, a.Archive = box.Digest("sha256:"+DigestOf(a.Manifest)), archive.Bytes()
	return a
}

// unzip lists "name mode content" for each file.
func unzip(tb testing.TB, archive []byte) (files []string) {
	reader, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	expect.NoError(tb, err)
	for _, file := range reader.File {
		content, err := file.Open()
		expect.NoError(tb, err)
		text, err := io.ReadAll(content)
		expect.NoError(tb, err)
		expect.Equal(tb, "how it is packed", file.Method, zip.Store)
		files = append(files, fmt.Sprintf("%s %o %s", file.Name, file.Mode(), text))
	}
	return files
}
