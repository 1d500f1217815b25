package config

import (
	"errors"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/disk"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// MaxTimeoutSec is the longest timeout that a client can give a command.
const MaxTimeoutSec = 86_400

const shellName = `(/[\w.+-]+)+|[a-z0-9]+`

// The values of `audit`, which say how much of a command is logged.
const (
	auditDigest = "digest"
	AuditFull   = "full"
	AuditOff    = "off"
)

// Operator is the runtime's part of the operator's file: a ceiling that no client can raise.
type Operator struct {
	MountRoots    loose.List         `json:"mount_roots"`
	AllowHost     loose.Bool         `json:"allow_host"`
	RequireLimits *loose.Bool        `json:"require_limits"` // nil requires limits on memory and PIDs
	Audit         loose.String       `json:"audit"`
	Shell         loose.String       `json:"shell"`
	Max           Ceiling            `json:"max"`
	Network       netpolicy.Settings `json:"network"`
	E2B           E2BCeiling         `json:"e2b"`
	Chats         Chats              `json:"chats"`
	Servers       Servers            `json:"servers"`

	// These are copied from the sections of other packages.
	JailPaths []string      `json:"-"` // what every jail sees of the host
	Reserve   disk.Reserve  `json:"-"` // what stays free on each file system
	Wait      time.Duration `json:"-"` // how long new work waits for memory or PIDs
	ScratchMB int           `json:"-"` // 0 means no limit
	SkillsMB  int           `json:"-"` // for each tenant, in managed mode
}

// Ceiling holds the largest values that a client may ask for.
type Ceiling struct {
	Sessions   loose.Int   `json:"sessions"`  // for each user
	Processes  loose.Int   `json:"processes"` // managed processes, for each user
	Spares     loose.Int   `json:"spares"`    // sandboxes that wait for a session, for all users together
	CPUs       loose.Float `json:"cpus"`
	MemoryMB   loose.Int   `json:"memory_mb"`
	PIDs       loose.Int   `json:"pids_limit"`
	TimeoutSec loose.Int   `json:"timeout_sec"`
}

// DefaultOperator returns the settings of a machine with no operator's file.
func DefaultOperator() *Operator {
	return &Operator{
		AllowHost: true,
		Audit:     auditDigest,
		Max: Ceiling{
			Sessions: maxSessions, Processes: 1024, Spares: 4,
			CPUs: box.MaxCPUs, MemoryMB: box.MaxMemoryMB, PIDs: box.MaxPIDs, TimeoutSec: MaxTimeoutSec,
		},
		Network:   netpolicy.Settings{Mode: netpolicy.ModeFiltered, MaxConnections: 256},
		E2B:       E2BCeiling{Allow: true},
		Chats:     Chats{Private: true, IdleSec: 300, JobSec: 4 * 3600},
		Wait:      5 * time.Second,
		ScratchMB: 4096,
		SkillsMB:  256,
	}
}

// Check returns every mistake, and brings names and paths into their usual form.
func (o *Operator) Check() error {
	o.Audit = loose.String(strings.ToLower(string(o.Audit)))
	if !strings.HasPrefix(string(o.Shell), "/") {
		o.Shell = loose.String(strings.ToLower(string(o.Shell)))
	}

	return errors.Join(
		setting.CleanPaths("mount_roots", o.MountRoots),
		setting.OneOf("audit", o.Audit, auditDigest, AuditFull, AuditOff),
		setting.Match("shell", "a name such as bash, or an absolute path, with no options", shellName, o.Shell),
		o.Max.check(),
		o.Network.Check(),
		o.E2B.check(),
		setting.Between("chats.idle_sec", o.Chats.IdleSec, 1, MaxTimeoutSec),
		setting.Between("chats.job_sec", o.Chats.JobSec, 0, 7*MaxTimeoutSec),
		o.checkServers(),
	)
}

func (c *Ceiling) check() error {
	if c.CPUs <= 0 {
		return errors.New("max.cpus must be above 0")
	}
	return errors.Join(
		setting.Between("max.sessions", c.Sessions, 0, maxSessions),
		setting.Between("max.processes", c.Processes, 0, 65_536),
		setting.Between("max.spares", c.Spares, 0, 64),
		setting.Between("max.memory_mb", c.MemoryMB, box.MinMemoryMB, box.MaxMemoryMB),
		setting.Between("max.pids_limit", c.PIDs, 1, box.MaxPIDs),
		setting.Between("max.timeout_sec", c.TimeoutSec, 1, MaxTimeoutSec),
	)
}
