package provision

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/runtime/provision/spares"
)

const prepareTimeout = 2 * time.Minute

// A Pool holds sandboxes that wait for a session.
type Pool = spares.Pool[Shape, *Sandbox]

// A Shape is all that a spare is made from. Only a request with the same shape gets the spare.
type Shape struct {
	UID  int
	rest string
}

// errSpare marks the failure of a claim. A sandbox that is made on demand may still work.
var errSpare = errors.New("claim")

// takeSpare is [spares.Pool.Take] for a request and its plan.
func (p *Provisioner) takeSpare(ctx context.Context, r *Request, full *box.Plan) (_ *Sandbox, done func(error)) {
	backend, ok := r.backend().(box.Preparer)
	if !ok || p.Spares.Max == 0 || p.Reserve.Check(p.State.Root, 0) != nil { // a spare may have its scratch space on that disk
		return nil, func(error) {}
	}
	scratchMB := r.Resources.ScratchMB
	plan := box.Plan{
		Owner: full.Owner, Image: full.Image, Network: full.Network, Limits: full.Limits, ReadOnlyRoot: full.ReadOnlyRoot,
		Patience: full.Patience, Hidden: full.Hidden, MountPoints: r.mountPoints(),
	}
	shape := Shape{plan.Owner.UID, fmt.Sprintf("%s %s %#v %d %q", r.Backend.Family(), r.Backend.Engine(), plan, scratchMB, r.Env)}
	return p.Spares.Take(ctx, shape, func(ctx context.Context) (*Sandbox, error) { return p.prepare(ctx, backend, plan, scratchMB) })
}

// mountPoints lists the binds that do not lie inside another bind. So the skills in a workspace are no part of its shape,
// unless the backend fixes its mounts.
func (r *Request) mountPoints() []box.MountPoint {
	fixed := box.TraitsOf(r.Backend).FixedMounts
	points := []box.MountPoint{{Target: path.Clean(r.Spec.Workspace.MountPath), IsDir: true, ReadOnly: fixed && r.Spec.Workspace.Mode == box.ReadOnly}}
	for _, m := range r.Spec.Mounted() {
		if !fixed && slices.ContainsFunc(points, func(parent box.MountPoint) bool { return box.Within(m.MountPath, parent.Target) }) {
			continue
		}
		if mode := r.Host.Stat(m.HostPath).Mode; mode != 0 { // a missing source is not mounted
			points = append(points, box.MountPoint{Target: m.MountPath, IsDir: mode&unix.S_IFMT == unix.S_IFDIR, ReadOnly: fixed && m.Mode == box.ReadOnly})
		}
	}
	return points
}

// prepare returns a sandbox that has no request yet.
func (p *Provisioner) prepare(ctx context.Context, backend box.Preparer, plan box.Plan, scratchMB int) (*Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
	defer cancel()
	_, dir, err := p.State.NewSandbox()
	if err != nil {
		return nil, err
	}
	s := p.newSandbox(nil, dir, Layout{})
	plan.ID, plan.Dir = s.ID, s.Dir
	plan.Scratch = s.storage.scratch(&plan, scratchMB, nil, s.log)
	if s.spare, err = backend.Prepare(ctx, &plan); err != nil {
		return nil, errors.Join(err, s.Close(ctx))
	}
	s.scratch = plan.Scratch
	return s, nil
}

func (s *Sandbox) claim(ctx context.Context, plan *box.Plan) (box.Sandbox, error) {
	inner, err := s.spare.Claim(ctx, plan)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errSpare, err)
	}
	s.spare = nil
	return inner, nil
}
