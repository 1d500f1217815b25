package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/files"
)

const (
	installRecord = "install.json"

	upgradeInterval = 24 * time.Hour
	installTimeout  = 30 * time.Minute
	upgradeTimeout  = 3 * time.Minute // The old version can still start before LangBot gives up.
)

// An installation is the record of a server's package.
type installation struct {
	Request string    `json:"request"` // a digest, because an index's URL may hold a token
	Package string    `json:"package"`
	Program string    `json:"program"` // in the installation; "" if there is none
	Origin  string    `json:"origin"`  // where the launcher has made it, in the staging directory
	Tried   time.Time `json:"tried_at"`
	Broken  bool      `json:"broken,omitempty"` // it has failed to start, perhaps because Python or Node has changed
}

// resolve returns the command that runs the server itself. It first installs or upgrades the package, if that is due.
func (p *Process) resolve(upgrade bool) (*box.Command, error) {
	cmd := *p.command
	l := parseLauncher(cmd.Args[1:])
	if l == nil || p.request.Backend.Traits().Remote {
		return &cmd, nil
	}

	var has installation
	p.sandbox.Owner.Load(installRecord, &has)
	want := installation{Package: l.name, Tried: time.Now()}
	want.Request = fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", l.request())))
	isUpgrade := has.Program != "" && has.Package == want.Package
	isOld := (l.wantsLatest() || has.Broken) && time.Since(has.Tried) > upgradeInterval
	if !isUpgrade || upgrade || isOld || has.Request != want.Request {
		err := p.install(l, &want, isUpgrade)
		p.sandbox.Owner.Load(installRecord, &has)
		p.linkOrigin(has.Origin)
		switch {
		case err != nil && (!isUpgrade || has.Program == "" || p.ctx.Err() != nil):
			return nil, err
		case err != nil:
			p.note("WARNING: The upgrade failed, so the old version runs: %v.", err)
			has.Tried, has.Broken = want.Tried, false
			_ = p.sandbox.Owner.Save(installRecord, has) // the next start then tries again
		case want.Program == "": // The launcher has found the program elsewhere, such as in the project.
			return &cmd, nil
		}
	}
	cmd.Script, cmd.Args = l.runCommand(has.Program)
	return &cmd, nil
}

// linkOrigin keeps the absolute paths working that a package's scripts have written during the installation.
func (p *Process) linkOrigin(origin string) {
	if origin == "" {
		return
	}
	_ = p.sandbox.Owner.Use(onDisk(path.Join(stagingDir, path.Dir(origin))), func(dir *os.Root) error { // few need it
		return dir.Symlink(strings.Repeat("../", strings.Count(origin, "/")+1)+installDir, path.Base(origin))
	})
}

// markBroken makes a later start install the package again.
func (p *Process) markBroken() {
	var has installation
	if p.sandbox.Owner.Load(installRecord, &has); has.Program != "" && !has.Broken {
		has.Broken = true
		_ = p.sandbox.Owner.Save(installRecord, has) // the operator can still ask for an upgrade
	}
}

// An exitError is the failure of a launcher, which has said why on standard error.
type exitError struct{ box.Result }

func (e exitError) Error() string { return fmt.Sprint("the launcher exited with ", e.Code) }

func (p *Process) install(l *launcher, want *installation, isUpgrade bool) error {
	timeout := installTimeout
	if isUpgrade {
		timeout = upgradeTimeout
	}
	ctx, cancel := context.WithTimeoutCause(p.ctx, timeout, fmt.Errorf("the installation took more than %v", timeout))
	defer cancel()
	installs, _ := p.session.queues()
	if !installs.TryAcquire(1) {
		p.note("Waiting for other servers to be installed.")
		if installs.Acquire(ctx, 1) != nil {
			return context.Cause(ctx)
		}
	}
	defer installs.Release(1)
	p.note("Installing %s.", p.server.Name)

	dir := p.sandbox.Owner
	clean := func(root *os.Root) error { return files.Remove(context.Background(), root, stagingDir) }
	defer dir.Use(onDisk("."), clean) //nolint:errcheck // the next installation tries again
	if err := dir.Use(onDisk("."), clean); err != nil {
		return err
	}
	addShell := func(root *os.Root) error { return root.WriteFile(npxShellName, []byte(npxShell), 0o700) }
	if err := dir.Use(onDisk(stagingDir), addShell); err != nil {
		return err
	}
	if err := p.runLauncher(ctx, l.installCommand(isUpgrade)); err != nil {
		return err
	}

	var environment *os.Root
	err := dir.Use(onDisk(stagingDir), func(staging *os.Root) (err error) {
		if found := installedProgram.FindSubmatch(readStart(staging, foundName)); found != nil {
			want.Origin, want.Program = string(found[1]), string(found[2])
			environment, err = staging.OpenRoot(want.Origin + "/.")
		}
		return err
	})
	if environment == nil {
		return err
	}
	defer environment.Close()

	// The record names no program while two versions are mixed.
	forget := func() error { return dir.Save(installRecord, installation{}) }
	if err := p.session.update(ctx, dir, environment, installDir, forget); err != nil {
		return err
	}
	return dir.Save(installRecord, want)
}

func (p *Process) runLauncher(ctx context.Context, cmd *box.Command) error {
	cmd.Dir, cmd.Env, cmd.Budget = p.command.Dir, p.command.Env, p.command.Budget
	process, err := p.sandbox.Inner.Start(ctx, cmd)
	if err != nil {
		return err
	}
	defer process.Release()
	defer process.Stop(0) //nolint:errcheck // This ends its children. One that is stuck ends with the sandbox.
	defer context.AfterFunc(ctx, func() { _ = process.Stop(0) })()

	p.copyStderr(process)
	result, err := process.Wait()
	if err == nil && result.Code != 0 {
		err = exitError{result}
	}
	return cmp.Or(context.Cause(ctx), err)
}

func readStart(root *os.Root, name string) []byte {
	file, err := hostfs.OpenRegular(root, name)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, unix.PathMax)) // a part names no program
	return text
}
