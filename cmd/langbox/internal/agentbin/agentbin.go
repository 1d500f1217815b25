// Package agentbin provides the agent's binary. `make build` embeds the agent in langbox,
// so that there is one file to install. After a plain `go build`, the agent is beside langbox.
package agentbin

import (
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
)

//go:embed all:built
var built embed.FS

const name = "langbox-agent"

// Other users can run the agent but not read it. The kernel then keeps the user of
// a Host session from tracing the agent, even before the agent has protected itself.
const mode = 0o511

// Install writes the agent at path, or leaves no file.
func Install(path string) error {
	source, err := built.Open("built/" + runtime.GOARCH + "/" + name)
	if err != nil {
		source, err = openBesideExecutable()
	}
	if err != nil {
		return fmt.Errorf("%w: build both programs with `go install ./cmd/...`, or use `make build`", err)
	}
	defer source.Close()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, source); err == nil {
		err = file.Chmod(mode)
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

func openBesideExecutable() (fs.File, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	path := filepath.Join(filepath.Dir(self), name)
	var own, agent syscall.Stat_t
	// In a directory such as /tmp, another user could have made the file.
	if syscall.Lstat(path, &agent) != nil || syscall.Stat(self, &own) != nil || agent.Uid != own.Uid {
		return nil, fmt.Errorf("%s is missing, or does not have the same owner as langbox", path)
	}
	return os.Open(path)
}
