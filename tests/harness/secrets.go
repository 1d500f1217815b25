//go:build linux

package harness

import (
	"testing"
)

const (
	SecretValue    = "s3cr3t-0123456789-abcdefghij"
	API            = "https://api.example.test"
	WithSecret     = `curl -sS -H "Authorization: Bearer $TOKEN" `
	ClientVariable = "LANGBOX_TEST_CLIENT"
)

// PlainOnline is a session with the network on, and no settings of its own.
var PlainOnline = Fields{"network": "on"}

// CopyPrograms puts the programs that the test image lacks into the workspace, and returns a script that finds them.
func (d *Daemon) CopyPrograms(t *testing.T) string {
	Shell(t, `cd "$1"; mkdir bin lib python; cp "$2" "$3/uv" "$3/uvx" /usr/bin/git /usr/lib/git-core/git-remote-http*  bin
		cp $(ldd bin/git-remote-http | awk '/curl|pcre/ { print $3 }') lib
		for name in requests urllib3 idna certifi chardet charset_normalizer six.py httpx httpcore h11 anyio sniffio rfc3986; do
			cp -rL /usr/lib/python3/dist-packages/$name python 2>/dev/null || true
		done`, d.Workspace, SuiteProgram(), UVDir(t))
	return `export PATH=$PATH:/workspace/bin GIT_EXEC_PATH=/workspace/bin LD_LIBRARY_PATH=/workspace/lib PYTHONPATH=/workspace/python; cd /tmp; `
}
