package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"langbox/box"
	"langbox/internal/config"
)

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

// Readiness is how managed mode stands. It is never changed in place.
type Readiness struct {
	Choice    Choice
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

// An examiner shares one examination among all who ask.
type examiner struct {
	mu      sync.Mutex
	latest  *Readiness    // guarded by mu
	running chan struct{} // guarded by mu; nil unless an examination is under way
	proof   proof         // for the examination under way
}

// Readiness returns an answer for the config in force that is no older than its readiness_cache_sec.
func (p *Principal) Readiness(ctx context.Context) *Readiness {
	e, asked := &p.examiner, time.Now()
	for {
		c := p.Config()
		e.mu.Lock()
		if r := e.latest; r != nil && r.config == c && asked.Sub(r.at) < time.Duration(c.Admission.ReadinessCacheSec)*time.Second {
			e.mu.Unlock()
			return r
		}
		if e.running == nil {
			e.running = make(chan struct{})
			p.background(func() { e.publish(p.examine(c), p.runtime.Log) })
		}
		running := e.running
		e.mu.Unlock()
		if err := cmp.Or(await(ctx, running), context.Cause(p.ctx)); err != nil {
			return &Readiness{Findings: Findings{checkBackend: err}, Choice: Choice{Err: err}}
		}
	}
}

// background runs do and has Close wait for it. Once Close has begun, do must return at once.
func (p *Principal) background(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		go do()
	} else {
		p.work.Go(do)
	}
}

func (e *examiner) publish(r *Readiness, log *slog.Logger) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := r.Err(); err != nil && (e.latest == nil || fmt.Sprint(e.latest.Err()) != err.Error()) {
		log.Warn("no tenant can run a command", "error", err)
	}
	close(e.running)
	e.latest, e.running, r.at = r, nil, time.Now()
}

func (p *Principal) examine(c *config.Box) *Readiness {
	ctx, cancel := context.WithTimeout(p.ctx, probeTimeout)
	defer cancel()
	r := &Readiness{AllowSoft: p.runtime.Storage.AllowSoft, config: c, Findings: Findings{checkBackend: context.Cause(ctx)}}
	if ctx.Err() != nil {
		return r
	}
	r.Choice = p.Backend(ctx)
	spec := c.Admission.Spec()
	r.Findings = Findings{
		checkConfiguration:   cmp.Or(c.Admission.Err, checkCeiling(p.runtime.Operator, &spec)),
		checkRequiredBackend: onlyIf(r.Choice.Backend == nil || r.Choice.Backend.Family() != box.Nsjail, errors.New("box.backend must be nsjail")),
		checkWorkspaceMount:  p.makeDefaultWorkspace(c),
		checkBackend:         r.Choice.Err,
	}
	maps.Copy(r.Findings, proveCaps(ctx, p.runtime, c))
	untried := onlyIf(r.Err() != nil, errors.New("not tried"))
	for _, check := range slices.Concat(isolationChecks, storageChecks) {
		r.Findings[check] = untried
	}
	if untried == nil {
		maps.Copy(r.Findings, p.examiner.proof.of(ctx, p, c, r.Choice.Backend))
	}
	return r
}
