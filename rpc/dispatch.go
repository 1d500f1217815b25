package rpc

import (
	"context"
	"math"
	"sync/atomic"

	"langbox/box"
	"langbox/internal/jsonscan"
	"langbox/internal/loose"
	"langbox/rpc/wire"
	"langbox/runtime"
)

const maxWorkspaceID = 256

// needs are what a request must pass before its action runs.
type needs int

const (
	nothing   needs = 0
	workspace needs = 1 << iota // the context of a workspace's current generation
	grant                       // with workspace: in managed mode, readiness and a grant
	disk                        // with workspace: room for skills, because a chat's tools can add files to them
	turn                        // the reply can be much longer than the request; see [wire.Request.AwaitTurn]

	admitted = workspace | grant
)

// The actions of LangBots after 4.10 follow single files of LangBot's commits 0d84c334 (artifacts), 1c76f8b0 (file
// transfer, cancellation, backends for each workspace) and 0ec86477 (network transfer mode), and of the SDK's
// 6534ad46 and f1da0584 (host, storage analysis).
var actions = map[string]action{
	wire.ActionPing:               on(nothing, call.ping),
	"box_init":                    on(nothing, call.initialize),
	"box_health":                  on(nothing, call.health),
	"box_get_backend_info":        on(nothing, call.backendInfo),
	"box_get_backends":            on(nothing, call.getBackends),
	"box_verify_shared_workspace": on(nothing, call.verifySharedWorkspace),
	"box_status":                  on(workspace, call.status),
	"box_get_storage_analysis":    on(workspace, call.getStorageAnalysis),

	"box_upsert_sandbox_admission_grant": on(nothing, call.upsertGrant),
	"box_revoke_sandbox_admission_grant": on(nothing, call.revokeGrant),

	"box_exec":                  on(admitted, call.exec),
	"box_create_session":        on(admitted, call.createSession),
	"box_get_session":           on(admitted|turn, call.getSession),
	"box_get_sessions":          on(admitted|turn, call.getSessions),
	"box_delete_session":        on(admitted, call.deleteSession),
	"box_shutdown":              on(nothing, call.shutdown),
	"box_start_managed_process": on(admitted, call.startProcess),
	"box_get_managed_process":   on(admitted, call.getProcess),
	"box_stop_managed_process":  on(admitted, call.stopProcess),

	actionChunk:                on(nothing, call.fileChunk),
	"box_upload_file":          on(admitted, call.uploadFile),
	"box_download_file":        on(admitted, call.downloadFile),
	"box_cleanup_run_files":    on(admitted, call.cleanUpRun),
	"box_prepare_artifact":     on(admitted, call.prepareArtifact),
	"box_delete_file_transfer": on(nothing, call.deleteTransfer), // An old generation may still delete its uploads.

	"box_list_skills":          on(workspace|turn, withSkills(listSkills)),
	"box_get_skill":            on(workspace|turn, withSkills(getSkill)),
	"box_create_skill":         on(workspace|disk, withSkills(createSkill)),
	"box_update_skill":         on(workspace, withSkills(updateSkill)),
	"box_delete_skill":         on(workspace, withSkills(deleteSkill)),
	"box_scan_skill_directory": on(workspace|turn, withSkills(scanSkill)),
	"box_list_skill_files":     on(workspace|turn, withSkills(listSkillFiles)),
	"box_read_skill_file":      on(workspace|turn, withSkills(readSkillFile)),
	"box_write_skill_file":     on(workspace|disk, withSkills(writeSkillFile)),
	"box_preview_skill_zip":    on(workspace|turn, withZip(withSkills(previewZip))),
	"box_install_skill_zip":    on(workspace|disk, withZip(withSkills(installZip))),
}

// A connection is one control connection.
type connection struct {
	*Server
	peer        *wire.Peer
	uploads     uploads
	largeChunks atomic.Bool // the client supports large chunks
}

// control serves a connection until it ends.
func (s *Server) control(ctx context.Context, transport wire.Transport) error {
	c := &connection{Server: s}
	c.peer = &wire.Peer{
		Transport: transport, Handle: c.handle, Describe: describe, Log: s.log, SpillDir: s.runtime.State.Dir,
	}
	defer c.uploads.dropAll()
	return c.peer.Serve(ctx)
}

// A call is one request of a connection.
type call struct {
	*connection
	*wire.Request
	workspace *runtime.Workspace // nil unless the action needs it
}

type (
	action         func(call, context.Context) (any, error)
	method[In any] = func(call, context.Context, *In) (any, error)
)

func (c *connection) handle(ctx context.Context, r *wire.Request) (any, error) {
	run := actions[r.Action]
	if run == nil {
		return nil, box.ErrUnsupported.Errorf("the action %.80q is not supported by langbox", r.Action)
	}
	if r.Context != nil && string(r.Context.Instance) != c.trustedInstance() {
		return nil, box.ErrForbidden.Errorf("context: instance_uuid is not the trusted instance")
	}
	if err := jsonscan.CheckEntries(r.Data, loose.MaxEntries); err != nil {
		return nil, box.ErrInvalid.Errorf("%w", err)
	}
	return run(call{connection: c, Request: r}, ctx)
}

// on makes an action of a method, whose argument is decoded from the request's data.
func on[In any](needed needs, run method[In]) action {
	return func(c call, ctx context.Context) (any, error) {
		in := new(In)
		if defaulted, ok := any(in).(interface{ setDefaults() }); ok {
			defaulted.setDefaults()
		}
		invalid := loose.Decode(c.Data, in) // The record of a refusal gets the fields that can be decoded.
		if err := c.admit(ctx, needed); err != nil {
			return nil, c.refuse(in, err)
		}
		if invalid != nil {
			return nil, invalid
		}
		if needed&turn != 0 {
			c.AwaitTurn()
		}
		return run(c, ctx, in)
	}
}

// admit is the only way through the generation fence. It sets c.workspace.
func (c *call) admit(ctx context.Context, needed needs) error {
	if needed&workspace == 0 {
		return nil
	}
	scope, err := c.scope()
	if err != nil {
		return err
	}
	switch c.workspace, err = c.principal.Enter(ctx, scope); {
	case err != nil:
		return err
	case needed&grant != 0:
		return c.workspace.Admit(ctx)
	case needed&disk != 0:
		return c.workspace.CheckSkillsDisk()
	}
	return nil
}

func (c call) scope() (runtime.Scope, error) {
	if c.Context == nil {
		return runtime.Scope{}, box.ErrForbidden.Errorf("%s needs a workspace context", c.Action)
	}
	return c.scopeOf(c.Context.Workspace, int(c.Context.Generation))
}

func (s *Server) scopeOf(id loose.String, generation int) (runtime.Scope, error) {
	scope := runtime.Scope{Instance: s.trustedInstance(), Workspace: string(id), Generation: generation}
	if id == "" || len(id) > maxWorkspaceID {
		return scope, box.ErrForbidden.Errorf("context: workspace_uuid must have 1 to %d bytes", maxWorkspaceID)
	}
	return scope, box.CheckRange("context: placement_generation", generation, 1, math.MaxInt)
}

// refuse returns why. If the request would have started something, refuse also writes its audit record.
func (c call) refuse(in any, why error) error {
	scope, err := c.scope()
	if err != nil {
		return why
	}
	switch in := in.(type) {
	case *execRequest:
		c.principal.RefuseCommand(scope, in.request(), why)
	case *specRequest:
		c.principal.RefuseSession(scope, string(in.SessionID), why)
	case *startRequest:
		c.principal.RefuseProcess(scope, string(in.SessionID), in.spec(), why)
	}
	return why
}
