// Package policy decides what a request may have, from the client's config and the operator's file.
// Its functions are pure. A session that is taken over after a restart passes the same checks as a new one.
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"langbox/box"
	"langbox/internal/gateway/netpolicy"
	"langbox/runtime/config"
)

const maxIDLength = 1024

// Rules are the settings that apply to one client at one moment.
type Rules struct {
	Operator  *config.Operator
	Config    *config.Box
	Anonymous bool // the client connects over TCP with no token
}

var specChecks = []func(Rules, *box.Spec) error{
	Rules.checkFields,
	Rules.checkNetwork,
	Rules.checkCeiling,
	Rules.checkTransferMode,
}

// CheckSession returns why a client may not have a session.
func (r Rules) CheckSession(id string, spec *box.Spec) error {
	if err := checkID("session_id", id); err != nil {
		return err
	}
	for _, check := range specChecks {
		if err := check(r, spec); err != nil {
			return err
		}
	}
	return nil
}

func (Rules) checkFields(spec *box.Spec) error { return spec.Validate() }

func (r Rules) checkNetwork(spec *box.Spec) error {
	if spec.Network == box.NetworkOn && r.Operator.Network.Mode == netpolicy.ModeOff {
		return box.ErrInvalid.Errorf("network must be off: the operator's file has network.mode: off")
	}
	return nil
}

func (r Rules) checkCeiling(spec *box.Spec) error { return r.CheckLimits(spec.Limits) }

func (r Rules) checkTransferMode(spec *box.Spec) error {
	fromHost := spec.Workspace.HostPath != "" || len(spec.ExtraMounts) > 0 ||
		slices.ContainsFunc(spec.Artifacts, func(a box.Artifact) bool { return a.HostPath != "" })
	if r.Config.NetworkMode && (fromHost || spec.Workspace.MountPath != box.WorkspacePath) {
		return box.ErrInvalid.Errorf("with file_transfer_mode: network, host_path must be null, "+
			"extra_mounts empty, and mount_path %s", box.WorkspacePath)
	}
	return nil
}

// CheckLimits refuses limits above the operator's ceiling.
// It does not lower them, so that a session has the limits that it reports.
func (r Rules) CheckLimits(limits box.Limits) error {
	if limits.CPUs == 0 && r.requiresCPULimit() {
		return box.ErrInvalid.Errorf("cpus must have a limit: the operator's file sets max.cpus or require_limits")
	}
	return cmp.Or(
		atMost("cpus", limits.CPUs, float64(r.Operator.Max.CPUs)),
		atMost("memory_mb", limits.MemoryMB, int(r.Operator.Max.MemoryMB)),
		atMost("pids_limit", limits.PIDs, int(r.Operator.Max.PIDs)),
	)
}

// CheckTimeout returns why a client's command may not have that timeout.
func (r Rules) CheckTimeout(seconds int) error {
	return cmp.Or(
		box.CheckRange("timeout_sec", seconds, 1, config.MaxTimeoutSec),
		atMost("timeout_sec", seconds, int(r.Operator.Max.TimeoutSec)),
	)
}

// CheckProcess returns why a client may not start a managed process.
func (r Rules) CheckProcess(id string, cmd *box.Command, memoryMB int) error {
	if r.Managed() {
		return ErrNoProcesses
	}
	if cmd.Args[1] == "" {
		return box.ErrInvalid.Errorf("command must not be empty")
	}
	return cmp.Or(
		checkID("process_id", id),
		box.CheckPath("cwd", cmd.Dir),
		box.CheckRange("memory_mb", memoryMB, 0, box.MaxMemoryMB),
		atMost("memory_mb", memoryMB, int(r.Operator.Max.MemoryMB)),
		cmd.Validate(),
	)
}

// CheckIsolation refuses a backend with no isolation to a client that has no token.
func (r Rules) CheckIsolation(traits box.Traits) error {
	if !traits.Isolated && r.Anonymous {
		return box.ErrInvalid.Errorf("backend host runs commands with no isolation, " +
			"and so needs LANGBOT_BOX_CONTROL_TOKEN over TCP")
	}
	return nil
}

// CheckBackend returns why the operator's file lets no client use a backend.
func CheckBackend(operator *config.Operator, traits box.Traits) error {
	if !traits.Isolated && !bool(operator.AllowHost) {
		return errors.New("the operator's file has allow_host: false")
	}
	return nil
}

// CheckEnforced refuses a sandbox that lacks a limit which the operator's file requires.
func CheckEnforced(operator *config.Operator, traits box.Traits, enforced box.Enforced) error {
	ownMachine := traits.Remote && !traits.Container // its size is the limit
	switch {
	case requiresAllLimits(operator) && !enforced.All():
		return errors.New("require_limits is set, and not all limits can be enforced")
	case operator.RequireLimits != nil || ownMachine || enforced.Memory && enforced.PIDs:
		return nil
	}
	return errors.New("memory and processes cannot be limited, so one command could stop the machine; " +
		"to accept that, set require_limits: false in the operator's file")
}

func requiresAllLimits(operator *config.Operator) bool {
	return operator.RequireLimits != nil && bool(*operator.RequireLimits)
}

// Resources is what a session gets beyond its spec.
type Resources struct {
	Limits      box.Limits
	ScratchMB   int      // 0 is no bound
	HostNetwork bool     // it shares the host's network namespace
	HostPaths   []string // of jail.read_only_paths
}

// Resources returns what a new session gets on a backend with the given traits.
func (r Rules) Resources(spec *box.Spec, traits box.Traits) Resources {
	given := Resources{Limits: spec.Limits}
	if !r.LimitsCPU(traits) {
		given.Limits.CPUs = 0
	}
	if traits.Confined() {
		given.ScratchMB = r.Operator.ScratchMB
		given.HostNetwork = spec.Network == box.NetworkOn && r.Operator.Network.Mode == netpolicy.ModeHost
	}
	if traits.HostPrograms {
		given.HostPaths = r.Operator.JailPaths
	}
	return given
}

// LimitsCPU reports whether a new session gets its CPU limit.
// The client's docker.cpu_limit_enabled: false cannot remove a limit that the operator requires.
func (r Rules) LimitsCPU(traits box.Traits) bool {
	return !traits.Container || r.Config.LimitContainers || r.requiresCPULimit()
}

func (r Rules) requiresCPULimit() bool {
	return requiresAllLimits(r.Operator) || r.Operator.Max.CPUs < box.MaxCPUs
}

// CheckResources refuses a running session that has more than a new session would get.
func (r Rules) CheckResources(has Resources, spec *box.Spec, traits box.Traits) error {
	allowed := r.Resources(spec, traits)
	if has.HostNetwork && !allowed.HostNetwork {
		return errors.New("network.mode is no longer host")
	}
	if allowed.ScratchMB > 0 && (has.ScratchMB == 0 || has.ScratchMB > allowed.ScratchMB) {
		return errors.New("its scratch space is larger than storage.scratch_mb")
	}
	for _, path := range has.HostPaths {
		if !slices.Contains(allowed.HostPaths, path) {
			return fmt.Errorf("jail.read_only_paths no longer has %q", path)
		}
	}
	return r.CheckLimits(has.Limits)
}

func checkID(field, id string) error {
	if id == "" || len(id) > maxIDLength {
		return box.ErrInvalid.Errorf("%s must have 1 to %d bytes", field, maxIDLength)
	}
	return nil
}

func atMost[T int | float64](field string, value, ceiling T) error {
	if value > ceiling {
		return box.ErrInvalid.Errorf("%s of %v is above the operator's max.%[1]s of %[3]v", field, value, ceiling)
	}
	return nil
}
