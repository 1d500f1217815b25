package rpc

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime"
	"langbox/runtime/admission"
	"langbox/runtime/config"
)

type initReply struct {
	Initialized bool `json:"initialized"`
	NetworkMode bool `json:"network_workspace"`
	Archives    bool `json:"directory_archive"`
	Preflight   bool `json:"artifact_cache_preflight"`
	LargeChunks bool `json:"file_chunk_256k,omitempty"`
}

func (c call) initialize(_ context.Context, sections *config.Sections) (any, error) {
	offered := string((*sections)["file_chunk_256k"]) == "true"
	if err := c.principal.Configure(*sections); err != nil {
		c.log.Error("box_init refused", "error", err)
		return nil, err
	}
	if problem := c.principal.HookProblem(); problem != "" {
		c.log.Error("chats are not kept apart", "reason", problem)
	}
	c.largeChunks.Store(offered)
	mode := c.principal.Config().NetworkMode
	return initReply{Initialized: true, NetworkMode: mode, Archives: true, Preflight: true, LargeChunks: offered}, nil
}

type marker struct {
	Name   loose.String `json:"marker_name"`
	SHA256 string       `json:"sha256"`
	Size   int          `json:"size"`
}

func (c call) verifySharedWorkspace(_ context.Context, in *marker) (any, error) {
	content, err := c.principal.ReadMarker(string(in.Name))
	sum := sha256.Sum256(content)
	return marker{in.Name, hex.EncodeToString(sum[:]), len(content)}, err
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
	return c.scopeOf(e.Workspace, 1)
}

type grantRequest struct {
	entitlement
	Generation   loose.Int    `json:"execution_generation"`
	ExpiresAt    loose.String `json:"expires_at"`
	MaxSessions  loose.Int    `json:"max_sessions"`
	MaxProcesses loose.Int    `json:"max_managed_processes"`
}

type grantReply struct {
	Installed bool `json:"installed"`
	grantRequest
}

// upsertGrant decodes the request itself to refuse unknown fields, because an ignored field might be a limit.
func (c call) upsertGrant(ctx context.Context, _ *none) (any, error) {
	in := grantRequest{MaxSessions: -1, MaxProcesses: -1} // Both fields are required.
	if err := loose.DecodeStrict(c.Data, &in); err != nil {
		return nil, err
	}
	scope, err := c.tenantOf(in.entitlement)
	if err != nil {
		return nil, err
	}
	expires, err := time.Parse(time.RFC3339, string(in.ExpiresAt))
	if err != nil {
		return nil, box.ErrInvalid.Errorf("expires_at must be a time with a zone, such as 2030-01-02T03:04:05Z")
	}

	installed, err := c.principal.Grant(ctx, scope, admission.Grant{
		Generation: int(in.Generation), Revision: int(in.Revision), Expires: expires,
		MaxSessions: int(in.MaxSessions), MaxProcesses: int(in.MaxProcesses),
	})
	in.Instance, in.ExpiresAt = "", loose.String(timestamp(installed.Expires))
	return grantReply{true, in}, err
}

type revokeReply struct {
	Revoked bool `json:"revoked"`
	entitlement
}

func (c call) revokeGrant(ctx context.Context, in *entitlement) (any, error) {
	scope, err := c.tenantOf(*in)
	if err != nil {
		return nil, err
	}
	in.Instance = ""
	return revokeReply{true, *in}, c.principal.Revoke(ctx, scope, int(in.Revision))
}
