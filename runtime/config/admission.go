package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// ManagedSession is the id of a tenant's one session in managed mode.
const ManagedSession = "global"

// Admission is the `admission` part of the `box` section.
type Admission struct {
	Policy
	Err error // If Err is set, managed mode is on and never becomes ready.

	latched bool // An earlier valid section turned managed mode on.
}

// A Policy is the limits for every tenant in managed mode.
type Policy struct {
	Required          loose.Bool   `json:"required"`
	Session           loose.String `json:"logical_session_id"`
	Backend           loose.String `json:"required_backend"`
	MaxSessions       loose.Int    `json:"max_sessions"`
	MaxProcesses      loose.Int    `json:"max_managed_processes"`
	MaxGrantTTLSec    loose.Int    `json:"max_grant_ttl_sec"`
	MaxTimeoutSec     loose.Int    `json:"max_timeout_sec"`
	CPUs              loose.Float  `json:"cpus"`
	MemoryMB          loose.Int    `json:"memory_mb"`
	PIDs              loose.Int    `json:"pids_limit"`
	ReadOnlyRoot      loose.Bool   `json:"read_only_rootfs"`
	WorkspaceQuotaMB  loose.Int    `json:"workspace_quota_mb"`
	ReadinessCacheSec loose.Int    `json:"readiness_cache_sec"`
}

func defaultPolicy() Policy {
	return Policy{
		Session: ManagedSession, Backend: loose.String(box.Nsjail), MaxSessions: 1,
		MaxGrantTTLSec: 300, MaxTimeoutSec: 120,
		CPUs: 1, MemoryMB: 512, PIDs: 128, ReadOnlyRoot: true, ReadinessCacheSec: 15,
	}
}

// parseAdmission fails closed: an invalid section must not be treated as a missing section.
func parseAdmission(section json.RawMessage) Admission {
	policy := defaultPolicy()
	if len(section) > 0 {
		err := loose.DecodeStrict(section, &policy)
		if err == nil {
			err = policy.check()
		}
		if err != nil {
			return closedAdmission(fmt.Errorf("admission: %w", err))
		}
	}
	return Admission{Policy: policy}
}

func closedAdmission(why error) Admission {
	policy := defaultPolicy()
	policy.Required = true
	return Admission{Policy: policy, Err: why}
}

// After returns the section as it applies to a client whose earlier section was previous.
func (a Admission) After(previous Admission) Admission {
	latched := previous.latched || bool(previous.Required) && previous.Err == nil
	if latched && !bool(a.Required) {
		a = closedAdmission(errors.New("admission: once managed mode is on, only a restart turns it off: " +
			"systemctl restart langbox"))
	}
	a.latched = latched
	return a
}

func (p *Policy) check() error {
	spec := p.Spec()
	return errors.Join(
		setting.OneOf("logical_session_id", p.Session, ManagedSession),
		setting.OneOf("required_backend", p.Backend, string(box.Nsjail)),
		setting.Between("max_sessions", p.MaxSessions, 0, 1),
		setting.Between("max_managed_processes", p.MaxProcesses, 0, 0),
		setting.Between("max_grant_ttl_sec", p.MaxGrantTTLSec, 1, math.MaxInt32),
		setting.Between("max_timeout_sec", p.MaxTimeoutSec, 1, MaxTimeoutSec),
		setting.Between("readiness_cache_sec", p.ReadinessCacheSec, 0, math.MaxInt32),
		spec.Validate(),
	)
}

// Spec returns the spec of a tenant's session, without its directories.
func (p *Policy) Spec() box.Spec {
	spec := box.DefaultSpec()
	spec.Backend, spec.Persistent, spec.ReadOnlyRoot = box.Nsjail, true, bool(p.ReadOnlyRoot)
	spec.Limits = box.Limits{CPUs: float64(p.CPUs), MemoryMB: int(p.MemoryMB), PIDs: int(p.PIDs)}
	spec.WorkspaceQuotaMB = int(p.WorkspaceQuotaMB)
	return spec
}
