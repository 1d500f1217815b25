// Package config has the runtime's two configurations: LangBot's `box` section, which a client
// sends, and the runtime's part of the operator's file, which a client cannot override.
package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// Sections is LangBot's `box` section, by top-level key.
type Sections map[string]json.RawMessage

// With returns s with update's keys replacing its own.
func (s Sections) With(update Sections) Sections {
	merged := Sections{}
	maps.Copy(merged, s)
	if update.Complete() {
		// A complete section without a mode comes from an older LangBot, for example after a downgrade.
		delete(merged, "file_transfer_mode")
		delete(merged, "langbox_hook")
	}
	for key, value := range update {
		merged[strings.ToLower(key)] = value
	}
	return merged
}

// Complete reports whether the sections are the whole config of a LangBot.
func (s Sections) Complete() bool { return s["enabled"] != nil && s["local"] != nil }

// CheckSize bounds a client's config, which would otherwise grow with each new key that the client sends.
func (s Sections) CheckSize() error {
	const maxBytes = 1 << 20
	size := 0
	for key, value := range s {
		size += len(key) + len(value)
	}
	if size > maxBytes || len(s) > loose.MaxEntries {
		return box.ErrInvalid.Errorf("the config, with the keys of earlier calls, may have %d bytes and %d keys",
			maxBytes, loose.MaxEntries)
	}
	return nil
}

// Box is a checked `box` section, with defaults filled in and paths made absolute.
type Box struct {
	Enabled          bool
	Backend          box.Family
	Profile          string
	Image            string
	HostRoot         string
	DefaultWorkspace string
	SkillsRoot       string
	MountRoots       []string
	LimitContainers  bool // Containers get a CPU limit.
	NetworkMode      bool // LangBot shares no file with us, and each session has a workspace of its own
	InstanceID       string
	Limits           Limits
	E2B              E2B
	Admission        Admission
	Hook             *string // a method that the hook misses in LangBot, or ""; nil without the hook
}

// Limits bounds a client's resources.
type Limits struct {
	Caps
	RetentionSec        loose.Int `json:"completed_process_retention_sec"`
	MaxWorkspaceEntries loose.Int `json:"max_workspace_entries"`
	MaxArtifactBytes    loose.Int `json:"max_artifact_cache_bytes"`
	ArtifactTTLSec      loose.Int `json:"artifact_cache_ttl_sec"`
}

// Caps are the limits that status reports.
type Caps struct {
	MaxSessions           loose.Int `json:"max_sessions"`
	MaxManagedProcesses   loose.Int `json:"max_managed_processes"`
	MaxCompletedProcesses loose.Int `json:"max_completed_processes"`
	MaxAdmissionRecords   loose.Int `json:"max_admission_records"`
	MaxRPCFileBytes       loose.Int `json:"max_rpc_file_bytes"`
}

const (
	maxSessions      = 5000
	maxArtifactBytes = 256 << 20
)

var defaultLimits = Limits{
	Caps: Caps{
		MaxSessions: 64, MaxManagedProcesses: 64, MaxCompletedProcesses: 256,
		MaxAdmissionRecords: 100_000, MaxRPCFileBytes: 20 << 20,
	},
	RetentionSec: 300, MaxWorkspaceEntries: 100_000, MaxArtifactBytes: maxArtifactBytes, ArtifactTTLSec: 300,
}

// boxSection is the section as written.
type boxSection struct {
	Enabled      loose.Bool   `json:"enabled"`
	Backend      loose.String `json:"backend"`
	TransferMode loose.String `json:"file_transfer_mode"`
	InstanceID   loose.String `json:"instance_id"`
	Local        struct {
		Profile          loose.String `json:"profile"`
		Image            loose.String `json:"image"`
		HostRoot         loose.String `json:"host_root"`
		DefaultWorkspace loose.String `json:"default_workspace"`
		SkillsRoot       loose.String `json:"skills_root"`
		MountRoots       loose.List   `json:"allowed_mount_roots"`
		QuotaMB          loose.String `json:"workspace_quota_mb"` // may be ""
	} `json:"local"`
	DefaultMemoryMB loose.Int `json:"default_memory_mb"`
	Docker          struct {
		CPULimitEnabled loose.Bool `json:"cpu_limit_enabled"`
	} `json:"docker"`
	E2B       E2B             `json:"e2b"`
	Limits    Limits          `json:"limits"`
	Admission json.RawMessage `json:"admission"`
	Hook      *string         `json:"langbox_hook"`
}

// Parse is [Sections.ParseAt] with this process's own home directory.
func (s Sections) Parse(workdir string) (*Box, error) { return s.ParseAt(workdir, os.Getenv("HOME")) }

// ParseAt checks the sections. Relative paths start from workdir, and `~` is home.
func (s Sections) ParseAt(workdir, home string) (*Box, error) {
	absolute := func(path, base string) string {
		if filepath.IsAbs(home) && (path == "~" || strings.HasPrefix(path, "~/")) {
			path = home + path[1:]
		}
		if filepath.IsAbs(path) {
			return filepath.Clean(path)
		}
		return filepath.Join(base, path)
	}
	raw := boxSection{Enabled: true, DefaultMemoryMB: 1536, Limits: defaultLimits}
	raw.Docker.CPULimitEnabled = true
	data, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}
	if err := loose.Decode(data, &raw); err != nil {
		return nil, err
	}
	if err := raw.check(); err != nil {
		return nil, err
	}

	c := &Box{
		NetworkMode:     raw.transferMode() == "network",
		InstanceID:      string(raw.InstanceID),
		Enabled:         bool(raw.Enabled),
		Profile:         string(cmp.Or(raw.Local.Profile, "default")),
		Image:           string(cmp.Or(raw.Local.Image, box.DefaultImage)),
		HostRoot:        absolute(string(cmp.Or(raw.Local.HostRoot, "data/box")), workdir),
		LimitContainers: bool(raw.Docker.CPULimitEnabled),
		Limits:          raw.Limits,
		E2B:             raw.E2B,
		Admission:       parseAdmission(raw.Admission),
		Hook:            raw.Hook,
	}
	// LangBot 4.10 has this key too, and accepts any number for it.
	c.Limits.MaxWorkspaceEntries = min(max(c.Limits.MaxWorkspaceEntries, 1), 1_000_000)
	c.DefaultWorkspace = absolute(string(cmp.Or(raw.Local.DefaultWorkspace, "default")), c.HostRoot)
	c.SkillsRoot = absolute(string(cmp.Or(raw.Local.SkillsRoot, "skills")), c.HostRoot)
	for _, root := range raw.Local.MountRoots {
		c.MountRoots = append(c.MountRoots, absolute(root, workdir))
	}
	if c.MountRoots == nil {
		c.MountRoots = []string{c.HostRoot}
	}
	if c.Backend, err = box.ParseFamily(string(cmp.Or(raw.Backend, "local"))); err != nil {
		return nil, err
	}
	return c, nil
}

func (s *boxSection) transferMode() loose.String {
	return loose.String(strings.ToLower(string(cmp.Or(s.TransferMode, "legacy"))))
}

func (s *boxSection) check() error {
	if err := setting.OneOf("file_transfer_mode", s.transferMode(), "legacy", "network"); err != nil {
		return box.ErrInvalid.Errorf("%w", err)
	}
	if quota, err := strconv.ParseFloat(string(cmp.Or(s.Local.QuotaMB, "0")), 64); err != nil || quota < 0 {
		return box.ErrInvalid.Errorf("local.workspace_quota_mb must be a number, 0 or more")
	}
	l := s.Limits
	return errors.Join(
		s.E2B.check(),
		setting.Between("default_memory_mb", s.DefaultMemoryMB, 0, math.MaxInt32),
		setting.Between("limits.max_sessions", l.MaxSessions, 0, maxSessions),
		setting.Between("limits.max_managed_processes", l.MaxManagedProcesses, 0, 1024),
		setting.Between("limits.max_completed_processes", l.MaxCompletedProcesses, 0, 10_000),
		setting.Between("limits.completed_process_retention_sec", l.RetentionSec, 0, 86_400),
		setting.Between("limits.max_admission_records", l.MaxAdmissionRecords, 1, 250_000),
		setting.Between("limits.max_rpc_file_bytes", l.MaxRPCFileBytes, 1, 100<<20),
		setting.Between("limits.max_artifact_cache_bytes", l.MaxArtifactBytes, 1, maxArtifactBytes),
		setting.Between("limits.artifact_cache_ttl_sec", l.ArtifactTTLSec, 0, 86_400),
	)
}
