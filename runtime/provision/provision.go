// Package provision turns an accepted spec into a running sandbox: it opens the mounts,
// sets up the storage, calls the backend, and undoes all of that on failure or at the end.
package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/admission/policy"
)

const closeTimeout = time.Minute

// A Provisioner makes sandboxes in one run of the state directory.
type Provisioner struct {
	State   *statedir.Run
	Storage *Storage
	Spares  Pool
	Reserve disk.Reserve
	Log     *slog.Logger
}

// A Request describes a sandbox whose spec has passed the policy.
type Request struct {
	Label     string
	Spec      *box.Spec
	Backend   box.Backend
	Resources policy.Resources
	Host      *hostfs.Host
	Hidden    []string // the client's own directories
	Env       []string // the client's variables, for a [box.Inheritor]

	Workspace  string                  // as in [box.Plan]
	UsedSecret func(name, host string) // as in [box.Plan]

	Resumable    bool   // the sandbox outlives the daemon
	NetworkMode  bool   // LangBot cannot see the workspace
	RequireQuota bool   // a quota that is not in force is an error
	ProjectsDir  string // if set, where LangBot copies the files of local MCP servers
}

// A Layout is how a sandbox was set up. It is part of the session's record.
type Layout struct {
	Limits    Limits   `json:"limits"`
	Workspace string   `json:"folder"` // on the host
	ReadOnly  bool     `json:"read_only"`
	Mounts    string   `json:"mounts"`            // their fingerprint; see [Sandbox.Current]
	Skipped   []string `json:"skipped,omitempty"` // mount paths for which the workspace had no room; see [Sandbox.Current]
	Bounds    Bounds   `json:"bounds"`

	ScratchDir  string   `json:"scratch_dir,omitempty"` // if the scratch space is bounded and on disk
	HostNetwork bool     `json:"host_network,omitempty"`
	HostPaths   []string `json:"host_paths,omitempty"`
}

// Limits is [box.Limits] in a record.
type Limits struct {
	CPUs     float64 `json:"cpus"`
	MemoryMB int     `json:"memory_mb"`
	PIDs     int     `json:"pids"`
}

// Resources returns what the sandbox was given.
func (l *Layout) Resources() policy.Resources {
	return policy.Resources{Limits: box.Limits(l.Limits), ScratchMB: l.Bounds.ScratchMB, HostNetwork: l.HostNetwork, HostPaths: l.HostPaths}
}

// A Sandbox is a backend's sandbox together with what it holds on the host.
type Sandbox struct {
	Inner     box.Sandbox
	ID, Dir   string
	Layout    Layout
	Inherited map[string]box.Process // after Resume: the managed processes, by handle
	WasSpare  bool

	spare   box.Spare   // until it is claimed, and Inner is set
	scratch box.Scratch // of the spare

	request *Request
	storage *Storage
	reserve disk.Reserve
	log     *slog.Logger
	mounted atomic.Pointer[mounted] // replaced under mu
	usage   atomic.Pointer[usage]   // at the last check of the quota

	// mu makes each change to the sandbox's files one step. No other lock is held while it is.
	mu       sync.Mutex
	held     []func()                // guarded by mu; these release quotas and artifacts
	projects map[string]projectStamp // guarded by mu; by process id
	disks    map[uint64]box.Disk     // guarded by mu; of the writable mounts, by device
}

func (p *Provisioner) newSandbox(r *Request, dir string, layout Layout) *Sandbox {
	return &Sandbox{
		ID: filepath.Base(dir), Dir: dir, Layout: layout, request: r, storage: p.Storage, reserve: p.Reserve, log: p.Log,
		projects: map[string]projectStamp{}, disks: map[uint64]box.Disk{},
	}
}

// Create starts a sandbox, from a spare if the pool has one. On failure, nothing of it is left.
func (p *Provisioner) Create(ctx context.Context, r *Request) (*Sandbox, error) {
	plan := r.plan(r.Resources.Limits)
	if box.TraitsOf(r.Backend).HostPrograms {
		for _, dir := range r.Hidden {
			plan.Hidden = append(plan.Hidden, hostfs.ResolveSetting(dir))
		}
	}
	spare, done := p.takeSpare(ctx, r, &plan)
	s, err := p.create(ctx, r, plan, spare)
	if !errors.Is(err, errSpare) {
		done(nil)
		return s, err
	}
	done(err)
	return p.create(ctx, r, plan, nil)
}

// create makes s the request's sandbox. If s is nil, it starts a new one.
func (p *Provisioner) create(ctx context.Context, r *Request, plan box.Plan, s *Sandbox) (*Sandbox, error) {
	if s == nil {
		_, dir, err := p.State.NewSandbox()
		if err != nil {
			return nil, err
		}
		s = p.newSandbox(r, dir, Layout{})
	}
	s.request, s.Layout = r, Layout{Limits: Limits(r.Resources.Limits), HostNetwork: r.Resources.HostNetwork, HostPaths: r.Resources.HostPaths}
	s.WasSpare, plan.ID, plan.Dir = s.spare != nil, s.ID, s.Dir
	if err := s.create(ctx, &plan); err != nil {
		if err := s.Close(ctx); err != nil {
			p.Log.Error("session not fully removed", "session", r.Label, "error", err)
		}
		return nil, err
	}
	return s, nil
}

func (s *Sandbox) create(ctx context.Context, plan *box.Plan) (err error) {
	r, traits := s.request, box.TraitsOf(s.request.Backend)
	defer func() { closeSources(plan.Binds) }()
	quota, err := s.openMounts(plan)
	if err != nil {
		return err
	}
	if err := s.storage.require(r.RequireQuota, "the workspace", quota); err != nil {
		return err
	}
	start := s.claim
	if plan.Scratch = s.scratch; s.spare == nil {
		full := s.reserve.Check(s.Dir, 0)
		if full != nil && traits.Container && !plan.ReadOnlyRoot {
			return full // a container's root cannot be in memory
		}
		start, plan.Scratch = r.backend().Create, s.storage.scratch(plan, r.Resources.ScratchMB, full, s.log)
	}
	s.Layout.ScratchDir = plan.Scratch.Dir
	if s.Layout.Bounds = boundsOf(traits, plan, quota); s.Layout.Bounds.Missing != "" {
		s.log.Warn("workspace_quota_mb is not enforced by the kernel", "session", r.Label, "why", s.Layout.Bounds.Missing)
	}
	plan.Disks = s.allDisks()
	inner, err := start(ctx, plan)
	switch {
	case err == nil:
		s.Inner = inner
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case box.ClassOf(err) == "":
		return fmt.Errorf("%s could not start the sandbox: %w", r.Backend.Engine(), err)
	}
	return err
}

func (r *Request) backend() box.Backend {
	if inheritor, ok := r.Backend.(box.Inheritor); ok {
		return inheritor.Inherit(r.Env)
	}
	return r.Backend
}

// plan returns the part of a plan that follows from the request alone.
func (r *Request) plan(limits box.Limits) box.Plan {
	plan := box.Plan{
		Label: r.Label, Owner: r.Host.User, Workspace: r.Workspace, UsedSecret: r.UsedSecret,
		Image: r.Spec.Image, Network: r.Spec.Network, Limits: limits, ReadOnlyRoot: r.Spec.ReadOnlyRoot,
	}
	if r.Resumable {
		plan.Patience = statedir.TakeoverTimeout
	}
	return plan
}

// Resume takes over the sandbox in dir, with the managed processes that budgets lists by handle.
// On failure, the sweep of the state directory ends the sandbox.
func (p *Provisioner) Resume(ctx context.Context, r *Request, dir string, layout Layout, budgets map[string]box.Limits) (*Sandbox, error) {
	backend, ok := r.backend().(box.Resumer)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	s := p.newSandbox(r, dir, layout)
	s.mounted.Store(&mounted{r.Spec, layout.Skipped, layout.Mounts})
	plan := r.plan(box.Limits(layout.Limits))
	plan.ID, plan.Dir = s.ID, s.Dir
	plan.Scratch = box.Scratch{Bound: layout.Bounds.Scratch, Dir: layout.ScratchDir, MB: layout.Bounds.ScratchMB}
	err := s.acquireMounts()
	if err == nil {
		plan.Disks = s.allDisks()
		s.Inner, s.Inherited, err = backend.Resume(ctx, &plan, budgets)
	}
	if err != nil {
		s.release()
		return nil, err
	}
	return s, nil
}

// Detach leaves the sandbox to the next daemon. If Detach fails, call Close.
func (s *Sandbox) Detach() error {
	inner, ok := s.Inner.(box.Detacher)
	if !ok {
		return errors.ErrUnsupported
	}
	err := inner.Detach(statedir.TakeoverTimeout)
	if err == nil {
		s.release()
	}
	return err
}

type closer interface{ Close(context.Context) error }

// Close kills everything in the sandbox and removes its files. It continues after ctx has ended.
func (s *Sandbox) Close(ctx context.Context) error {
	defer s.release()
	if inner := cmp.Or[closer](s.Inner, s.spare); inner != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
		defer cancel()
		if err := inner.Close(ctx); err != nil {
			return err // the directory stays, with the records that a sweep needs
		}
	}
	for id := range s.projects {
		s.RemoveProject(ctx, id)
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
