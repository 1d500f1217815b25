// Package daemon builds langbox from its parts, and runs it.
package daemon

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"langbox/box"
	"langbox/daemon/configfile"
	"langbox/internal/gateway/packages"
	"langbox/internal/statedir"
	"langbox/remote/e2b"
	"langbox/runtime"
)

// Options are what the command line chooses. An empty path stands for the default.
type Options struct {
	Version      string
	StateDir     string
	OperatorFile string
	LangBotFile  string // LangBot's config.yaml; the default is none
	Socket       string // [Serve] creates a socket only if this is set

	Host         string
	Port         uint16
	AllowNoToken bool

	// Stdin and Stdout, if set, carry the requests of one LangBot. The daemon and its sessions end with the input.
	Stdin  io.Reader
	Stdout io.Writer

	// Reloads, if set, makes [Serve] apply the operator's file for each value.
	Reloads <-chan os.Signal

	Log   *slog.Logger
	Audit slog.Handler // may be nil

	// InstallAgent writes the agent's program at a path.
	InstallAgent func(path string) error
}

// A Daemon is a runtime with this machine's backends, and the resources to close after the runtime.
type Daemon struct {
	*runtime.Runtime
	Settings *configfile.Operator
	Owner    box.User        // whom the sandboxes of the daemon's own client run as
	Packages *packages.Cache // nil if the cache is off

	options      *Options
	guest        bool // It serves no client, so it leaves the ceiling of a running daemon alone.
	trusted      bool // Every command is the operator's own.
	keepSessions bool // The state directory and the sandboxes stay for the next daemon.
	sweeping     sync.WaitGroup
	placeDaemon  func(context.Context) // puts the daemon in its final cgroup; may be nil
	releases     []func()              // run after the last sandbox has gone
}

// Open returns a daemon that serves no client, and destroys its sandboxes when it is closed.
func Open(o *Options) (*Daemon, error) {
	d := &Daemon{options: o, guest: true}
	if err := d.open(""); err != nil {
		return nil, err
	}
	d.sweep()
	return d, nil
}

// Sweep ends the sessions that a stopped daemon left running, and removes their files.
func Sweep(ctx context.Context, o *Options) error {
	d := &Daemon{options: o, guest: true}
	if err := d.open(statedir.Sweeper); err != nil {
		return err
	}
	err := d.State.Sweep(reclaim)
	d.Choose(ctx, box.Docker) // Probing containerd removes the containers of those sessions.
	return errors.Join(err, d.Close(ctx))
}

// open builds the parts. The daemon can then take over from earlier daemons with the same role.
func (d *Daemon) open(role string) (err error) {
	if d.Settings == nil {
		if err := d.loadSettings(); err != nil {
			return err
		}
	}
	if d.Owner, err = d.Settings.Owner(); err != nil {
		return err
	}
	dir, err := StateDir(d.options.StateDir)
	if err != nil {
		return err
	}
	state, err := statedir.OpenAs(dir, role)
	if err != nil {
		return err
	}

	d.keepSessions = len(state.Inherited) > 0 // A failed start must not destroy the inherited sessions.
	d.Runtime = &runtime.Runtime{
		State: state, Operator: &d.Settings.Operator, IdleTTL: time.Duration(d.Settings.Chats.IdleSec) * time.Second,
		Log: d.options.Log, Audit: d.options.Audit, NewRemote: d.newE2B,
	}
	if err := d.addBackends(); err != nil {
		return errors.Join(err, d.Close(context.Background()))
	}
	return nil
}

// loadSettings reads the operator's file. If this user may not read the machine's file, a guest goes on with the
// default settings. A daemon that serves clients does not, because it would ignore the operator's rules.
func (d *Daemon) loadSettings() (err error) {
	d.Settings, err = configfile.LoadOperator(d.options.OperatorFile)
	if !errors.Is(err, configfile.ErrUnreadable) || !d.guest {
		return err
	}

	d.options.Log.Warn("this user cannot read the operator's file, so the default settings apply",
		"file", configfile.OperatorPath)
	if d.Settings, err = configfile.LoadOperator(os.DevNull); err != nil {
		return err
	}
	d.Settings.Unreadable = true
	return nil
}

func (d *Daemon) newE2B(site box.Site) box.Backend {
	backend := e2b.New(site, d.State, d.Log)
	backend.Filtered = d.Operator.Network.RestrictsInternet()
	backend.AllowNoToken = bool(d.Operator.E2B.AllowNoToken)
	backend.Reserve = d.Operator.Reserve
	return backend
}

// sweep ends what earlier runs have left, so it must come after a takeover.
func (d *Daemon) sweep() {
	d.sweeping.Go(func() {
		if err := d.State.Sweep(reclaim); err != nil {
			d.Log.Warn("could not clean up after an earlier run", "error", err)
		}
		if !d.guest {
			d.State.PruneWritableDirs()
		}
	})
}

// Close releases the parts, even if ctx has ended.
func (d *Daemon) Close(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	err := d.Runtime.Close(ctx)
	if d.Packages != nil {
		d.Packages.Close()
	}
	d.sweeping.Wait()

	if d.keepSessions {
		d.State.Detach()
	} else {
		err = errors.Join(err, d.State.Close(reclaim))
	}
	for _, release := range d.releases {
		release()
	}
	return err
}

// StateDir returns dir, or the default state directory if dir is "".
func StateDir(dir string) (string, error) {
	if dir != "" {
		return dir, nil
	}
	// Newer LangBots keep mounted files in this directory too, and no mount may overlap the state directory.
	if dir := os.Getenv("LANGBOT_BOX_DATA_DIR"); dir != "" {
		return filepath.Join(dir, ".langbox"), nil
	}
	return statedir.Default()
}
