package rpc

import (
	"context"
	"maps"
	"math"
	"sync/atomic"

	"langbox/box"
	"langbox/internal/jsonscan"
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

	largeChunks atomic.Bool // the client supports large chunks
}

// control serves a connection until it ends.
func (s *Server) control(ctx context.Context, transport wire.Transport) error {
	c := &connection{Server: s}
	c.peer = &wire.Peer{Transport: transport, Handle: c.handle, Describe: describe, Log: s.log, NewFile: s.principal.TempFile}
	defer c.uploads.dropAll()
	return c.peer.Serve(ctx)
}

// A call is a request that has passed the checks on its context.
type call struct {
	*connection
	context   wire.Context       // zero if it has none
	workspace *runtime.Workspace // nil for a host action
	awaitTurn func()             // see [wire.Request]
}

func (c call) hasContext() bool { return c.context != wire.Context{} }

// An access is what a request needs before its action runs.
type access int

const (
	accessHost      access = iota // needs nothing
	accessWorkspace               // needs the context of a workspace's current generation
	accessGrant                   // in managed mode, also needs readiness and a grant
)

type action struct {
	access  access
	run     func(context.Context, call, []byte) (any, error)
	refused func(call, []byte, error) // records that access was denied; may be nil
}

// tenant turns a method into an action that needs a workspace. The method's argument is decoded from the request's data.
func tenant[In, Out any](method func(call, context.Context, *In) (Out, error)) action {
	return action{access: accessWorkspace, run: func(ctx context.Context, c call, data []byte) (any, error) {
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

// host is [tenant] for an action that needs no workspace.
func host[In, Out any](method func(call, context.Context, *In) (Out, error)) action {
	return action{access: accessHost, run: tenant(method).run}
}

// admitted is [tenant] for an action that needs a grant in managed mode.
func admitted[In, Out any](method func(call, context.Context, *In) (Out, error)) action {
	return action{access: accessGrant, run: tenant(method).run}
}

// audited is [admitted] for an action whose refusals are recorded.
func audited[In, Out any](method func(call, context.Context, *In) (Out, error), refused func(call, *In, error)) action {
	a := admitted(method)
	a.refused = func(c call, data []byte, why error) {
		in := new(In)
		_ = loose.Decode(data, in) // the record gets the fields that can be decoded
		refused(c, in, why)
	}
	return a
}

// long marks an action whose reply can be much longer than its request.
func long(a action) action {
	run := a.run
	a.run = func(ctx context.Context, c call, data []byte) (any, error) {
		c.awaitTurn()
		return run(ctx, c, data)
	}
	return a
}

var actions = merge(sessionActions, grantActions, skillActions, fileActions, inventoryActions)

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
	case r.Context == nil && a.access != accessHost:
		return nil, box.ErrForbidden.Errorf("%s needs a workspace context", r.Action)
	case r.Context != nil && string(r.Context.Instance) != s.trustedInstance():
		return nil, box.ErrForbidden.Errorf("context: instance_uuid is not the trusted instance")
	}
	if err := jsonscan.CheckEntries(r.Data, loose.MaxEntries); err != nil {
		return nil, box.ErrInvalid.Errorf("%w", err)
	}
	c := call{connection: s, awaitTurn: r.AwaitTurn}
	if r.Context != nil {
		c.context = *r.Context
	}
	if err := c.authorize(ctx, a.access); err != nil {
		if a.refused != nil {
			a.refused(c, r.Data, err)
		}
		return nil, err
	}
	return a.run(ctx, c, r.Data)
}

// authorize is the only way through the generation fence. It sets c.workspace.
func (c *call) authorize(ctx context.Context, needed access) error {
	if needed == accessHost {
		return nil
	}
	scope, err := scopeOf(&c.context)
	if err != nil {
		return err
	}
	if c.workspace, err = c.principal.Enter(ctx, scope); err != nil || needed != accessGrant {
		return err
	}
	return c.workspace.Admit(ctx)
}

func scopeOf(c *wire.Context) (runtime.Scope, error) {
	scope := runtime.Scope{Instance: string(c.Instance), Workspace: string(c.Workspace), Generation: int(c.Generation)}
	if scope.Workspace == "" || len(scope.Workspace) > maxWorkspaceID {
		return scope, box.ErrForbidden.Errorf("context: workspace_uuid must have 1 to %d bytes", maxWorkspaceID)
	}
	return scope, box.CheckRange("context: placement_generation", scope.Generation, 1, math.MaxInt)
}
