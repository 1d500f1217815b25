package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime/config"
	"langbox/runtime/skills"
)

const defaultTimeoutSec = 30

var emptyValue = regexp.MustCompile(`^(null|""|\[\s*]|{\s*})?$`)

// A specRequest is the data of box_exec and box_create_session.
type specRequest struct {
	SessionID  loose.String      `json:"session_id"`
	Cmd        string            `json:"cmd"`
	Workdir    loose.String      `json:"workdir"`
	TimeoutSec loose.Int         `json:"timeout_sec"`
	Env        map[string]string `json:"env"`
	SkillName  loose.String      `json:"skill_name"`

	Backend          loose.String   `json:"backend"`
	Network          loose.String   `json:"network"`
	Image            loose.String   `json:"image"`
	HostPath         loose.String   `json:"host_path"`
	HostPathMode     loose.String   `json:"host_path_mode"`
	MountPath        loose.String   `json:"mount_path"`
	ExtraMounts      []mountRequest `json:"extra_mounts"`
	Persistent       loose.Bool     `json:"persistent"`
	CPUs             loose.Float    `json:"cpus"`
	MemoryMB         loose.Int      `json:"memory_mb"`
	PIDsLimit        loose.Int      `json:"pids_limit"`
	ReadOnlyRootfs   loose.Bool     `json:"read_only_rootfs"`
	WorkspaceQuotaMB loose.Int      `json:"workspace_quota_mb"`

	// LangBots after 4.10 send these fields. They always send idle_ttl_sec, even if it is null.
	IdleTTLSec  json.RawMessage `json:"idle_ttl_sec"`
	MaxSessions *loose.Int      `json:"workspace_max_sessions"`
	Generation  loose.String    `json:"expected_session_generation"`
	Account     *config.E2B     `json:"e2b_config"`
	Artifacts   []struct {
		Digest box.Digest `json:"content_digest"`
	} `json:"artifact_mounts"`

	// The meaning of these fields is not known. A command must not run without what they ask for.
	LocalMounts   json.RawMessage `json:"local_mounts"`
	WorkspaceMode json.RawMessage `json:"workspace_mode"`
}

type mountRequest struct {
	HostPath     loose.String `json:"host_path"`
	MountPath    loose.String `json:"mount_path"`
	Mode         loose.String `json:"mode"`
	Digest       box.Digest   `json:"content_digest"`
	ManifestPath loose.String `json:"manifest_path"`
}

func (r *specRequest) setDefaults() {
	d := box.DefaultSpec()
	*r = specRequest{
		TimeoutSec:     defaultTimeoutSec,
		Network:        loose.String(d.Network),
		Image:          loose.String(d.Image),
		HostPathMode:   loose.String(d.Workspace.Mode),
		MountPath:      loose.String(d.Workspace.MountPath),
		CPUs:           loose.Float(d.Limits.CPUs),
		MemoryMB:       loose.Int(d.Limits.MemoryMB),
		PIDsLimit:      loose.Int(d.Limits.PIDs),
		ReadOnlyRootfs: loose.Bool(d.ReadOnlyRoot),
	}
}

type execRequest struct{ specRequest }

type execReply struct {
	SessionID       string        `json:"session_id"`
	BackendName     box.Family    `json:"backend_name"`
	Engine          string        `json:"engine"`
	Status          string        `json:"status"`
	ExitCode        *int          `json:"exit_code"`
	Stdout          string        `json:"stdout"`
	Stderr          string        `json:"stderr"`
	DurationMS      int64         `json:"duration_ms"`
	PeakMemoryBytes *int64        `json:"peak_memory_bytes"`
	CPUTimeMS       *float64      `json:"cpu_time_ms"`
	LimitHit        *box.Resource `json:"limit_hit"`
}

func (c call) exec(ctx context.Context, in *execRequest) (any, error) {
	r := in.request()
	if err := in.complete(&r.Spec); err != nil {
		return nil, c.refuse(in, err)
	}
	r.AwaitTurn = c.AwaitTurn
	result, err := c.workspace.Exec(ctx, r)
	if err != nil {
		return nil, err
	}

	out := &execReply{
		SessionID: r.Session, BackendName: result.Backend.Family, Engine: result.Backend.Engine,
		Status: "completed", ExitCode: &result.Code, Stdout: result.Stdout, Stderr: result.Stderr,
		DurationMS:      result.Duration.Milliseconds(),
		PeakMemoryBytes: orNull(result.Usage.PeakMemory),
		CPUTimeMS:       orNull(float64(result.Usage.CPUTime.Microseconds()) / 1000),
		LimitHit:        orNull(result.Usage.LimitHit),
	}
	if result.TimedOut {
		out.Status, out.ExitCode = "timed_out", nil
	}
	return out, nil
}

// request converts the fields that need no check. [specRequest.complete] adds the others.
func (r *specRequest) request() *box.Request {
	return &box.Request{
		Session: string(r.SessionID),
		Skill:   string(r.SkillName),
		Command: box.Command{Script: strings.TrimSpace(r.Cmd), Dir: string(cmp.Or(r.Workdir, r.MountPath)), Env: r.Env},
		Timeout: time.Duration(r.TimeoutSec) * time.Second,
		Spec: box.Spec{
			Image:   string(r.Image),
			Network: box.Network(r.Network),
			Workspace: box.Mount{
				HostPath: string(r.HostPath), MountPath: string(r.MountPath), Mode: box.Mode(r.HostPathMode),
			},
			Limits:           box.Limits{CPUs: float64(r.CPUs), MemoryMB: int(r.MemoryMB), PIDs: int(r.PIDsLimit)},
			ReadOnlyRoot:     bool(r.ReadOnlyRootfs),
			Persistent:       bool(r.Persistent),
			WorkspaceQuotaMB: int(r.WorkspaceQuotaMB),
			Generation:       string(r.Generation),
			FixedMounts:      r.IdleTTLSec != nil,
		},
	}
}

// complete adds the fields that can be invalid to spec, and checks the whole request.
func (r *specRequest) complete(spec *box.Spec) (err error) {
	if err := r.addMounts(spec); err != nil {
		return err
	}
	for field, value := range map[string][]byte{"local_mounts": r.LocalMounts, "workspace_mode": r.WorkspaceMode} {
		if !emptyValue.Match(value) {
			return box.ErrInvalid.Errorf("this version of langbox does not support %s: leave it empty", field)
		}
	}
	if r.Backend != "" {
		if spec.Backend, err = box.ParseFamily(string(r.Backend)); err != nil || spec.Backend == box.Local {
			return box.ErrInvalid.Errorf("backend must be null, docker, podman, nsjail, host or e2b")
		}
	}
	if !skills.IsWord(string(r.SkillName)) {
		return box.ErrInvalid.Errorf("skill_name must be at most 64 letters, digits, - or _")
	}

	var ttl *loose.Int
	if loose.Decode(r.IdleTTLSec, &ttl) != nil {
		return box.ErrInvalid.Errorf("idle_ttl_sec must be a whole number")
	}
	if spec.IdleTTLSec, err = optional("idle_ttl_sec", ttl, 86_400); err != nil {
		return err
	}
	if spec.MaxSessions, err = optional("workspace_max_sessions", r.MaxSessions, 1024); err != nil {
		return err
	}
	if r.Account != nil {
		if spec.Backend != box.E2B {
			return box.ErrInvalid.Errorf("e2b_config needs backend: e2b")
		}
		if spec.Account, err = r.Account.SessionAccount(); err != nil {
			return err
		}
	}

	if err := spec.Validate(); err != nil {
		return err
	}
	return box.CheckRange("timeout_sec", int(r.TimeoutSec), 1, config.MaxTimeoutSec)
}

func (r *specRequest) addMounts(spec *box.Spec) error {
	for _, m := range r.ExtraMounts {
		host, target, mode := string(m.HostPath), string(m.MountPath), cmp.Or(box.Mode(m.Mode), box.ReadWrite)
		switch {
		case m.Digest == "":
			spec.ExtraMounts = append(spec.ExtraMounts, box.Mount{HostPath: host, MountPath: target, Mode: mode})
		case mode != box.ReadOnly || target != m.Digest.MountPath() || host == "":
			return box.ErrInvalid.Errorf("extra_mounts: a mount with a content_digest needs a host_path, the mode ro, "+
				"and the mount_path %s/<its hex digits>", box.ArtifactsPath)
		default:
			artifact := box.Artifact{Digest: m.Digest, HostPath: host, ManifestPath: string(m.ManifestPath)}
			spec.Artifacts = append(spec.Artifacts, artifact)
		}
	}
	// One entry too many is enough for [box.Spec.Validate] to refuse the list.
	for _, m := range r.Artifacts[:min(len(r.Artifacts), box.MaxMounts+1)] {
		if slices.Contains(spec.Artifacts, box.Artifact{Digest: m.Digest}) {
			return box.ErrInvalid.Errorf("artifact_mounts names %.80q twice", m.Digest)
		}
		spec.Artifacts = append(spec.Artifacts, box.Artifact{Digest: m.Digest})
	}
	return nil
}

// optional checks that a field is null, or from 1 to high. It returns 0 for null.
func optional(field string, value *loose.Int, high int) (int, error) {
	if value == nil {
		return 0, nil
	}
	return int(*value), box.CheckRange(field, int(*value), 1, high)
}
