// Package hostexec is the Host backend. Commands run directly on the machine, with no isolation.
// The backend replaces mount paths in a command with the host's paths.
package hostexec

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/proc"
	"langbox/internal/statedir"
)

// inherited lists the only environment variables that a command gets from the client.
var inherited = []string{"PATH", "LANG", "LC_ALL", "LC_CTYPE", "TERM"}

// A Backend runs commands on the host. It translates paths for a backend whose sandboxes know no mounts.
type Backend struct{ box.Backend }

// homeTarget is a path that no command names, so only HOME leads to the bind that has it.
const homeTarget = box.PrivatePath + "/home"

// Traits implements [box.Backend].
func (b Backend) Traits() box.Traits {
	traits := b.Backend.Traits()
	traits.Home = homeTarget
	return traits
}

// Prepare implements [box.Backend].
func (b Backend) Prepare(ctx context.Context, shape *box.Shape) (box.Sandbox, error) {
	paths, err := newTranslator(shape)
	if err != nil {
		return nil, err
	}
	s, bare := &sandbox{shape: *shape, paths: paths}, *shape
	bare.MountPoints = nil
	if bare.Env, err = prepareHome(shape, paths); err == nil {
		s.Sandbox, err = b.Backend.Prepare(ctx, &bare)
	}
	if err != nil {
		return nil, errors.Join(err, paths.close())
	}
	return s, nil
}

// pathsName is the file, in the shape's directory, from which the next daemon gets the translator.
const pathsName = "paths.json"

// Open implements [box.Backend].
func (b Backend) Open(
	ctx context.Context, shape *box.Shape, budgets map[string]box.Limits,
) (box.Sandbox, map[string]box.Process, error) {
	paths := &translator{}
	if err := statedir.ReadJSON(filepath.Join(shape.Dir, pathsName), paths); err != nil {
		return nil, nil, err
	}
	inner, processes, err := b.Backend.Open(ctx, shape, budgets)
	if err != nil {
		return nil, nil, errors.Join(err, paths.close())
	}
	return &sandbox{Sandbox: inner, shape: *shape, paths: paths}, processes, nil
}

// prepareHome creates the session's directories, and returns the session's environment.
func prepareHome(shape *box.Shape, paths *translator) ([]string, error) {
	home, tmp, bin := filepath.Join(paths.Dir, "home"), filepath.Join(paths.Dir, "tmp"), filepath.Join(paths.Dir, "bin")
	for _, dir := range []string{home, tmp, bin} {
		if err := statedir.Mkdir(dir, 0o700, &shape.Owner); err != nil {
			return nil, err
		}
	}
	search := cmp.Or(box.Getenv(shape.Env, "PATH"), "/usr/local/bin:/usr/bin:/bin")
	// The owner controls these directories and the PATH, so this step runs with the owner's permissions.
	err := hostfs.As(shape.Owner, func() error {
		// LangBot's file tools run `python`, and many systems have only `python3`.
		if python := lookPath(search, "python3"); python != "" {
			return os.Symlink(python, filepath.Join(bin, "python"))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	env := []string{"HOME=" + home, "TMPDIR=" + tmp, proc.PathVariable + "="}
	for _, name := range inherited {
		value := box.Getenv(shape.Env, name)
		if name == "PATH" {
			value = search + ":" + bin
		}
		if value != "" {
			env = append(env, name+"="+value)
		}
	}
	return env, nil
}

func lookPath(search, name string) string {
	for _, dir := range filepath.SplitList(search) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(dir) {
			return path
		}
	}
	return ""
}

type sandbox struct {
	box.Sandbox
	shape box.Shape
	paths *translator
	login loginScript
}

func (s *sandbox) Attach(ctx context.Context, session *box.Session) error {
	if len(session.Binds) > 0 {
		if s.paths.Mounts != nil {
			return errors.ErrUnsupported // running commands read the mounts without a lock
		}
		if err := s.paths.bind(s.shape.Dir, session); err != nil {
			return err
		}
	}
	bare := *session
	bare.Binds = nil
	return s.Sandbox.Attach(ctx, &bare)
}

func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	translated := *cmd
	translated.Script, translated.Args = s.paths.rewrite(cmd.Script), nil
	for _, arg := range cmd.Args {
		translated.Args = append(translated.Args, s.paths.rewrite(arg))
	}
	translated.Env = map[string]string{}
	if s.paths.Workspace != "" {
		translated.Env["LANGBOT_BOX_WORKSPACE"] = s.paths.Workspace
	}
	if home := s.paths.rewrite(homeTarget); home != homeTarget {
		translated.Env["HOME"] = home
	}
	maps.Copy(translated.Env, cmd.Env)

	// The prefixes share the first line, so that line numbers in error messages stay correct.
	translated.Script = strings.ReplaceAll(proc.RestorePath, "\n", "; ") + translated.Script
	// Another shell has other profiles.
	if login := s.login.path(s.paths.Dir); login != "" && cmd.Shell == "" {
		translated.Script, translated.NoLogin = ". "+login+"; "+translated.Script, true
	}
	// This step follows links and its error reveals their targets, so it runs with the owner's permissions.
	err := hostfs.As(s.shape.Owner, func() (err error) {
		translated.Dir, err = s.paths.directory(cmd.Dir)
		return err
	})
	if err != nil {
		return nil, err
	}
	return s.Sandbox.Start(ctx, &translated)
}

func (s *sandbox) Destroy(ctx context.Context) error {
	return errors.Join(s.Sandbox.Destroy(ctx), s.paths.close())
}
