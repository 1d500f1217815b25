package daemon

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/internal/loose"
	"langbox/runtime"
	"langbox/runtime/config"
)

// RunOptions choose the sandbox of [Run]. An empty field stands for the value in LangBot's file, or the default.
type RunOptions struct {
	Backend, Profile, Image, Workspace string
}

// Run runs the operator's own command in a new sandbox. It sets the request's session and spec.
func Run(ctx context.Context, o *Options, choice RunOptions, r *box.Request) (_ *box.Result, err error) {
	sections, workdir, err := o.loadLangBot()
	if err != nil {
		return nil, err
	}
	if r.Spec, err = choice.spec(sections, workdir); err != nil {
		return nil, err
	}
	// The workspace is also the host_root of this run, so that a directory under /root can be mounted.
	local, err := json.Marshal(map[string]string{"host_root": r.Spec.Workspace.HostPath, "image": r.Spec.Image})
	if err != nil {
		return nil, err
	}

	d := &Daemon{options: o, guest: true, trusted: true}
	if err := d.open(""); err != nil {
		return nil, err
	}
	d.sweep()
	defer func() { err = errors.Join(err, d.Close(ctx)) }()
	d.Storage.Guest = true
	if d.Operator.RequireLimits == nil { // The command is the operator's own, and the log says what is not in force.
		d.Operator.RequireLimits = new(loose.Bool(false))
	}
	if choice.Image != "" && r.Spec.Backend == box.Local {
		// The user has asked for this image, so the command waits for a pull and does not run in a jail meanwhile.
		if chosen := d.Choose(ctx, box.Local); chosen.Err == nil {
			r.Spec.Backend = chosen.Backend.Traits().Family
		}
	}
	return d.RunOnce(ctx, workdir, sections.With(config.Sections{"local": local}), r)
}

// RunOnce runs a command in the workspace of a session that ends with the command.
func (d *Daemon) RunOnce(
	ctx context.Context, workdir string, sections config.Sections, r *box.Request,
) (*box.Result, error) {
	principal := d.NewPrincipal(runtime.Identity{User: d.Owner, Workdir: workdir}, sections)
	defer principal.Close()
	workspace, err := principal.Enter(ctx, runtime.Scope{Generation: 1})
	if err != nil {
		return nil, err
	}
	r.Session, r.Dir = "run", box.WorkspacePath
	return workspace.Run(ctx, r)
}

func (choice RunOptions) spec(sections config.Sections, workdir string) (spec box.Spec, err error) {
	c, err := sections.Parse(workdir)
	if err != nil {
		return spec, err
	}
	profile, err := box.ProfileNamed(cmp.Or(choice.Profile, c.Profile))
	if err != nil {
		return spec, err
	}

	spec = profile.Spec()
	spec.Image = cmp.Or(choice.Image, c.Image)
	if spec.Backend, err = box.ParseFamily(cmp.Or(choice.Backend, string(c.Backend))); err != nil {
		return spec, err
	}
	if choice.Workspace != "" {
		spec.Workspace.HostPath, err = filepath.Abs(choice.Workspace)
	}
	return spec, err
}

// loadLangBot returns the `box` section of LangBot's file, if there is one, and the base of its relative paths.
func (o *Options) loadLangBot() (config.Sections, string, error) {
	if o.LangBotFile == "" {
		workdir, err := os.Getwd()
		return nil, workdir, err
	}
	sections, workdir, err := configfile.LoadLangBot(o.LangBotFile, os.Environ())
	if err != nil {
		return nil, "", err
	}
	if _, err := sections.Parse(workdir); err != nil {
		return nil, "", &os.PathError{Op: "check", Path: o.LangBotFile, Err: err}
	}
	return sections, workdir, nil
}
