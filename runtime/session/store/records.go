package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"langbox/box"
	"langbox/internal/statedir"
	"langbox/runtime/admission"
	"langbox/runtime/config"
	"langbox/runtime/provision"
	"langbox/runtime/relay"
)

// version rises with any change that an older daemon would misread. A new field needs no new version.
const version = 1

type versioned struct {
	Version int `json:"version"`
}

func (v versioned) check() error {
	if v.Version != version {
		return fmt.Errorf("its version is %d, and this langbox reads %d", v.Version, version)
	}
	return nil
}

func read[T interface{ check() error }](path string) (record T, err error) {
	if err = statedir.ReadJSON(path, &record); err == nil {
		err = record.check()
	}
	return record, err
}

// A Client is the record of a principal.
type Client struct {
	versioned
	UID      int             `json:"uid"`
	GID      int             `json:"gid"`
	Sections config.Sections `json:"config"`
	Managed  bool            `json:"managed"` // the sections may say otherwise, as only a restart ends managed mode
	Note     json.RawMessage `json:"note"`
}

// A Fence is the record of a workspace.
type Fence struct {
	versioned
	Instance   string `json:"instance"`
	Workspace  string `json:"workspace"`
	Generation int    `json:"generation"`
	admission.Record
}

// A Session is the record of a session.
type Session struct {
	versioned
	Client     string           `json:"client"`
	Namespace  string           `json:"namespace"`
	Generation int              `json:"generation"`
	ID         string           `json:"id"`
	Engine     string           `json:"engine"`
	Created    time.Time        `json:"created"`
	Spec       Spec             `json:"spec"`
	Layout     provision.Layout `json:"room"`
	Processes  []Process        `json:"processes"`
}

// Budgets returns the limits of the processes that were running, by handle.
func (s *Session) Budgets() map[string]box.Limits {
	budgets := map[string]box.Limits{}
	for _, process := range s.Processes {
		if process.State.Running {
			budgets[process.Handle] = process.Budget
		}
	}
	return budgets
}

// A Process is the record of a managed process.
type Process struct {
	ID      string      `json:"id"`
	Handle  string      `json:"handle"`
	Sandbox string      `json:"sandbox,omitempty"` // the directory of an MCP server's own sandbox
	Command string      `json:"command"`
	Args    []string    `json:"args"`
	Dir     string      `json:"dir"`
	EnvKeys []string    `json:"env_keys"`
	Budget  box.Limits  `json:"budget"`
	State   relay.State `json:"state"`
}

// Spec is the part of a [box.Spec] that outlives a request.
type Spec struct {
	Image        string      `json:"image"`
	Network      box.Network `json:"network"`
	Mounts       []box.Mount `json:"mounts"` // the workspace first
	Limits       box.Limits  `json:"limits"`
	ReadOnlyRoot bool        `json:"read_only_root"`
	Persistent   bool        `json:"persistent"`
	QuotaMB      int         `json:"quota_mb"`
	IdleTTLSec   int         `json:"idle_ttl_sec"`
}

// EncodeSpec returns the record of a spec.
func EncodeSpec(s *box.Spec) Spec {
	mounts := append([]box.Mount{s.Workspace}, s.ExtraMounts...)
	return Spec{s.Image, s.Network, mounts, s.Limits, s.ReadOnlyRoot, s.Persistent, s.WorkspaceQuotaMB, s.IdleTTLSec}
}

// Decode returns the spec that was recorded.
func (r *Spec) Decode() (*box.Spec, error) {
	if len(r.Mounts) == 0 {
		return nil, errors.New("it has no workspace")
	}
	return &box.Spec{
		Image: r.Image, Network: r.Network, Workspace: r.Mounts[0], ExtraMounts: r.Mounts[1:], Limits: r.Limits,
		ReadOnlyRoot: r.ReadOnlyRoot, Persistent: r.Persistent, WorkspaceQuotaMB: r.QuotaMB, IdleTTLSec: r.IdleTTLSec,
	}, nil
}
