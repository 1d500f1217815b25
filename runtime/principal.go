package runtime

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/artifacts"
)

// An Identity is who a client is.
type Identity struct {
	User    box.User `json:"user"`
	Workdir string   `json:"workdir"` // relative paths of its config start here

	// Env is what [ClientEnv] keeps of its variables, and nil stands for the daemon's own.
	// Their values are the client's to choose, and may be secrets.
	Env []string `json:"env"`

	// Anonymous says that it connects over TCP with no token. It may then not use Host.
	Anonymous bool `json:"-"`
}

// A Principal is one client's part of the runtime: its config, workspaces and sessions.
type Principal struct {
	runtime  *Runtime
	identity Identity
	ctx      context.Context // ends at Close
	cancel   context.CancelCauseFunc
	work     sync.WaitGroup

	configuring sync.Mutex // makes each Configure one step
	examiner    examiner
	artifacts   artifacts.Cache

	// mu guards the rest, and the marked fields of workspaces and sessions.
	mu         sync.Mutex
	sections   config.Sections
	config     *config.Box
	configErr  error      // set while the config from start-up is bad
	family     box.Family // in effect: it follows the config once no session is left
	inherited  bool       // the config is an earlier daemon's, and binds no later one
	estate     string     // the folder of its records, if it outlives the daemon
	note       json.RawMessage
	workspaces map[string]*Workspace
	sessions   map[*session]struct{} // of every workspace and generation
	running    int                   // managed processes
	completed  []*record             // oldest first
}

// NewPrincipal adds a client. If its first config is bad, it has no backend until Configure succeeds.
func (r *Runtime) NewPrincipal(identity Identity, sections config.Sections) *Principal {
	if identity.Env == nil {
		identity.Env = ClientEnv(os.Environ())
	}
	p := &Principal{runtime: r, identity: identity, workspaces: map[string]*Workspace{}, sessions: map[*session]struct{}{}}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	p.artifacts.Dir = filepath.Join(r.State.Dir, "cache-"+rand.Text())
	p.sections = p.sections.With(sections)
	if p.config, p.configErr = p.parse(p.sections); p.configErr != nil {
		r.Log.Error("bad box config", "error", p.configErr)
		p.config, _ = config.Sections{}.Parse(identity.Workdir) // the defaults are good
	}
	p.config.InstanceID = cmp.Or(box.Getenv(identity.Env, "LANGBOT_BOX_INSTANCE_ID"), p.config.InstanceID)
	p.family = p.config.Backend
	return p
}

func (p *Principal) parse(sections config.Sections) (*config.Box, error) {
	parsed, err := sections.ParseAt(p.identity.Workdir, box.Getenv(p.identity.Env, "HOME"))
	if err != nil {
		return nil, err
	}
	parsed.Limits.MaxSessions = min(parsed.Limits.MaxSessions, p.runtime.Operator.Max.Sessions)
	return parsed, p.mayUse(parsed.Backend)
}

func (p *Principal) mayUse(family box.Family) error {
	if family == box.Host && p.identity.Anonymous {
		return box.ErrInvalid.Errorf("backend host runs commands with no isolation, and so needs LANGBOT_BOX_CONTROL_TOKEN over TCP")
	}
	return nil
}

// Configure replaces top-level keys of the config. On failure nothing changes.
// It succeeds without a usable backend, and disturbs no session unless the policy of managed mode changes.
func (p *Principal) Configure(update config.Sections) error {
	p.configuring.Lock()
	defer p.configuring.Unlock()
	p.mu.Lock()
	sections := p.sections.With(update)
	p.mu.Unlock()
	parsed, err := p.parse(sections)
	if err != nil {
		return err
	}
	if err := p.makeDefaultWorkspace(parsed); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.config
	switch {
	case parsed.NetworkMode != old.NetworkMode && len(p.sessions) > 0:
		return box.ErrInvalid.Errorf("file_transfer_mode cannot change while there are sessions")
	case p.inherited:
	case old.InstanceID != "" && cmp.Or(parsed.InstanceID, old.InstanceID) != old.InstanceID:
		return box.ErrInvalid.Errorf("instance_id is fixed, and differs from the one that the runtime has")
	default:
		parsed.InstanceID, parsed.Admission = cmp.Or(old.InstanceID, parsed.InstanceID), parsed.Admission.After(old.Admission)
	}
	if (parsed.Admission.Required || old.Admission.Required) && parsed.Admission.Policy != old.Admission.Policy {
		p.evictAll(box.ErrNotAdmitted.Errorf("the policy of managed mode changed"))
	}
	p.sections, p.config, p.configErr, p.inherited = sections, parsed, nil, false
	if parsed.Admission.Required && !old.Admission.Required {
		p.armExpiries()
	}
	p.save()
	p.trimCompleted()
	if p.ctx.Err() == nil {
		p.work.Go(func() { p.warmUp(parsed.Image) })
	}
	return nil
}

func (p *Principal) warmUp(image string) {
	choice := p.Backend(p.ctx)
	if choice.Err != nil && p.ctx.Err() == nil {
		p.runtime.Log.Warn("no backend", "error", choice.Err)
	}
	if p.Config().Admission.Required {
		p.Readiness(p.ctx) // so that the first probe of a deployment need not wait for the proof
	}
	if fetcher, ok := choice.Backend.(box.ImageFetcher); ok && choice.Err == nil {
		fetcher.Prefetch(image, p.identity.User)
	}
}

func (p *Principal) makeDefaultWorkspace(c *config.Box) error {
	if c.NetworkMode {
		return nil
	}
	if !underMountRoots(c, c.DefaultWorkspace) {
		return box.ErrInvalid.Errorf("local.default_workspace %q is outside local.allowed_mount_roots", c.DefaultWorkspace)
	}
	dir, err := p.host(c).Open(c.DefaultWorkspace, true)
	if err != nil {
		return box.ErrInvalid.Errorf("local.default_workspace %w", err)
	}
	return dir.Close()
}

func underMountRoots(c *config.Box, path string) bool {
	path = hostfs.ResolveSetting(path)
	return slices.ContainsFunc(c.MountRoots, func(root string) bool { return box.Within(path, hostfs.ResolveSetting(root)) })
}

func (p *Principal) host(c *config.Box) *hostfs.Host {
	r := p.runtime
	return &hostfs.Host{User: p.identity.User, HostRoot: c.HostRoot, Roots: r.Operator.MountRoots, Protected: append([]string{r.State.Root}, r.Protected...)}
}

// Config returns the config in force. It is never changed in place.
func (p *Principal) Config() *config.Box {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.config
}

// Backend returns the backend of a session that does not name one.
func (p *Principal) Backend(ctx context.Context) Choice { return p.choose(ctx, "", box.Account{}) }

func (p *Principal) choose(ctx context.Context, asked box.Family, account box.Account) Choice {
	p.mu.Lock()
	if len(p.sessions) == 0 {
		p.family = p.config.Backend
	}
	family, enabled, configErr := cmp.Or(asked, p.family), p.config.Enabled, p.configErr
	p.mu.Unlock()
	switch err := p.mayUse(family); {
	case configErr != nil:
		return Choice{Err: box.ErrUnavailable.Errorf("bad box config: %w", configErr)}
	case !enabled:
		return Choice{Err: box.ErrUnavailable.Errorf("Box is turned off: box.enabled is false")}
	case err != nil:
		return Choice{Err: err}
	case family == box.E2B:
		return p.chooseRemote(ctx, account)
	}
	return p.runtime.Choose(ctx, family)
}

var markerName = regexp.MustCompile(`^\.langbot-box-volume-probe-[0-9a-f]{32}$`)

// ReadMarker returns the file by which LangBot checks that it shares the default workspace with us.
func (p *Principal) ReadMarker(name string) ([]byte, error) {
	const maxSize = 1024
	if !markerName.MatchString(name) {
		return nil, box.ErrNotReady.Errorf("marker_name is not the name of a shared-volume probe")
	}
	c := p.Config()
	host := p.host(c)
	dir, err := host.Open(c.DefaultWorkspace, false)
	if err != nil {
		return nil, box.ErrNotReady.Errorf("the default workspace %w", err)
	}
	defer dir.Close()
	content, err := host.ReadFile(dir, name, maxSize+1)
	if err != nil {
		return nil, box.ErrNotReady.Errorf("read the marker in %s: %w", dir.Name(), err)
	}
	if len(content) == 0 || len(content) > maxSize {
		return nil, box.ErrNotReady.Errorf("the marker must hold 1 to %d bytes", maxSize)
	}
	return content, nil
}

// Counts is what a principal holds.
type Counts struct{ Sessions, Creating, Closing, Running, Completed int }

// Counts returns the counts over all workspaces.
func (p *Principal) Counts() Counts {
	p.mu.Lock()
	defer p.mu.Unlock()
	counts := Counts{Running: p.running, Completed: len(p.completed)}
	for s := range p.sessions {
		switch {
		case s.ctx.Err() != nil:
			counts.Closing++
		case !isClosed(s.ready):
			counts.Creating++
		default:
			counts.Sessions++
		}
	}
	return counts
}

// DeleteAll deletes every session. The principal stays usable.
func (p *Principal) DeleteAll(ctx context.Context) error {
	p.mu.Lock()
	gone := p.evictAll(box.ErrShuttingDown.Errorf("the runtime was shut down"))
	p.mu.Unlock()
	return awaitAll(ctx, gone)
}

// evictAll is called with the lock held.
func (p *Principal) evictAll(why error) (gone []<-chan struct{}) {
	for s := range p.sessions {
		s.cancel(why)
		gone = append(gone, s.gone)
	}
	return gone
}

// Close deletes every session, and refuses new ones.
func (p *Principal) Close() {
	p.end(box.ErrShuttingDown.Errorf("the runtime is shutting down"))
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.estate != "" && !errors.Is(context.Cause(p.ctx), errSuspended) {
		_ = statedir.Remove(p.estate) // what stays goes with the run's folder
		p.estate = ""
	}
}

func (p *Principal) end(why error) {
	p.mu.Lock()
	p.cancel(why)
	p.mu.Unlock()
	p.work.Wait()
	p.artifacts.Clear()
}
