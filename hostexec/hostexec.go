// Package hostexec is the Host backend. Commands run directly on the machine, with no isolation. The backend replaces mount
// paths in a command with the host's paths.
package hostexec

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/proc"
	"langbox/internal/statedir"
)

// inherited lists the only environment variables that a command gets from the client.
var inherited = []string{"PATH", "LANG", "LC_ALL", "LC_CTYPE", "TERM"}

// A Backend runs commands on the host.
type Backend struct {
	start  func(ctx context.Context, plan *box.Plan, env []string) (box.Sandbox, error)
	probe  func(context.Context) (box.Abilities, error)
	resume func(context.Context, *box.Plan, map[string]box.Limits) (box.Sandbox, map[string]box.Process, error) // may be nil
	client []string                                                                                             // the client's environment
}

// Family implements [box.Backend].
func (b *Backend) Family() box.Family { return box.Host }

// Engine implements [box.Backend].
func (b *Backend) Engine() string { return "host" }

// Traits implements [box.Describer].
func (b *Backend) Traits() box.Traits { return box.Traits{} }

// Probe implements [box.Backend].
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) { return b.probe(ctx) }

// Close implements [box.Backend].
func (b *Backend) Close(context.Context) error { return nil }

// Inherit implements [box.Inheritor].
func (b *Backend) Inherit(env []string) box.Backend {
	personal := *b
	personal.client = env
	return &personal
}

// Create implements [box.Backend].
func (b *Backend) Create(ctx context.Context, plan *box.Plan) (box.Sandbox, error) {
	s, err := b.launch(ctx, plan)
	if err != nil {
		return nil, err
	}
	if err := s.paths.bind(plan); err != nil {
		return nil, errors.Join(err, s.Close(context.WithoutCancel(ctx)))
	}
	return s, nil
}

// launch starts a sandbox that does not know the plan's binds yet.
func (b *Backend) launch(ctx context.Context, plan *box.Plan) (*sandbox, error) {
	paths, err := newTranslator(plan)
	if err != nil {
		return nil, err
	}
	env, err := prepareHome(plan, paths, b.client)
	if err == nil {
		paths.Login, err = writeLogin(paths.Dir, readProfile(), plan.Owner.UID)
	}
	if err != nil {
		return nil, errors.Join(err, paths.close())
	}
	inner, err := b.start(ctx, plan, env)
	if err != nil {
		return nil, errors.Join(err, paths.close())
	}
	return &sandbox{inner, plan.Owner, paths}, nil
}

// pathsName is the file, in the plan's directory, from which the next daemon gets the translator.
const pathsName = "paths.json"

// Resume implements [box.Resumer].
func (b *Backend) Resume(ctx context.Context, plan *box.Plan, managed map[string]box.Limits) (box.Sandbox, map[string]box.Process, error) {
	if b.resume == nil {
		return nil, nil, errors.ErrUnsupported
	}
	paths := &translator{}
	if err := statedir.ReadJSON(filepath.Join(plan.Dir, pathsName), paths); err != nil {
		return nil, nil, err
	}
	inner, processes, err := b.resume(ctx, plan, managed)
	if err != nil {
		return nil, nil, errors.Join(err, paths.close())
	}
	return &sandbox{inner, plan.Owner, paths}, processes, nil
}

// prepareHome creates the session's directories, and returns the session's environment.
func prepareHome(plan *box.Plan, paths *translator, client []string) ([]string, error) {
	home, tmp, bin := filepath.Join(paths.Dir, "home"), filepath.Join(paths.Dir, "tmp"), filepath.Join(paths.Dir, "bin")
	for _, dir := range []string{home, tmp, bin} {
		if err := statedir.Mkdir(dir, 0o700, &plan.Owner); err != nil {
			return nil, err
		}
	}
	search := cmp.Or(box.Getenv(client, "PATH"), "/usr/local/bin:/usr/bin:/bin")
	// The owner controls these directories and the PATH, so this step runs with the owner's permissions.
	err := hostfs.As(plan.Owner, func() error {
		// LangBot's file tools run `python`, and many systems have only `python3`.
		if python := lookPath(search, "python3"); python != "" {
			if err := os.Symlink(python, filepath.Join(bin, "python")); err != nil {
				return err
			}
		}
		return os.WriteFile(filepath.Join(home, ".profile"), []byte(proc.RestorePath), 0o600)
	})
	if err != nil {
		return nil, err
	}
	env := []string{"HOME=" + home, "TMPDIR=" + tmp, proc.PathVariable + "="}
	for _, name := range inherited {
		value := box.Getenv(client, name)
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
	owner box.User
	paths *translator
}

func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	translated := *cmd
	translated.Script, translated.Args = s.paths.rewrite(cmd.Script), nil
	for _, arg := range cmd.Args {
		translated.Args = append(translated.Args, s.paths.rewrite(arg))
	}
	if s.paths.Workspace != "" {
		translated.Env = map[string]string{"LANGBOT_BOX_WORKSPACE": s.paths.Workspace}
		maps.Copy(translated.Env, cmd.Env)
	}
	// Another shell has other profiles. The prefix shares the first line, so that line numbers in error messages stay correct.
	if s.paths.Login != "" && cmd.Shell == "" {
		translated.Script, translated.NoLogin = ". "+s.paths.Login+"; "+translated.Script, true
	}
	// This step follows links and its error reveals their targets, so it runs with the owner's permissions.
	err := hostfs.As(s.owner, func() (err error) {
		translated.Dir, err = s.paths.directory(cmd.Dir)
		return err
	})
	if err != nil {
		return nil, err
	}
	return s.Sandbox.Start(ctx, &translated)
}

func (s *sandbox) Died() <-chan struct{} { return box.Died(s.Sandbox) }

func (s *sandbox) Evicted() box.Resource { return box.EvictedFor(s.Sandbox) }

func (s *sandbox) Load() box.Load { return box.LoadOf(s.Sandbox) }

func (s *sandbox) Detach(timeout time.Duration) error {
	if inner, ok := s.Sandbox.(box.Detacher); ok {
		return inner.Detach(timeout)
	}
	return errors.ErrUnsupported
}

func (s *sandbox) Close(ctx context.Context) error {
	return errors.Join(s.Sandbox.Close(ctx), s.paths.close())
}
