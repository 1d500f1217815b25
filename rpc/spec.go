package rpc

import (
	"cmp"
	"strings"
	"unicode"
	"unicode/utf8"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/loose"
)

const defaultTimeoutSec = 30

func isSkillName(name string) bool {
	return utf8.RuneCountInString(name) <= 64 && !strings.ContainsFunc(name, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsNumber(r) && r != '-' && r != '_'
	})
}

// A specRequest is the data of box_exec and box_create_session.
type specRequest struct {
	SessionID  loose.String      `json:"session_id"`
	Cmd        string            `json:"cmd"`
	Workdir    loose.String      `json:"workdir"`
	TimeoutSec loose.Int         `json:"timeout_sec"`
	Env        map[string]string `json:"env"`
	SkillName  loose.String      `json:"skill_name"`

	Backend      loose.String `json:"backend"`
	Network      loose.String `json:"network"`
	Image        loose.String `json:"image"`
	HostPath     loose.String `json:"host_path"`
	HostPathMode loose.String `json:"host_path_mode"`
	MountPath    loose.String `json:"mount_path"`
	ExtraMounts  []struct {
		HostPath  loose.String `json:"host_path"`
		MountPath loose.String `json:"mount_path"`
		Mode      loose.String `json:"mode"`
	} `json:"extra_mounts"`
	Persistent       loose.Bool  `json:"persistent"`
	CPUs             loose.Float `json:"cpus"`
	MemoryMB         loose.Int   `json:"memory_mb"`
	PIDsLimit        loose.Int   `json:"pids_limit"`
	ReadOnlyRootfs   loose.Bool  `json:"read_only_rootfs"`
	WorkspaceQuotaMB loose.Int   `json:"workspace_quota_mb"`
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

func (r *specRequest) workdir() string { return string(cmp.Or(r.Workdir, r.MountPath)) }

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
		spec.ExtraMounts = append(spec.ExtraMounts, box.Mount{HostPath: string(m.HostPath), MountPath: string(m.MountPath), Mode: cmp.Or(box.Mode(m.Mode), box.ReadWrite)})
	}
	if r.Backend != "" {
		if spec.Backend, err = box.ParseFamily(string(r.Backend)); err != nil || spec.Backend == box.Local {
			return nil, box.ErrInvalid.Errorf("backend must be null, docker, podman, nsjail, host or e2b")
		}
	}
	if !isSkillName(string(r.SkillName)) {
		return nil, box.ErrInvalid.Errorf("skill_name must be at most 64 letters, digits, - or _")
	}
	return spec, cmp.Or(spec.Validate(), box.CheckRange("timeout_sec", int(r.TimeoutSec), 1, config.MaxTimeoutSec))
}
