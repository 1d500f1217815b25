// Package agentbin carries the agent's binary inside langbox, so that there is one file to install.
package agentbin

import (
	"cmp"
	"embed"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
)

// `make build` puts the agents in this folder. Without them the package still compiles.
//
//go:embed all:built
var built embed.FS

// Other users can run it but not read it, which makes the kernel keep a Host
// session's owner from tracing it even before it has shielded itself.
const mode = 0o511

// Install writes the agent into dir, and returns its path.
func Install(dir string) (string, error) {
	source, err := built.Open("built/" + runtime.GOARCH + "/langbox-agent")
	if err != nil {
		return "", errors.New("this binary was built without its agent: build it with `make build`")
	}
	defer source.Close()
	path := filepath.Join(dir, "langbox-agent")
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return "", err
	}
	_, err = io.Copy(file, source)
	return path, cmp.Or(err, file.Chmod(mode), file.Close())
}
