// Package server runs each stdio MCP server in a sandbox of its own, whose files last.
//
// To its session, a server is one [box.Process]. Behind that, the server is installed once, is stopped while memory is
// short, and is started again at its next request.
package server

import (
	"context"
	"errors"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/config"
	"langbox/runtime/files"
	"langbox/runtime/owner"
	"langbox/runtime/provision"
)

// The directories below [box.ServerPath].
const (
	workDir    = "work"    // the working directory of a server that has no project
	projectDir = "project" // a local project
	installDir = "install" // the package of a launcher
	stagingDir = "staging" // where a launcher works
)

func inSandbox(dir string) string { return path.Join(box.ServerPath, dir) }
func onDisk(dir string) string    { return path.Join(owner.Files, dir) }

// A Session is what the servers of one of LangBot's MCP sessions share.
type Session struct {
	*Pool
	Provisioner *provision.Provisioner
	// Request describes the sandbox of a server.
	Request func(box.Server) *provision.Request
	Rules   config.Servers
	// Projects is where LangBot copies local projects, outside every sandbox. It is "" if LangBot does not.
	Projects   string
	MaxEntries int // see [provision.Sandbox.CheckQuota]
}

var projectPath = regexp.MustCompile(`^/workspace/\.mcp/([\w-]+)/workspace$`)

// ProjectOf returns the id of the server whose local project LangBot means by a working directory, or "".
func ProjectOf(dir string) (id string) {
	if match := projectPath.FindStringSubmatch(dir); match != nil {
		return match[1]
	}
	return ""
}

// relocate returns a command that names no working directory or project in the workspace, which chats can write to.
// A mount at LangBot's path would not be enough, because Node and npm also search the directories above.
func relocate(id string, cmd *box.Command) *box.Command {
	moved := *cmd
	if ProjectOf(cmd.Dir) != id {
		if isShared(cmd.Dir) {
			moved.Dir = inSandbox(workDir)
		}
		return &moved
	}

	move := strings.NewReplacer(cmd.Dir, inSandbox(projectDir)).Replace
	moved.Dir, moved.Script, moved.Args, moved.Env = move(cmd.Dir), move(cmd.Script), nil, map[string]string{}
	for _, arg := range cmd.Args {
		moved.Args = append(moved.Args, move(arg))
	}
	for name, value := range cmd.Env {
		moved.Env[name] = move(value)
	}
	return &moved
}

// Visit returns the sandbox of a server for one more command, such as LangBot's Python bootstrap, and changes cmd to
// fit. It makes a sandbox unless running is a process that has one. The context ends with the server.
func (s *Session) Visit(
	ctx context.Context, server box.Server, running *Process, cmd *box.Command,
) (_ context.Context, sandbox box.Sandbox, leave func(), err error) {
	var own *provision.Sandbox
	if running != nil {
		ctx, own, leave, err = running.visit(ctx)
	} else if own, err = s.create(ctx, s.Request(server)); err == nil {
		leave = func() { s.close(own) }
	}
	if err != nil {
		return nil, nil, nil, err
	}

	if ProjectOf(cmd.Dir) == server.ID {
		if err := s.copyProject(ctx, own); err != nil {
			leave()
			return nil, nil, nil, err
		}
		*cmd = *relocate(server.ID, cmd)
	}
	return ctx, own.Inner, leave, nil
}

func (s *Session) create(ctx context.Context, r *provision.Request) (*provision.Sandbox, error) {
	if traits := r.Backend.Traits(); s.Rules.Of(r.Server).Network != nil && !traits.Confined() {
		return nil, box.ErrInvalid.Errorf("%s cannot enforce the server's network rules", traits.Engine)
	}
	return s.Provisioner.Create(ctx, r)
}

var errSharedProject = box.ErrInvalid.Errorf("LangBot has put this server's project where every chat can change it. " +
	"Install the server as a package, for npx or uvx")

// copyProject brings the server's copy of a local project up to date.
// LangBot's own copy cannot be mounted: LangBot empties it at each reconnection, and follows links in it.
func (s *Session) copyProject(ctx context.Context, sandbox *provision.Sandbox) error {
	if s.Projects == "" {
		return errSharedProject
	}
	source, _, err := sandbox.Owner.Host.OpenRoot(filepath.Join(s.Projects, sandbox.Owner.ID, "workspace"), false)
	if errors.Is(err, os.ErrNotExist) {
		return errSharedProject
	} else if err != nil {
		return err
	}
	defer source.Close()
	return s.update(ctx, sandbox.Owner, source, projectDir, func() error { return nil })
}

// update copies a program into a directory of the server, and keeps what the server has written there.
// It calls begin before the first change.
func (s *Session) update(ctx context.Context, dir *owner.Dir, source *os.Root, name string, begin func() error) error {
	var old files.Manifest
	dir.Load(name+"-files.json", &old)
	err := dir.Use(onDisk(name), func(target *os.Root) error {
		next, err := files.Scan(ctx, source)
		if growth := next.Growth(old); err == nil && growth > 0 {
			err = s.Provisioner.Reserve.Check(dir.Path, growth)
		}
		if err == nil {
			err = begin()
		}
		if err == nil {
			err = files.Update(context.WithoutCancel(ctx), source, target, old, next)
		}
		if err != nil || maps.Equal(old, next) {
			return err
		}
		unix.Sync() // The files must be safe before their manifest. One call for each would take much longer.
		return dir.Save(name+"-files.json", next)
	})
	if err != nil {
		return hostfs.Errorf("copy the server's files: %w", err)
	}
	return nil
}

// showProject also shows the project at LangBot's path, for a path that relocate has not seen.
// Nothing that LangBot sends depends on that mount, which a chat can remove.
func showProject(ctx context.Context, sandbox *provision.Sandbox, traits box.Traits) {
	id := sandbox.Owner.ID
	// An older langbox that crashed has left a copy there, with the server's keys.
	_ = sandbox.InWorkspace(func(root *os.Root) error { return files.Remove(ctx, root, path.Join(".mcp", id)) })
	if traits.Confined() {
		_ = sandbox.Alias(ctx, onDisk(projectDir), ".mcp", path.Join(id, "workspace"))
	}
}

func (s *Session) close(sandbox *provision.Sandbox) {
	if err := sandbox.Close(context.Background()); err != nil {
		s.Provisioner.Log.Error("the sandbox of an MCP server was not fully removed", "error", err)
	}
	sandbox.Tidy(context.Background())
}
