package rpc

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/runtime/config"
	"langbox/runtime/skills"
)

const defaultTimeoutSec = 30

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
	Account     *accountRequest `json:"e2b_config"`
	Artifacts   []struct {
		Digest box.Digest `json:"content_digest"`
	} `json:"artifact_mounts"`
}

type mountRequest struct {
	HostPath     loose.String `json:"host_path"`
	MountPath    loose.String `json:"mount_path"`
	Mode         loose.String `json:"mode"`
	Digest       box.Digest   `json:"content_digest"`
	ManifestPath loose.String `json:"manifest_path"`
}

func (m *mountRequest) addTo(spec *box.Spec) error {
	mount := box.Mount{HostPath: string(m.HostPath), MountPath: string(m.MountPath), Mode: cmp.Or(box.Mode(m.Mode), box.ReadWrite)}
	switch {
	case m.Digest == "":
		spec.ExtraMounts = append(spec.ExtraMounts, mount)
	case mount.Mode != box.ReadOnly || mount.MountPath != m.Digest.MountPath() || mount.HostPath == "":
		return box.ErrInvalid.Errorf("extra_mounts: a mount with a content_digest needs a host_path, the mode ro, and the mount_path %s/<its hex digits>", box.ArtifactsPath)
	default:
		spec.Artifacts = append(spec.Artifacts, box.Artifact{Digest: m.Digest, HostPath: mount.HostPath, ManifestPath: string(m.ManifestPath)})
	}
	return nil
}

type accountRequest struct{ config.E2B }

// account returns the zero value if the field was null.
func (r *accountRequest) account() (box.Account, error) {
	if r == nil {
		return box.Account{}, nil
	}
	return r.SessionAccount()
}

// optional checks that a field is null, or from 1 to high. It returns 0 for null.
func optional(field string, value *loose.Int, high int) (int, error) {
	if value == nil {
		return 0, nil
	}
	return int(*value), box.CheckRange(field, int(*value), 1, high)
}

// addLaterFields adds what LangBot 4.10 does not send.
func (r *specRequest) addLaterFields(spec *box.Spec) (err error) {
	spec.Generation, spec.FixedMounts = string(r.Generation), r.IdleTTLSec != nil
	for _, a := range r.Artifacts {
		if slices.Contains(spec.Artifacts, box.Artifact{Digest: a.Digest}) {
			return box.ErrInvalid.Errorf("artifact_mounts names %.80q twice", a.Digest)
		}
		if spec.Artifacts = append(spec.Artifacts, box.Artifact{Digest: a.Digest}); len(spec.Artifacts) > box.MaxMounts {
			break // Validate reports the error.
		}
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
	if r.Account != nil && spec.Backend != box.E2B {
		return box.ErrInvalid.Errorf("e2b_config needs backend: e2b")
	}
	spec.Account, err = r.Account.account()
	return err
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

func (r *specRequest) command() box.Command {
	return box.Command{Script: strings.TrimSpace(r.Cmd), Dir: string(cmp.Or(r.Workdir, r.MountPath)), Env: r.Env}
}

// request returns the validated request.
func (r *specRequest) request() (*box.Request, error) {
	spec, err := r.spec()
	if err != nil {
		return nil, err
	}
	return &box.Request{
		Session: string(r.SessionID), Spec: *spec, Skill: string(r.SkillName),
		Command: r.command(), Timeout: time.Duration(r.TimeoutSec) * time.Second,
	}, nil
}

func (r *specRequest) spec() (spec *box.Spec, err error) {
	spec = &box.Spec{
		Image:            string(r.Image),
		Network:          box.Network(r.Network),
		Workspace:        box.Mount{HostPath: string(r.HostPath), MountPath: string(r.MountPath), Mode: box.Mode(r.HostPathMode)},
		Limits:           box.Limits{CPUs: float64(r.CPUs), MemoryMB: int(r.MemoryMB), PIDs: int(r.PIDsLimit)},
		ReadOnlyRoot:     bool(r.ReadOnlyRootfs),
		Persistent:       bool(r.Persistent),
		WorkspaceQuotaMB: int(r.WorkspaceQuotaMB),
	}
	for _, m := range r.ExtraMounts {
		if err := m.addTo(spec); err != nil {
			return nil, err
		}
	}
	if r.Backend != "" {
		if spec.Backend, err = box.ParseFamily(string(r.Backend)); err != nil || spec.Backend == box.Local {
			return nil, box.ErrInvalid.Errorf("backend must be null, docker, podman, nsjail, host or e2b")
		}
	}
	if !skills.IsWord(string(r.SkillName)) {
		return nil, box.ErrInvalid.Errorf("skill_name must be at most 64 letters, digits, - or _")
	}
	return spec, cmp.Or(r.addLaterFields(spec), spec.Validate(), box.CheckRange("timeout_sec", int(r.TimeoutSec), 1, config.MaxTimeoutSec))
}
