package provision

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
	"langbox/runtime/files"
)

// LangBot 4.10 copies the files of a local MCP server to <default_workspace>/.mcp/<process id>/workspace,
// but mounts only <default_workspace>/tenants/<namespace>. langbox copies the files once more, into the mount.
// Mounting LangBot's copy would be unsafe: LangBot rewrites that directory by name, and follows links in it.

// removeTimeout keeps a sandbox that refills a copy from delaying its removal for ever.
const removeTimeout = 10 * time.Second

var projectDir = regexp.MustCompile(`^/workspace/\.mcp/[\w-]+/workspace$`)

// generatedNames are what LangBot's Python bootstrap makes in a project, and what a new copy keeps.
var generatedNames = []string{".venv", "venv", "env", ".cache", ".tmp", ".langbot"}

// A projectStamp changes whenever LangBot copies a project again.
type projectStamp struct {
	inode   uint64
	changed unix.Timespec
}

// CopyProject puts the files of a local MCP server into the workspace, if dir is that server's working directory.
func (s *Sandbox) CopyProject(ctx context.Context, dir string) error {
	if s.request.ProjectsDir == "" || !projectDir.MatchString(dir) {
		return nil
	}
	id := path.Base(path.Dir(dir))
	s.mu.Lock()
	defer s.mu.Unlock()
	source, resolved, err := s.request.Host.OpenRoot(filepath.Join(s.request.ProjectsDir, id, "workspace"), false)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // a LangBot without the fault has put the files in the workspace itself
	}
	if err != nil {
		return err
	}
	defer source.Close()
	var stat unix.Stat_t
	if err := unix.Lstat(resolved, &stat); err != nil {
		return &fs.PathError{Op: "stat", Path: resolved, Err: err}
	}
	stamp := projectStamp{stat.Ino, stat.Ctim}
	if s.projects[id] == stamp {
		return nil // a second copy would remove what the bootstrap has built since the first
	}
	s.projects[id] = projectStamp{} // a partial copy must be removed too
	name := path.Join(".mcp", id, "workspace")
	if err = s.makeDir(name); err == nil {
		err = s.InWorkspace(func(root *os.Root) error { return files.Mirror(ctx, source, root, name, generatedNames) })
	}
	if err != nil {
		return hostfs.Errorf("copy the MCP server's files from %q: %w", resolved, err)
	}
	s.projects[id] = stamp
	return nil
}

// RemoveProject removes the copy for a process id, if there is one.
// LangBot removes its own copy when it stops a server.
func (s *Sandbox) RemoveProject(ctx context.Context, id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, copied := s.projects[id]; !copied {
		return
	}
	delete(s.projects, id)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	remove := func(root *os.Root) error { return files.Remove(ctx, root, path.Join(".mcp", id)) }
	if err := s.InWorkspace(remove); err != nil {
		s.log.Warn("the files of a stopped MCP server were not removed", "session", s.request.Label, "error", err)
	}
}

// AdoptProject takes over the copy for a process of an earlier daemon,
// if dir is the working directory of a local MCP server.
func (s *Sandbox) AdoptProject(dir string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.request.ProjectsDir == "" || !projectDir.MatchString(dir) {
		return
	}
	// Without a source, LangBot itself has put the files in the workspace.
	if id := path.Base(path.Dir(dir)); s.request.Host.Stat(filepath.Join(s.request.ProjectsDir, id)).Ino != 0 {
		s.projects[id] = projectStamp{}
	}
}
