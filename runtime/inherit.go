package runtime

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/statedir"
	"langbox/runtime/managed"
)

const resumedTogether = 32

var errSuspended = box.ErrShuttingDown.Errorf("the runtime is restarting")

// Suspend is [Principal.Close], but leaves the sessions that can outlive the daemon to the next. It ends their commands.
func (p *Principal) Suspend() { p.end(errSuspended) }

func (s *session) isSuspended() bool {
	return s.estate != "" && errors.Is(context.Cause(s.ctx), errSuspended)
}

// detach reports whether it has left the sandbox to the next daemon.
func (s *session) detach() bool {
	sandbox, ok := s.sandbox.(box.Detacher)
	return ok && s.isSuspended() && sandbox.Detach(statedir.Patience) == nil
}

// A Bequest is a principal that an earlier daemon has left.
type Bequest struct {
	Note json.RawMessage // from [Principal.Bequeath]

	runtime  *Runtime
	dir      string
	client   clientRecord
	sessions map[string]sessionRecord // by the sandbox's folder
}

// Bequests returns what the inherited runs hold. Claim them before the first
// request, and then sweep the state folder: that ends all that was not taken over.
func (r *Runtime) Bequests() (bequests []*Bequest) {
	byName := map[string]*Bequest{}
	var sandboxes []string
	for _, run := range r.State.Inherited {
		entries, err := os.ReadDir(run)
		r.noteDamage(run, err)
		for _, entry := range entries {
			dir := filepath.Join(run, entry.Name())
			if !strings.HasPrefix(entry.Name(), clientPrefix) {
				sandboxes = append(sandboxes, dir)
			} else if client, err := readRecord[clientRecord](filepath.Join(dir, clientFile)); !r.noteDamage(dir, err) {
				byName[entry.Name()] = &Bequest{Note: client.Note, runtime: r, dir: dir, client: client, sessions: map[string]sessionRecord{}}
				bequests = append(bequests, byName[entry.Name()])
			}
		}
	}
	for _, dir := range sandboxes {
		path := filepath.Join(dir, sessionFile)
		if _, err := os.Lstat(path); err != nil {
			continue // it is no sandbox, or one that was being made or removed
		}
		if session, err := readRecord[sessionRecord](path); !r.noteDamage(path, err) && byName[session.Client] != nil {
			byName[session.Client].sessions[dir] = session
		}
	}
	return bequests
}

func (r *Runtime) noteDamage(path string, err error) bool {
	if err != nil {
		r.Log.Warn("a record cannot be read, so what hangs on it is ended", "path", path, "error", err)
	}
	return err != nil
}

// Claim is [Runtime.NewPrincipal] with the bequest's fences and, if the user is the same, its sessions.
// While there are any, their config stands until the next Configure.
func (b *Bequest) Claim(ctx context.Context, identity Identity, sections config.Sections) *Principal {
	r := b.runtime
	if identity.User.UID != b.client.UID || identity.User.GID != b.client.GID {
		clear(b.sessions)
	}
	if len(b.sessions) > 0 {
		sections = sections.With(b.client.Sections)
	}
	p := r.NewPrincipal(identity, sections)
	if len(b.sessions) > 0 && b.client.Managed != bool(p.config.Admission.Required) {
		clear(b.sessions) // an init had tried to turn managed mode off
	}
	estate := filepath.Join(r.State.Dir, filepath.Base(b.dir))
	if r.noteDamage(b.dir, os.Rename(b.dir, estate)) {
		return p
	}
	p.estate, p.note, p.inherited = estate, b.Note, len(b.sessions) > 0
	p.restoreFences()
	var group errgroup.Group
	group.SetLimit(resumedTogether)
	for dir, record := range b.sessions {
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

func (p *Principal) restoreFences() {
	entries, err := os.ReadDir(p.estate)
	p.runtime.noteDamage(p.estate, err)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, entry := range entries {
		path := filepath.Join(p.estate, entry.Name())
		if !strings.HasPrefix(entry.Name(), fencePrefix) || filepath.Ext(path) != "" {
			continue
		}
		if fence, err := readRecord[fenceRecord](path); !p.runtime.noteDamage(path, err) {
			w := p.newWorkspace(Scope{fence.Instance, fence.Workspace, fence.Generation})
			if close(w.open); fence.Grant.Revision+fence.Revoked > 0 {
				w.record = fence.Record
				w.armExpiry()
			}
		}
	}
}

// resume takes over one session, if it would be allowed today.
func (p *Principal) resume(ctx context.Context, dir string, record *sessionRecord) error {
	r := p.runtime
	i := slices.IndexFunc(r.Backends, func(b box.Backend) bool { return b.Engine() == record.Engine })
	if i < 0 {
		return fmt.Errorf("the engine %s is no longer in use", record.Engine)
	}
	backend := r.Backends[i]
	spec, err := record.Spec.spec(backend.Family())
	if err := cmp.Or(err, record.allowed(r.Operator, &spec), p.mayUse(spec.Backend), r.checkHost(backend), vetSources(&spec, p.host(p.Config()))); err != nil {
		return err
	}
	p.mu.Lock()
	w := p.workspaces[record.Namespace]
	var s *session
	if w != nil && w.scope.Generation == record.Generation {
		s, err = w.add(record.ID, &spec, backend)
	}
	p.mu.Unlock()
	if s == nil {
		return cmp.Or(err, errors.New("its workspace has moved on"))
	}
	s.created, s.sandboxID, s.dir, s.room = record.Created, filepath.Base(dir), dir, record.Room
	p.work.Go(func() { s.live(func() error { return s.reattach(ctx, record.Processes) }) })
	defer s.release(true)
	return s.awaitReady(ctx)
}

// openings returns what of the host the operator's file lets a new session have.
func openings(operator *config.Operator, spec *box.Spec) (network bool, paths []string) {
	if spec.Backend == box.Nsjail {
		paths = operator.Jail.ReadOnlyPaths
	}
	return hasScratch(spec.Backend) && spec.Network == box.NetworkOn && operator.Network.Mode == config.NetworkHost, paths
}

// allowed refuses a session that has more than the operator's file would give it now.
func (r *sessionRecord) allowed(operator *config.Operator, spec *box.Spec) error {
	network, paths := openings(operator, spec)
	errs := []error{checkCeiling(operator, spec), onlyIf(r.Room.HostNetwork && !network, errors.New("network.mode is no longer host"))}
	for _, path := range r.Room.HostPaths {
		errs = append(errs, onlyIf(!slices.Contains(paths, path), fmt.Errorf("jail.read_only_paths no longer has %q", path)))
	}
	for _, process := range r.Processes {
		errs = append(errs, onlyIf(process.State.Running, checkCeiling(operator, &box.Spec{Limits: box.Limits(process.Budget)})))
	}
	return cmp.Or(errs...)
}

// reattach is to an inherited session what make is to a new one.
func (s *session) reattach(ctx context.Context, processes []processRecord) (err error) {
	p := s.workspace.principal
	defer func() {
		if err != nil {
			s.dir = "" // it is for the sweep, which also ends what runs there
		}
	}()
	backend, ok := s.backend.(box.Resumer)
	if !ok {
		return errors.ErrUnsupported
	}
	if s.spec.HasHostWorkspace() {
		if s.quota, err = p.runtime.Storage.holdAgain(p.host(p.Config()), s.room.Folder, s.spec.WorkspaceQuotaMB); err != nil {
			return err
		}
	}
	if err := s.holdMounts(p.host(p.Config())); err != nil {
		return err
	}
	budgets := map[string]box.Limits{}
	for _, process := range processes {
		if process.State.Running {
			budgets[process.Handle] = box.Limits(process.Budget)
		}
	}
	var found map[string]box.Process
	if s.sandbox, found, err = backend.Resume(ctx, s.plan(box.Limits(s.room.Limits)), budgets); err != nil {
		return err
	}
	if bool(p.runtime.Operator.RequireLimits) && !s.sandbox.Enforced().Memory {
		return errors.New("it has no limits, and require_limits is set")
	}
	p.runtime.State.Keep(s.dir)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, process := range processes {
		s.adopt(&process, found[process.Handle])
	}
	return nil
}

// adopt is called with the lock held. The process is nil if nothing is left of it.
func (s *session) adopt(past *processRecord, process box.Process) {
	r := &record{
		session: s, handle: past.Handle, budget: box.Limits(past.Budget), counted: make(chan struct{}),
		command: box.Program(append([]string{past.Command}, past.Args...)...),
		fixed:   ProcessInfo{Session: s.id, ID: past.ID, Command: past.Command, Args: past.Args, Dir: past.Dir, EnvKeys: past.EnvKeys},
	}
	if process == nil {
		r.process, s.processes[past.ID] = managed.Past{State: past.State}.Ended(), r
		r.complete()
		close(r.counted)
		return
	}
	p := s.workspace.principal
	p.runtime.processes.take(p.identity.User, config.Unlimited) // it runs, whatever the limits are now
	p.running++
	s.running++
	r.supervise(process, past.State)
	p.runtime.inherited.Store(r.process.Name(), r.process)
}

// InheritedProcesses hands over, by name, the managed processes that have been taken over.
func (r *Runtime) InheritedProcesses() map[string]*managed.Process {
	defer r.inherited.Clear()
	processes := map[string]*managed.Process{}
	for _, value := range r.inherited.Range {
		if process, ok := value.(*managed.Process); ok {
			processes[process.Name()] = process
		}
	}
	return processes
}
