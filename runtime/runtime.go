// Package runtime keeps sessions and managed processes for each client. It knows backends only through package box.
//
// A [Runtime] has a [Principal] for each client, a Principal has a [Workspace] for each of LangBot's workspaces,
// and a Workspace has sessions. Their locks are taken in that order, and no I/O is done while one is held.
// The work itself is done by the packages below this one.
package runtime

import (
	"context"
	"io"
	"log/slog"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/statedir"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/audit"
	"langbox/runtime/audit/logs"
	"langbox/runtime/backends"
	"langbox/runtime/config"
	"langbox/runtime/provision"
	"langbox/runtime/server"
)

// A Runtime is what all principals share. Set its fields before the first call of a method.
type Runtime struct {
	Backends  []box.Backend // of a family, the first that works is used
	State     *statedir.Run
	Operator  *config.Operator
	Protected []string      // paths that no mount may overlap, besides the state directory
	IdleTTL   time.Duration // how long an unused session lives
	Log       *slog.Logger
	Audit     slog.Handler // gets a record of each command; may be nil
	Storage   provision.Storage
	Ceiling   box.Ceiling // nil if sandboxes have none

	// NewRemote makes the backend for an account. It holds resources only through its sandboxes, and so needs no Close.
	NewRemote func(box.Site) box.Backend
	// MoreMetrics writes the metrics of what the backends share. It may be nil.
	MoreMetrics func(io.Writer)

	once      sync.Once
	shared    parts
	evictions sync.Map // of box.Resource by sandbox id
}

type parts struct {
	backends    *backends.Set
	users       capacity.Ledger
	provisioner *provision.Provisioner
	servers     server.Pool
	audit       *audit.Recorder
}

func (r *Runtime) parts() *parts {
	r.once.Do(func() {
		p := &r.shared
		p.backends = backends.New(r.Backends, r.NewRemote, r.Operator, r.Log)
		p.provisioner = &provision.Provisioner{State: r.State, Storage: &r.Storage, Reserve: r.Operator.Reserve, Log: r.Log}

		pool := &p.provisioner.Spares
		pool.Max, pool.Log = int(r.Operator.Max.Spares), r.Log
		pool.Short = func() bool { return r.CeilingUse().Short != "" }
		pool.Busy = func() bool { return r.CeilingUse().Busy() }

		p.servers.Ceiling = r.CeilingUse
		p.audit = audit.New(r.Audit, r.Operator)
	})
	return &r.shared
}

// Choose returns the backend for a family, whatever images it has. The first backend that works stays the choice.
func (r *Runtime) Choose(ctx context.Context, family box.Family) backends.Choice {
	return r.parts().backends.Choose(ctx, family)
}

// ChooseLocal returns the backend that `local` stands for if a user's config names image. It starts no download.
func (r *Runtime) ChooseLocal(ctx context.Context, user box.User, image string) backends.Choice {
	return r.parts().backends.ChooseLocal(ctx, backends.Client{User: user, Image: image})
}

// Probe returns a recent answer of a backend, checked against the operator's file.
func (r *Runtime) Probe(ctx context.Context, backend box.Backend) (box.Abilities, error) {
	return r.parts().backends.Probe(ctx, backend)
}

// CountRefusal counts an error by its class. An error with no class is not a refusal.
func (r *Runtime) CountRefusal(err error) { r.parts().audit.CountRefusal(err) }

// Logs returns the recent commands of all sessions, and the standard error of all managed processes.
func (r *Runtime) Logs() *logs.Store { return &r.parts().audit.Logs }

// WriteMetrics writes the runtime's metrics and the process's, in Prometheus's text format.
func (r *Runtime) WriteMetrics(w io.Writer) {
	shared := r.parts()
	now := audit.Gauges{Ceiling: r.CeilingUse()}
	now.Sessions, now.Processes = shared.users.Total()
	now.Spares = shared.provisioner.Spares.Ready(func(provision.Key) bool { return true })
	shared.audit.WriteMetrics(w, now)
	if r.MoreMetrics != nil {
		r.MoreMetrics(w)
	}
}

// Close releases the spare sandboxes and the backends. Close every principal first.
func (r *Runtime) Close(ctx context.Context) error {
	r.parts().provisioner.Spares.Close()
	return r.parts().backends.Close(ctx)
}
