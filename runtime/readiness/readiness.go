// Package readiness decides whether managed mode can serve tenants.
// It trusts no setting: it runs a jail, and tries its limits.
package readiness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/admission"
	"langbox/runtime/admission/policy"
	"langbox/runtime/backends"
	"langbox/runtime/config"
	"langbox/runtime/provision"
)

const checkTimeout = 2 * time.Minute

// A Check is one thing that managed mode needs, by its name on the wire.
type Check string

// The checks.
const (
	checkConfiguration   Check = "configuration"
	checkRequiredBackend Check = "required_backend"
	checkWorkspaceMount  Check = "workspace_mount"
	checkBackend         Check = "backend_available"
	checkSessionCap      Check = "session_cap"
	checkProcessCap      Check = "managed_process_cap"
	checkCgroups         Check = "cgroup_v2"
	checkNamespaces      Check = "namespace_isolation"
	checkMounts          Check = "mount_isolation"
	checkNetwork         Check = "network_isolation"
	checkWorkspaceQuota  Check = "hard_workspace_quota"
	checkSkillQuota      Check = "hard_skill_storage_quota"
	checkScratch         Check = "bounded_ephemeral_storage"
	checkInodes          Check = "inode_quota"
)

var (
	isolationChecks = []Check{checkCgroups, checkNamespaces, checkMounts, checkNetwork}
	storageChecks   = []Check{checkWorkspaceQuota, checkSkillQuota, checkScratch, checkInodes}
)

// Findings has, for each check, why it fails, or nil.
type Findings map[Check]error

// Readiness is the state of managed mode at one moment. It is never changed in place.
type Readiness struct {
	Choice    backends.Choice
	Findings  Findings
	AllowSoft bool // the storage checks count as passed

	config *config.Box
	at     time.Time
}

// Passed reports whether a check counts as passed.
func (r *Readiness) Passed(check Check) bool {
	return r.Findings[check] == nil || r.AllowSoft && slices.Contains(storageChecks, check)
}

// Err returns a [box.ErrNotReady] that names each failed check and its cause, or nil.
func (r *Readiness) Err() error {
	var failed []string
	for _, check := range slices.Sorted(maps.Keys(r.Findings)) {
		if !r.Passed(check) {
			failed = append(failed, fmt.Sprintf("%s: %v", check, r.Findings[check]))
		}
	}
	if failed == nil {
		return nil
	}
	return box.ErrNotReady.Errorf("managed mode is not ready: %s", strings.Join(failed, "; "))
}

// A Subject is a client under one config.
type Subject struct {
	Rules         policy.Rules
	Host          *hostfs.Host
	Hidden        []string // as in [provision.Request]
	Choose        func(context.Context) backends.Choice
	MakeWorkspace func() error // makes the default workspace
}

// A Checker shares one evaluation among all callers of one client.
type Checker struct {
	Lifetime    context.Context // an evaluation ends with it, and not with its caller
	Provisioner *provision.Provisioner
	Log         *slog.Logger

	flight   singleflight.Group
	last     atomic.Pointer[Readiness]
	selfTest selfTestCache // used by one evaluation at a time
}

// Check returns an answer for the subject's config that is no older than its readiness_cache_sec.
func (c *Checker) Check(ctx context.Context, subject Subject) *Readiness {
	settings := subject.Rules.Config
	oldest := time.Now().Add(-time.Duration(settings.Admission.ReadinessCacheSec) * time.Second)
	for {
		if r := c.last.Load(); r != nil && r.config == settings && !r.at.Before(oldest) {
			return r
		}
		select {
		case <-c.flight.DoChan("", func() (any, error) { return c.publish(c.evaluate(subject)), nil }):
		case <-ctx.Done():
		}
		if err := cmp.Or(context.Cause(ctx), context.Cause(c.Lifetime)); err != nil {
			return &Readiness{Findings: Findings{checkBackend: err}, Choice: backends.Choice{Err: err}}
		}
	}
}

// Wait returns once no evaluation is running. Call it after Lifetime has ended.
func (c *Checker) Wait() { _, _, _ = c.flight.Do("", func() (any, error) { return nil, nil }) }

func (c *Checker) publish(r *Readiness) *Readiness {
	r.at = time.Now()
	previous := c.last.Swap(r)
	if err := r.Err(); err != nil && (previous == nil || fmt.Sprint(previous.Err()) != err.Error()) {
		c.Log.Warn("no tenant can run a command", "error", err)
	}
	return r
}

func (c *Checker) evaluate(subject Subject) *Readiness {
	ctx, cancel := context.WithTimeout(c.Lifetime, checkTimeout)
	defer cancel()
	rules := subject.Rules
	r := &Readiness{
		AllowSoft: c.Provisioner.Storage.AllowSoft, config: rules.Config,
		Findings: Findings{checkBackend: context.Cause(ctx)},
	}
	if ctx.Err() != nil {
		return r
	}
	r.Choice = subject.Choose(ctx)
	spec := rules.Config.Admission.Spec()
	r.Findings = Findings{
		checkConfiguration: cmp.Or(rules.Config.Admission.Err, rules.CheckLimits(spec.Limits)),
		checkRequiredBackend: failIf(r.Choice.Backend == nil || !spec.Backend.Includes(r.Choice.Backend),
			"box.backend must be "+string(spec.Backend)),
		checkWorkspaceMount: subject.MakeWorkspace(),
		checkBackend:        r.Choice.Err,
	}
	maps.Copy(r.Findings, testCaps(rules))
	untried := failIf(r.Err() != nil, "not tried")
	for _, check := range slices.Concat(isolationChecks, storageChecks) {
		r.Findings[check] = untried
	}
	if untried == nil {
		maps.Copy(r.Findings, c.selfTest.get(ctx, c.Provisioner, subject, r.Choice.Backend))
	}
	return r
}

// testCaps asks the policy for too much, first in a grant and then in a request.
func testCaps(rules policy.Rules) Findings {
	now, limits := time.Now(), rules.Config.Admission.Policy
	grant := func(sessions, processes int) error {
		g := admission.Grant{
			Generation: 1, Revision: 1, Expires: now.Add(time.Second), MaxSessions: sessions, MaxProcesses: processes,
		}
		_, _, err := admission.Record{}.With(g, limits, g.Generation, now)
		return err
	}
	refused := func(what string, err error) error {
		return failIf(box.ClassOf(err) != box.ErrNotAdmitted, what+" was not refused")
	}
	process := box.Program("true")
	process.Dir = box.WorkspacePath
	return Findings{
		checkSessionCap: cmp.Or(
			refused("a grant of two sessions", grant(2, 0)),
			refused("a second session", rules.CheckManaged("second", new(limits.Spec()))),
		),
		checkProcessCap: cmp.Or(
			refused("a grant of a managed process", grant(0, 1)),
			refused("a managed process", rules.CheckProcess("probe", process, 0)),
		),
	}
}

func failIf(failed bool, why string) error {
	if failed {
		return errors.New(why)
	}
	return nil
}
