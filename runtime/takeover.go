package runtime

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"golang.org/x/sync/errgroup"

	"langbox/box"
	"langbox/runtime/admission/policy"
	"langbox/runtime/config"
	"langbox/runtime/provision"
	"langbox/runtime/session/store"
)

const concurrentResumes = 32

// Persist makes the principal's later sessions outlive this daemon.
// The next daemon recognises the principal by the note, which replaces any earlier note.
func (p *Principal) Persist(note any) {
	p.configuring.Lock()
	defer p.configuring.Unlock()
	text, err := json.Marshal(note)
	if err != nil {
		p.runtime.Log.Warn("a record was not written, so a restart may end sessions", "error", err)
		return
	}
	if p.store.Load() == nil {
		p.store.Store(store.Create(p.runtime.State, p.runtime.Log))
	}
	p.mu.Lock()
	p.note = text
	p.mu.Unlock()
	p.save()
}

func (p *Principal) save() {
	p.store.Load().SaveClient(func() store.Client {
		p.mu.Lock()
		defer p.mu.Unlock()
		return store.Client{
			UID: p.identity.User.UID, GID: p.identity.User.GID, Sections: p.sections, Managed: p.rules().Managed(), Note: p.note,
		}
	})
}

// save writes the record of the workspace's newest generation, which may be newer than w.
func (w *Workspace) save() {
	p := w.principal
	p.store.Load().SaveFence(w.namespace, func() store.Fence {
		p.mu.Lock()
		defer p.mu.Unlock()
		newest := p.workspaces[w.namespace]
		return store.Fence{
			Instance: w.scope.Instance, Workspace: w.scope.Workspace, Generation: newest.scope.Generation,
			Record: newest.grantRecord(),
		}
	})
}

// A SavedClient is a principal that an earlier daemon has left.
type SavedClient struct {
	Note json.RawMessage // from [Principal.Persist]

	runtime *Runtime
	saved   *store.Saved
}

// SavedClients returns the clients of the inherited runs. Restore them before the first
// request, and then sweep the state directory, which ends everything that was not taken over.
func (r *Runtime) SavedClients() (clients []*SavedClient) {
	for _, saved := range store.Load(r.State, r.Log) {
		clients = append(clients, &SavedClient{Note: saved.Note, runtime: r, saved: saved})
	}
	return clients
}

// Restore is [Runtime.NewPrincipal] with the saved fences and, if the user is the same, the saved sessions.
// If there are sessions, their config stays in force until the next Configure.
func (c *SavedClient) Restore(ctx context.Context, identity Identity, sections config.Sections) *Principal {
	r, saved := c.runtime, c.saved
	if identity.User.UID != saved.UID || identity.User.GID != saved.GID {
		clear(saved.Sessions)
	}
	if len(saved.Sessions) > 0 {
		sections = sections.With(saved.Sections)
	}
	p := r.NewPrincipal(identity, sections)
	if saved.Managed != p.rules().Managed() {
		clear(saved.Sessions) // an init had tried to turn managed mode off
	}
	records, fences := saved.Open(r.State, r.Log)
	p.store.Store(records)
	p.mu.Lock()
	p.note, p.inherited = c.Note, len(saved.Sessions) > 0
	for _, fence := range fences {
		w := p.addWorkspaceLocked(Scope{fence.Instance, fence.Workspace, fence.Generation}, fence.Record)
		w.resetExpiry()
		close(w.ready)
	}
	p.mu.Unlock()
	var group errgroup.Group
	group.SetLimit(concurrentResumes)
	for dir, record := range saved.Sessions {
		group.Go(func() error {
			if err := p.resume(ctx, dir, &record); err != nil {
				r.Log.Warn("session not taken over", "session", record.ID, "error", err)
			}
			return nil
		})
	}
	_ = group.Wait()
	return p
}

// resume takes over one session, if the same session could be created now.
func (p *Principal) resume(ctx context.Context, dir string, record *store.Session) error {
	backend, err := p.backends.ForEngine(record.Engine)
	if err != nil {
		return err
	}
	spec, err := record.Spec.Decode()
	if err != nil {
		return err
	}
	rules, traits := p.rules(), backend.Traits()
	if err := checkRecord(rules, traits, spec, record); err != nil {
		return err
	}
	p.mu.Lock()
	w := p.workspaces[record.Namespace]
	p.mu.Unlock()
	if w == nil || w.scope.Generation != record.Generation {
		return errors.New("its workspace has a newer generation, or no record")
	}
	options := w.sessionOptions(record.ID, spec, backend)
	options.Created, options.Inherited = record.Created, record.Processes
	lease, err := w.start(options, func(ctx context.Context, r *provision.Request) (*provision.Sandbox, error) {
		sandbox, err := p.provisioner.Resume(ctx, r, dir, record.Layout, record.Budgets())
		if err != nil {
			return nil, err
		}
		if err := policy.CheckEnforced(rules.Operator, traits, sandbox.Inner.Enforced()); err != nil {
			return nil, errors.Join(err, sandbox.Close(ctx))
		}
		p.runtime.State.Keep(dir)
		return sandbox, nil
	})
	if lease == nil {
		return cmp.Or(err, errors.New("another session has its id"))
	}
	defer lease.Release(true)
	if err := lease.WaitStarted(ctx); err != nil {
		return err
	}
	p.recordStart("", backend)
	return nil
}

// checkRecord makes the checks that a new session and its processes would have to pass.
func checkRecord(rules policy.Rules, traits box.Traits, spec *box.Spec, record *store.Session) error {
	if err := rules.CheckSession(record.ID, spec); err != nil {
		return err
	}
	if err := rules.CheckIsolation(traits); err != nil {
		return err
	}
	for _, budget := range record.Budgets() {
		if err := rules.CheckLimits(budget); err != nil {
			return err
		}
	}
	return rules.CheckResources(record.Layout.Resources(), spec, traits)
}
