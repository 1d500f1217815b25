package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime"
	"langbox/runtime/admission"
)

var grantActions = map[string]action{
	"box_upsert_sandbox_admission_grant": host(call.upsertGrant),
	"box_revoke_sandbox_admission_grant": host(call.revokeGrant),
}

type entitlement struct {
	Instance  loose.String `json:"instance_uuid,omitempty"`
	Workspace loose.String `json:"workspace_uuid"`
	Revision  loose.Int    `json:"entitlement_revision"`
}

func (c call) tenantOf(e entitlement) (runtime.Scope, error) {
	if string(e.Instance) != c.trustedInstance() {
		return runtime.Scope{}, box.ErrForbidden.Errorf("instance_uuid is not the trusted instance")
	}
	return scopeOf(&wire.Context{Instance: e.Instance, Workspace: e.Workspace, Generation: 1})
}

type grant struct {
	entitlement
	Generation   loose.Int    `json:"execution_generation"`
	ExpiresAt    loose.String `json:"expires_at"`
	MaxSessions  loose.Int    `json:"max_sessions"`
	MaxProcesses loose.Int    `json:"max_managed_processes"`
}

type grantReply struct {
	Installed bool `json:"installed"`
	grant
}

// upsertGrant refuses unknown fields, because an ignored field might be a limit.
func (c call) upsertGrant(ctx context.Context, data *json.RawMessage) (*grantReply, error) {
	in := grant{MaxSessions: -1, MaxProcesses: -1} // Both fields are required.
	if err := loose.DecodeStrict(*data, &in); err != nil {
		return nil, err
	}
	scope, err := c.tenantOf(in.entitlement)
	expires, timeErr := time.Parse(time.RFC3339, string(in.ExpiresAt))
	if timeErr != nil {
		err = cmp.Or(err, box.ErrInvalid.Errorf("expires_at must be a time with a zone, such as 2030-01-02T03:04:05Z"))
	}
	if err != nil {
		return nil, err
	}
	installed, err := c.principal.Grant(ctx, scope, admission.Grant{
		Generation: int(in.Generation), Revision: int(in.Revision), Expires: expires, MaxSessions: int(in.MaxSessions), MaxProcesses: int(in.MaxProcesses),
	})
	in.Instance, in.ExpiresAt = "", loose.String(timestamp(installed.Expires))
	return &grantReply{true, in}, err
}

type revokeReply struct {
	Revoked bool `json:"revoked"`
	entitlement
}

func (c call) revokeGrant(ctx context.Context, in *entitlement) (*revokeReply, error) {
	scope, err := c.tenantOf(*in)
	if err != nil {
		return nil, err
	}
	return &revokeReply{true, entitlement{Workspace: in.Workspace, Revision: in.Revision}}, c.principal.Revoke(ctx, scope, int(in.Revision))
}
