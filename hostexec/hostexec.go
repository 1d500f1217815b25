// Package hostexec is the Host backend: commands run directly on the machine,
// with no isolation. Mount paths in them are rewritten to the host's.
package hostexec

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"langbox/box"
	"langbox/internal/proc"
)

// inherited are the only variables of the daemon's that a command gets.
var inherited = []string{"PATH", "LANG", "LC_ALL", "LC_CTYPE", "TERM"}

// A Backend runs commands on the host.
type Backend struct {
	start func(ctx context.Context, plan *box.Plan, env []string) (box.Sandbox, error)
	probe func(context.Context) (box.Abilities, error)
}

// Family implements [box.Backend].
func (b *Backend) Family() box.Family { return box.Host }

// Engine implements [box.Backend].
func (b *Backend) Engine() string { return "host" }

// Probe implements [box.Backend].
func (b *Backend) Probe(ctx context.Context) (box.Abilities, error) { return b.probe(ctx) }

// Close implements [box.Backend].
func (b *Backend) Close(context.Context) error { return nil }

// Create implements [box.Backend].
func (b *Backend) Create(ctx context.Context, plan *box.Plan) (box.Sandbox, error) {
	paths, err := newTranslator(plan)
	if err != nil {
		return nil, err
	}
	env, err := furnish(plan, paths)
	if err != nil {
		return nil, errors.Join(err, paths.close())
	}
	inner, err := b.start(ctx, plan, env)
	if err != nil {
		return nil, errors.Join(err, paths.close())
	}
	return &sandbox{inner, paths}, nil
}

// furnish makes the session's own folders, and returns its environment.
func furnish(plan *box.Plan, paths *translator) ([]string, error) {
	home, tmp, bin := filepath.Join(paths.dir, "home"), filepath.Join(paths.dir, "tmp"), filepath.Join(paths.dir, "bin")
	for _, dir := range []string{home, tmp, bin} {
		if err := cmp.Or(os.Mkdir(dir, 0o700), os.Chown(dir, plan.Owner.UID, plan.Owner.GID)); err != nil {
			return nil, err
		}
	}
	profile := filepath.Join(home, ".profile")
	if err := cmp.Or(os.WriteFile(profile, []byte(proc.RestorePath), 0o600), os.Chown(profile, plan.Owner.UID, plan.Owner.GID)); err != nil {
		return nil, err
	}
	// LangBot's file tools call it `python`.
	if python, err := exec.LookPath("python3"); err == nil {
		if err := os.Symlink(python, filepath.Join(bin, "python")); err != nil {
			return nil, err
		}
	}
	env := []string{"HOME=" + home, "TMPDIR=" + tmp, proc.PathVariable + "="}
	if len(plan.Binds) > 0 {
		env = append(env, "LANGBOT_BOX_WORKSPACE="+plan.Binds[0].Source.Name())
	}
	for _, name := range inherited {
		value := os.Getenv(name)
		if name == "PATH" {
			value = cmp.Or(value, "/usr/local/bin:/usr/bin:/bin") + ":" + bin
		}
		if value != "" {
			env = append(env, name+"="+value)
		}
	}
	return env, nil
}

type sandbox struct {
	box.Sandbox
	paths *translator
}

func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	translated := *cmd
	translated.Script, translated.Args = s.paths.rewrite(cmd.Script), nil
	for _, arg := range cmd.Args {
		translated.Args = append(translated.Args, s.paths.rewrite(arg))
	}
	var err error
	if translated.Dir, err = s.paths.directory(cmd.Dir); err != nil {
		return nil, err
	}
	return s.Sandbox.Start(ctx, &translated)
}

func (s *sandbox) Close(ctx context.Context) error {
	return errors.Join(s.Sandbox.Close(ctx), s.paths.close())
}
