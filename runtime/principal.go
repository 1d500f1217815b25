package runtime

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/admission/capacity"
	"langbox/runtime/admission/policy"
	"langbox/runtime/config"
	"langbox/runtime/files/artifacts"
	"langbox/runtime/readiness"
	"langbox/runtime/session"
	"langbox/runtime/session/store"
)

// An Identity is who a client is.
type Identity struct {
	User    box.User `json:"user"`
	Workdir string   `json:"workdir"` // relative paths of its config start here

	// Env is what [ClientEnv] keeps of the client's variables, and nil stands for the daemon's own.
	// The client chooses their values, which may be secrets.
	Env []string `json:"env"`

	// Anonymous says that the client connects over TCP with no token. It may then not use Host.
	Anonymous bool `json:"-"`
}

// ClientEnv returns, sorted, the variables of a client that matter to the runtime. It is never nil.
// The variables by which LangBot launches a runtime are left out: they change with each launch, and one is a secret.
func ClientEnv(environ []string) []string {
	env := []string{}
	for _, entry := range environ {
		switch name, _, _ := strings.Cut(entry, "="); name {
		case "LANGBOT_BOX_CONTROL_TOKEN", "LANGBOT_BOX_TRUSTED_INSTANCE_UUID", "LANGBOT_BOX_CONFIG":
		case "HOME", "PATH", "LANG", "LC_ALL", "LC_CTYPE", "TERM":
			env = append(env, entry)
		default:
			if strings.HasPrefix(name, "E2B_") || strings.HasPrefix(name, "LANGBOT_BOX_") {
				env = append(env, entry)
			}
		}
	}
	slices.Sort(env)
	return env
}

// A Principal is one client's part of the runtime: its config, workspaces and sessions.
type Principal struct {
	*parts
	runtime  *Runtime
	identity Identity
	ctx      context.Context // ends at Close
	cancel   context.CancelCauseFunc
	work     sync.WaitGroup // added to with mu held, and only before ctx ends

	capacity  *capacity.Account
	history   session.History
	readiness readiness.Checker
	artifacts artifacts.Cache
	store     atomic.Pointer[store.Store] // nil unless its sessions outlive the daemon
	config    atomic.Pointer[config.Box]  // replaced with mu held

	configuring sync.Mutex // makes each Configure and Persist one step; taken before mu

	mu         sync.Mutex // guards the rest
	sections   config.Sections
	configErr  error      // set while the config from start-up is bad
	family     box.Family // in effect; it follows the config once no session is left
	configured bool       // Configure has succeeded, so the config names the image that the client wants
	inherited  bool       // the config is an earlier daemon's, and does not restrict the next config
	note       json.RawMessage
	workspaces map[string]*Workspace           // the current generations, by namespace
	sessions   map[*session.Session]*Workspace // of every generation
}

// NewPrincipal adds a client. If its first config is bad, it has no backend until Configure succeeds.
func (r *Runtime) NewPrincipal(identity Identity, sections config.Sections) *Principal {
	if identity.Env == nil {
		identity.Env = ClientEnv(os.Environ())
	}
	p := &Principal{
		parts: r.parts(), runtime: r, identity: identity, workspaces: map[string]*Workspace{},
		sessions: map[*session.Session]*Workspace{},
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	p.capacity = p.users.NewAccount(identity.User.UID)
	p.readiness = readiness.Checker{Lifetime: p.ctx, Provisioner: p.provisioner, Log: r.Log}
	p.artifacts.Dir, p.artifacts.Reserve = filepath.Join(r.State.Dir, "cache-"+rand.Text()), r.Operator.Reserve
	p.sections = p.sections.With(sections)
	c, err := p.parse(p.sections)
	p.configErr = err
	if err != nil {
		r.Log.Error("bad box config", "error", err)
		c, _ = config.Sections{}.Parse(identity.Workdir) // the defaults are valid
	}
	c.InstanceID = cmp.Or(box.Getenv(identity.Env, "LANGBOT_BOX_INSTANCE_ID"), c.InstanceID)
	p.family = c.Backend
	p.config.Store(c)
	return p
}

// Identity returns who the client is.
func (p *Principal) Identity() Identity { return p.identity }

// Config returns the config in force. It is never changed in place.
func (p *Principal) Config() *config.Box { return p.config.Load() }

func (p *Principal) rules() policy.Rules {
	return policy.Rules{Operator: p.runtime.Operator, Config: p.Config(), Anonymous: p.identity.Anonymous}
}

func (p *Principal) host(c *config.Box) *hostfs.Host {
	r, user := p.runtime, p.identity.User
	return &hostfs.Host{
		User: user, HostRoot: c.HostRoot, SkillsRoot: c.SkillsRoot, Writable: r.State.WritableDirs(user.UID),
		Roots: r.Operator.MountRoots, Programs: r.Operator.JailPaths,
		Protected: append([]string{r.State.Root}, r.Protected...),
	}
}

// ownDirs returns the directories that hold LangBot's secrets and its tenants' files.
func (p *Principal) ownDirs(c *config.Box) []string {
	return []string{p.identity.Workdir, filepath.Dir(c.HostRoot), c.HostRoot, c.DefaultWorkspace, c.SkillsRoot}
}

// DeleteAll deletes every session, and the spare sandboxes of its user. The principal stays usable.
func (p *Principal) DeleteAll(ctx context.Context) error {
	p.mu.Lock()
	stopping := p.stopAllLocked(box.ErrShuttingDown.Errorf("the runtime was shut down"))
	p.mu.Unlock()
	p.provisioner.Spares.Drop(ctx, p.ownsShape)
	return waitAll(ctx, stopping)
}

func (p *Principal) stopAllLocked(cause error) []*session.Session {
	return stopAll(slices.Collect(maps.Keys(p.sessions)), cause)
}

func stopAll(sessions []*session.Session, cause error) []*session.Session {
	for _, s := range sessions {
		s.Stop(cause)
	}
	return sessions
}

// waitAll returns once the sessions have stopped. Its error says why something of them is left.
func waitAll(ctx context.Context, sessions []*session.Session) (err error) {
	for _, s := range sessions {
		err = errors.Join(err, s.Wait(ctx)) // one failure is no reason to return before the others have stopped
	}
	return err
}

// Close deletes every session, and refuses new ones.
func (p *Principal) Close() {
	p.end(box.ErrShuttingDown.Errorf("the runtime is shutting down"))
	if !errors.Is(context.Cause(p.ctx), session.ErrSuspended) {
		p.store.Swap(nil).Remove()
	}
}

// Suspend is [Principal.Close], but leaves the sessions that can outlive the daemon to the next daemon.
// It ends their commands.
func (p *Principal) Suspend() { p.end(session.ErrSuspended) }

func (p *Principal) end(cause error) {
	p.mu.Lock()
	p.cancel(cause)
	p.stopAllLocked(cause)
	p.mu.Unlock()
	p.work.Wait()
	p.readiness.Wait()
	p.provisioner.Spares.Drop(context.Background(), p.ownsShape)
	p.history.Trim(0)
	p.artifacts.Clear()
}
