// Package admission decides, for one tenant of managed mode, which grants and revocations stand.
// It has no clock, lock or session of its own.
package admission

import (
	"cmp"
	"math"
	"time"

	"langbox/box"
	"langbox/runtime/config"
)

// A Grant lets one generation of a tenant have sessions for a while.
type Grant struct {
	Generation   int       `json:"generation"`
	Revision     int       `json:"revision"`
	Expires      time.Time `json:"expires"`
	MaxSessions  int       `json:"max_sessions"`
	MaxProcesses int       `json:"max_processes"`
}

// Validate names, as the wire does, a field that no grant can have.
func (g *Grant) Validate() error {
	return cmp.Or(
		box.CheckRange("execution_generation", g.Generation, 1, math.MaxInt),
		CheckRevision(g.Revision),
		box.CheckRange("max_sessions", g.MaxSessions, 0, math.MaxInt),
		box.CheckRange("max_managed_processes", g.MaxProcesses, 0, math.MaxInt),
	)
}

// CheckRevision reports whether a grant can have that revision.
func CheckRevision(revision int) error {
	return box.CheckRange("entitlement_revision", revision, 1, math.MaxInt)
}

// A Record is all that is remembered of a tenant. The zero value is one never heard of.
type Record struct {
	Grant   Grant `json:"grant,omitzero"`    // the latest, which may have ended
	Revoked int   `json:"revoked,omitempty"` // this revision and all before it
}

var refuse = box.ErrNotAdmitted.Errorf

func (r Record) live(now time.Time) bool {
	return r.Grant.Revision > r.Revoked && now.Before(r.Grant.Expires)
}

func checkCaps(g Grant, policy config.Policy) error {
	if g.MaxSessions > int(policy.MaxSessions) || g.MaxProcesses > int(policy.MaxProcesses) {
		return refuse("the grant exceeds the policy's max_sessions of %d or max_managed_processes of %d", policy.MaxSessions,
			policy.MaxProcesses)
	}
	return nil
}

// With returns the record after a grant, given the highest generation seen.
// If fresh, no session from before the grant may go on.
func (r Record) With(
	g Grant, policy config.Policy, generation int, now time.Time,
) (after Record, fresh bool, err error) {
	old := r.Grant
	switch {
	case !now.Before(g.Expires):
		err = refuse("the grant has expired")
	case g.Expires.Sub(now) > time.Duration(policy.MaxGrantTTLSec)*time.Second:
		err = refuse("the grant outlives the policy's max_grant_ttl_sec of %d", policy.MaxGrantTTLSec)
	case g.Revision <= r.Revoked:
		err = refuse("revision %d of the grant has been revoked", g.Revision)
	case g.Revision < old.Revision:
		err = refuse("revision %d of the grant is older than revision %d", g.Revision, old.Revision)
	case g.Generation < generation:
		err = refuse("generation %d of the grant is older than generation %d", g.Generation, generation)
	case g.Revision == old.Revision && (g.MaxSessions != old.MaxSessions || g.MaxProcesses != old.MaxProcesses):
		err = refuse("the grant's limits changed, and its revision did not")
	default:
		err = checkCaps(g, policy)
	}
	if err != nil {
		return r, false, err
	}
	if g.Revision == old.Revision && g.Generation == old.Generation && old.Expires.After(g.Expires) {
		g.Expires = old.Expires // a duplicate that was overtaken
	}
	return Record{g, r.Revoked}, !r.live(now) || g.Generation != old.Generation || g.MaxSessions == 0, nil
}

// Without returns the record after a revocation.
func (r Record) Without(revision int) (Record, error) {
	if highest := max(r.Grant.Revision, r.Revoked); revision < highest {
		return r, refuse("revision %d of the revocation is older than revision %d", revision, highest)
	}
	return Record{r.Grant, revision}, nil
}

// Admit reports whether that generation may use a session now.
func (r Record) Admit(generation int, policy config.Policy, now time.Time) error {
	switch {
	case r.Grant.Revision <= r.Revoked:
		return refuse("the workspace has no grant")
	case !r.live(now):
		return refuse("the workspace's grant has expired")
	case r.Grant.Generation != generation:
		return refuse("the workspace's grant is for another generation")
	case r.Grant.MaxSessions == 0:
		return refuse("the workspace's grant allows no session")
	}
	return checkCaps(r.Grant, policy)
}
