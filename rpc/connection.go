package rpc

import (
	"context"
	"maps"
	"math"
	"sync/atomic"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime"
)

const maxWorkspaceID = 256

// A connection is one control connection.
type connection struct {
	*Server
	peer    *wire.Peer
	uploads uploads

	largeChunks atomic.Bool // the client has offered them
}

// control serves a connection until it ends.
func (s *Server) control(ctx context.Context, transport wire.Transport) error {
	c := &connection{Server: s}
	c.peer = &wire.Peer{Transport: transport, Handle: c.handle, Describe: describe, Log: s.log}
	defer c.uploads.dropAll()
	return c.peer.Serve(ctx)
}

// A call is a request that has passed the checks on its context.
type call struct {
	*connection
	context   wire.Context       // zero if it has none
	workspace *runtime.Workspace // nil for a host action
}

func (c call) hasContext() bool { return c.context != wire.Context{} }

type action struct {
	needsWorkspace bool
	run            func(context.Context, call, []byte) (any, error)
}

// tenant and host make an action of a method, whose argument is decoded from the request's data.
func tenant[In, Out any](method func(call, context.Context, *In) (Out, error)) action {
	return action{true, func(ctx context.Context, c call, data []byte) (any, error) {
		in := new(In)
		if defaulted, ok := any(in).(interface{ setDefaults() }); ok {
			defaulted.setDefaults()
		}
		if err := loose.Decode(data, in); err != nil {
			return nil, err
		}
		return method(c, ctx, in)
	}}
}

func host[In, Out any](method func(call, context.Context, *In) (Out, error)) action {
	return action{false, tenant(method).run}
}

var actions = merge(sessionActions, grantActions, skillActions, fileActions, surveyActions)

func merge(tables ...map[string]action) map[string]action {
	merged := map[string]action{}
	for _, table := range tables {
		maps.Copy(merged, table)
	}
	return merged
}

func (s *connection) handle(ctx context.Context, r *wire.Request) (any, error) {
	a, known := actions[r.Action]
	switch {
	case !known:
		return nil, box.ErrUnsupported.Errorf("the action %.80q is not supported by langbox", r.Action)
	case r.Context == nil && a.needsWorkspace:
		return nil, box.ErrForbidden.Errorf("%s needs a workspace context", r.Action)
	case r.Context != nil && string(r.Context.Instance) != s.trustedInstance():
		return nil, box.ErrForbidden.Errorf("context: instance_uuid is not the trusted instance")
	}
	c := call{connection: s}
	if r.Context != nil {
		c.context = *r.Context
	}
	if a.needsWorkspace {
		if err := c.enter(ctx); err != nil {
			return nil, err
		}
	}
	return a.run(ctx, c, r.Data)
}

// enter passes the generation fence.
func (c *call) enter(ctx context.Context) error {
	scope, err := scopeOf(&c.context)
	if err == nil {
		c.workspace, err = c.principal.Enter(ctx, scope)
	}
	return err
}

func scopeOf(c *wire.Context) (runtime.Scope, error) {
	scope := runtime.Scope{Instance: string(c.Instance), Workspace: string(c.Workspace), Generation: int(c.Generation)}
	if scope.Workspace == "" || len(scope.Workspace) > maxWorkspaceID {
		return scope, box.ErrForbidden.Errorf("context: workspace_uuid must have 1 to %d bytes", maxWorkspaceID)
	}
	return scope, box.CheckRange("context: placement_generation", scope.Generation, 1, math.MaxInt)
}
