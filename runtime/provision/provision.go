// Package provision turns an accepted spec into a running sandbox: it opens the mounts,
// sets up the storage, calls the backend, and undoes all of that on failure or at the end.
package provision

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/admission/policy"
	"langbox/runtime/owner"
	"langbox/runtime/provision/spares"
)

const (
	prepareTimeout = 2 * time.Minute // of a spare
	closeTimeout   = time.Minute
	maxStarts      = 5 // of one sandbox, while the host is changing
)

// A Provisioner makes sandboxes in one run of the state directory.
type Provisioner struct {
	State   *statedir.Run
	Storage *Storage
	Spares  spares.Pool[Key, *Sandbox]
	Reserve disk.Reserve
	Log     *slog.Logger
}

// A Request describes a sandbox whose spec has passed the policy.
type Request struct {
	box.Session // without its Binds and Disks
	Spec        *box.Spec
	Backend     box.Backend
	Resources   policy.Resources
	Host        *hostfs.Host
	Hidden      []string // the client's own directories
	Env         []string // the client's variables
	HostPorts   []uint16 // see [box.Shape]

	Owner  *owner.Owner // nil if nothing but the workspace outlives the sandbox
	Shared string       // if set, the host's directory that appears at [box.SharedPath]

	NetworkMode  bool // LangBot cannot see the workspace
	RequireQuota bool // a quota that is not in force is an error
}

// A Layout is how a sandbox was set up. It is part of the session's record.
type Layout struct {
	Limits    box.Limits `json:"limits"`
	Workspace string     `json:"folder"` // on the host
	ReadOnly  bool       `json:"read_only"`
	Mounts    string     `json:"mounts"` // their fingerprint; see [Sandbox.Current]
	// Mount paths for which the workspace had no room; see [Sandbox.Current].
	Skipped []string `json:"skipped,omitempty"`
	// The version of each skill that has a layer, by mount path; see [Sandbox.Current].
	Layers map[string]int64 `json:"layers,omitempty"`
	Bounds Bounds           `json:"bounds"`

	ScratchDir  string   `json:"scratch_dir,omitempty"` // if the scratch space is bounded and on disk
	HostNetwork bool     `json:"host_network,omitempty"`
	HostPaths   []string `json:"host_paths,omitempty"`
}

// Resources returns what the sandbox was given.
func (l *Layout) Resources() policy.Resources {
	return policy.Resources{
		Limits: l.Limits, ScratchMB: l.Bounds.ScratchMB, HostNetwork: l.HostNetwork, HostPaths: l.HostPaths,
	}
}

// A Sandbox is a backend's sandbox together with what it holds on the host.
type Sandbox struct {
	Inner     box.Sandbox
	ID, Dir   string
	Layout    Layout
	Inherited map[string]box.Process // after Resume: the managed processes, by handle
	WasSpare  bool
	Owner     *owner.Dir // nil if the request has no owner

	shape   box.Shape
	request *Request
	store   string // the resolved directory of all skills
	storage *Storage
	reserve disk.Reserve
	log     *slog.Logger
	mounted atomic.Pointer[mounted] // replaced under mu
	usage   atomic.Pointer[usage]   // at the last check of the quota

	// mu makes each change to the sandbox's files one step. No other lock is held while it is.
	mu    sync.Mutex
	held  []func()          // guarded by mu; these release quotas and artifacts
	disks map[uint64]string // guarded by mu; the tops of the writable mounts' disks, by device
}

// A Key is a shape as the pool of spares compares it.
type Key struct {
	UID  int
	rest string
}

func (p *Provisioner) newSandbox(shape box.Shape, dir string) *Sandbox {
	shape.ID, shape.Dir = filepath.Base(dir), dir
	return &Sandbox{
		ID: shape.ID, Dir: dir, shape: shape, storage: p.Storage, reserve: p.Reserve, log: p.Log,
		disks: map[uint64]string{},
	}
}

func (r *Request) shape() box.Shape {
	shape := box.Shape{
		Owner: r.Host.User, Env: r.Env, Image: r.Spec.Image, Network: r.Spec.Network, HostPorts: r.HostPorts,
		Limits: r.Resources.Limits, ReadOnlyRoot: r.Spec.ReadOnlyRoot,
	}
	if r.Backend.Traits().HostPrograms {
		for _, dir := range r.Hidden {
			shape.Hidden = append(shape.Hidden, hostfs.ResolveSetting(dir))
		}
	}
	return shape
}

// Create opens the request's mounts, gets a prepared sandbox, and attaches it. On failure, nothing is left.
func (p *Provisioner) Create(ctx context.Context, r *Request) (*Sandbox, error) {
	shape := r.shape()
	shape.MountPoints = r.mountPoints()
	spare, done := p.takeSpare(ctx, r, shape)
	var spareErr error
	defer func() { done(spareErr) }()
	if spare != nil {
		switch err := spare.serve(ctx, r); {
		case err == nil:
			return spare, nil
		case errors.Is(err, errSpare):
			spareErr = err
		default:
			return nil, err
		}
	}

	for starts := 1; ; starts++ {
		_, dir, err := p.State.NewSandbox()
		if err != nil {
			return nil, err
		}
		s := p.newSandbox(shape, dir)
		if err = s.serve(ctx, r); err == nil {
			return s, nil
		}
		if !errors.Is(err, box.ErrHostChanged) || starts == maxStarts {
			return nil, err
		}
	}
}

// takeSpare is [spares.Pool.Take] for a request.
func (p *Provisioner) takeSpare(ctx context.Context, r *Request, shape box.Shape) (_ *Sandbox, done func(error)) {
	traits := r.Backend.Traits()
	// A spare may have scratch space there.
	if !traits.Spares || p.Spares.Max == 0 || p.Reserve.Check(p.State.Root, 0) != nil {
		return nil, func(error) {}
	}
	backend, scratchMB := r.Backend, r.Resources.ScratchMB
	key := Key{shape.Owner.UID, fmt.Sprintf("%s %#v %d", traits.Engine, shape, scratchMB)}
	shape.Spare = true
	return p.Spares.Take(ctx, key, func(ctx context.Context) (*Sandbox, error) {
		ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
		defer cancel()
		_, dir, err := p.State.NewSandbox()
		if err != nil {
			return nil, err
		}
		s := p.newSandbox(shape, dir)
		if err := s.prepare(ctx, backend, scratchMB); err != nil {
			return nil, errors.Join(err, s.Close(ctx))
		}
		return s, nil
	})
}

// mountPoints is [box.Traits.MountPoints] for mounts that are not open yet.
// The skills in a workspace are no part of its shape, unless the backend fixes its mounts.
func (r *Request) mountPoints() []box.MountPoint {
	fixed, workspace := r.Backend.Traits().FixedMounts, r.Spec.Workspace
	points := []box.MountPoint{{Target: path.Clean(workspace.MountPath), IsDir: true, ReadOnly: fixed && r.readOnly()}}
	for _, m := range r.ownMounts() {
		points = append(points, box.MountPoint{Target: m.MountPath, IsDir: true, ReadOnly: fixed && m.Mode == box.ReadOnly})
	}
	for _, m := range r.Spec.Mounted() {
		nested := slices.ContainsFunc(points, func(parent box.MountPoint) bool {
			return box.Within(m.MountPath, parent.Target)
		})
		if nested && !fixed {
			continue
		}
		if mode := r.Host.Stat(m.HostPath).Mode; mode != 0 { // a missing source is not mounted
			_, isSkill := skillIn(hostfs.ResolveSetting(r.Host.SkillsRoot), r.Spec, m)
			points = append(points, box.MountPoint{
				Target: m.MountPath, IsDir: mode&unix.S_IFMT == unix.S_IFDIR,
				ReadOnly: fixed && (m.Mode == box.ReadOnly || isSkill),
			})
		}
	}
	return points
}

// readOnly reports whether the workspace is read-only.
// Scratch space is writable whatever the mode, except in network mode, where it is the only workspace.
func (r *Request) readOnly() bool {
	return r.Spec.Workspace.Mode == box.ReadOnly && (r.Spec.HasHostWorkspace() || r.NetworkMode)
}

func (s *Sandbox) prepare(ctx context.Context, backend box.Backend, scratchMB int) error {
	traits, full := backend.Traits(), s.reserve.Check(s.Dir, 0)
	// A container's root cannot be in memory. A spare would keep its small /tmp after the disk has been freed.
	if full != nil && (s.shape.Spare || traits.Container && !s.shape.ReadOnlyRoot) {
		return full
	}
	s.shape.Scratch = s.storage.scratch(&s.shape, scratchMB, full, s.log)
	inner, err := backend.Prepare(ctx, &s.shape)
	if err == nil {
		s.Inner = inner
	}
	return explain(ctx, traits, err)
}

func explain(ctx context.Context, traits box.Traits, err error) error {
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && box.ClassOf(err) == "":
		return fmt.Errorf("%s could not start the sandbox: %w", traits.Engine, err)
	}
	return err
}

// errSpare marks the failure of a spare. A sandbox that is made on demand may still work.
var errSpare = errors.New("attach")

// serve makes s the request's sandbox, and prepares s first unless it is a spare. On failure, it closes s.
func (s *Sandbox) serve(ctx context.Context, r *Request) (err error) {
	defer func() {
		if err == nil {
			return
		}
		if err := s.Close(ctx); err != nil {
			s.log.Error("session not fully removed", "session", r.Label, "error", err)
		}
	}()
	s.request, s.store, s.WasSpare = r, hostfs.ResolveSetting(r.Host.SkillsRoot), s.Inner != nil
	s.Layout = Layout{Limits: r.Resources.Limits, HostNetwork: r.Resources.HostNetwork, HostPaths: r.Resources.HostPaths}
	binds, quota, err := s.openMounts()
	defer closeSources(binds)
	if err != nil {
		return err
	}
	if err := s.storage.require(r.RequireQuota, "the workspace", quota); err != nil {
		return err
	}

	traits := r.Backend.Traits()
	if !s.WasSpare {
		if s.shape.MountPoints, err = traits.MountPoints(binds); err != nil {
			return err
		}
		if err := s.prepare(ctx, r.Backend, r.Resources.ScratchMB); err != nil {
			return err
		}
	}
	s.Layout.ScratchDir, s.Layout.Bounds = s.shape.Scratch.Dir, boundsOf(traits, &s.shape, quota)
	if why := s.Layout.Bounds.Missing; why != "" {
		s.log.Warn("workspace_quota_mb is not enforced by the kernel", "session", r.Label, "why", why)
	}

	err = s.attach(ctx, binds)
	if err != nil && s.WasSpare {
		return fmt.Errorf("%w: %w", errSpare, err)
	}
	return explain(ctx, traits, err)
}

func (s *Sandbox) attach(ctx context.Context, binds []box.Bind) error {
	session := s.request.Session
	session.Binds, session.Disks = binds, s.allDisks()
	return s.Inner.Attach(ctx, &session)
}

// Resume takes over the sandbox in dir, with the managed processes that budgets lists by handle.
// On failure, the sweep of the state directory ends what is left of the sandbox.
func (p *Provisioner) Resume(
	ctx context.Context, r *Request, dir string, layout Layout, budgets map[string]box.Limits,
) (*Sandbox, error) {
	s := p.newSandbox(r.shape(), dir)
	s.request, s.Layout, s.shape.Limits = r, layout, layout.Limits
	s.shape.Scratch = box.Scratch{Bound: layout.Bounds.Scratch, Dir: layout.ScratchDir, MB: layout.Bounds.ScratchMB}
	s.store = hostfs.ResolveSetting(r.Host.SkillsRoot)
	now := s.newMounted(r.Spec)
	now.skipped, now.layers = layout.Skipped, layout.Layers
	now.fingerprint = asSet(slices.Collect(strings.Lines(layout.Mounts)))
	s.mounted.Store(now)
	err := s.acquireMounts()
	if err == nil {
		s.Inner, s.Inherited, err = r.Backend.Open(ctx, &s.shape, budgets)
	}
	if err != nil {
		s.release()
		if r.Owner != nil && r.Owner.Kind != owner.Message { // The message may still need its attachments.
			s.Tidy(ctx)
		}
		return nil, err
	}
	if err := s.attach(ctx, nil); err != nil {
		return nil, errors.Join(err, s.Close(ctx))
	}
	return s, nil
}

// Detach leaves the sandbox to the next daemon. If Detach fails, call Close.
func (s *Sandbox) Detach() error {
	err := s.Inner.Detach()
	if err == nil {
		s.release()
	}
	return err
}

// Close kills everything in the sandbox and removes its files. It continues after ctx has ended.
func (s *Sandbox) Close(ctx context.Context) error {
	defer s.release()
	if s.Inner != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
		defer cancel()
		if err := s.Inner.Destroy(ctx); err != nil {
			return err // the directory stays, with the records that a sweep needs
		}
	}
	return s.storage.remove(s.Dir)
}

// release is called when the sandbox has no user left.
func (s *Sandbox) release() {
	for _, release := range slices.Backward(s.held) {
		release()
	}
	s.held = nil
}
