package box

import (
	"context"
	"errors"
)

// A Backend makes sandboxes of one kind. Its methods are safe for concurrent use.
//
// Every sandbox has one life cycle:
//
//	Prepare or Open ─▶ Attach ─▶ Start… ─▶ Detach or Destroy
//
// A spare is a sandbox that was prepared early. A new mount is another Attach.
type Backend interface {
	Traits() Traits

	// Probe returns what a sandbox would get now, or why none can be made and how to repair that.
	// It has tried the real thing before it first succeeds, and is cheap from then on.
	Probe(ctx context.Context) (Abilities, error)

	// Prepare starts a sandbox that has no file of any session, and that ends with this daemon until it is attached.
	// Its limits hold before any command can run. On failure, nothing is left but the contents of shape.Dir.
	Prepare(ctx context.Context, shape *Shape) (Sandbox, error)

	// Open takes over a sandbox that an earlier daemon has attached, if the backend is [Traits.Resumable].
	// It returns those of the managed processes, given by their [Process.Handle], that were not released.
	// It ends the other processes. It must be called before the first Probe, which removes unused sandboxes.
	Open(ctx context.Context, shape *Shape, budgets map[string]Limits) (Sandbox, map[string]Process, error)

	// Close releases the backend, once all its sandboxes are destroyed or detached.
	Close(ctx context.Context) error
}

// An ImageStore is a [Backend] that keeps images. The family [Local] takes it only if it has the client's image.
type ImageStore interface {
	// Prefetch starts to get the image ready for owner, and does not wait.
	Prefetch(image string, owner User)
	// CheckImage returns why no sandbox could start from the image without a download. It starts no download.
	CheckImage(ctx context.Context, image string) error
}

// A TemplateChecker is a [Backend] whose sandboxes cost money, so that its Probe starts none.
type TemplateChecker interface {
	// CheckTemplate starts and kills a sandbox. Its error is an [ErrInvalid] if the account has no such template.
	CheckTemplate(ctx context.Context) error
}

// Traits are the fixed facts in which backends differ. The runtime decides by them, and never by a backend's name.
type Traits struct {
	Family Family // the name that LangBot knows
	Engine string // what really runs
	Home   string // the target of a bind that replaces HOME; "" if no bind can

	// Isolated says that commands cannot reach the host's files, processes or network.
	Isolated bool
	// Remote says that sandboxes run on another machine, and work on copies of their mounts.
	Remote bool
	// Container says that a sandbox's root comes from an image, and that LangBot's `docker` settings apply.
	Container bool
	// HostPrograms says that a sandbox runs the host's programs, and that its writable root is in its scratch space.
	HostPrograms bool
	// OverlayRoot says that changes to a writable root go to the scratch space, if that is a bounded directory.
	OverlayRoot bool
	// FixedMounts says that a shape must list all mounts and their modes.
	FixedMounts bool
	// Spares says that a sandbox is worth preparing in advance.
	Spares bool
	// Resumable says that a sandbox can outlive its daemon.
	Resumable bool
}

// RootInScratch reports whether the bound of the scratch space also holds for a writable root.
func (t Traits) RootInScratch(scratch Scratch) bool {
	return t.HostPrograms && scratch.Bound != Unbounded || t.OverlayRoot && scratch.Dir != ""
}

// Confined reports whether sandboxes run on this machine and can write only where langbox lets them.
func (t Traits) Confined() bool { return t.Isolated && !t.Remote }

// Traits returns what LangBot expects of every backend of the family.
func (f Family) Traits() Traits {
	return Traits{Family: f, Isolated: f != Host, Remote: f == E2B, Container: f == Docker, HostPrograms: f == Nsjail}
}

// Includes reports whether a request for the family may be served by backend.
func (f Family) Includes(backend Backend) bool {
	t := backend.Traits()
	return f == t.Family || f == Local && t.Isolated && t.Family != E2B
}

// SelectableFamilies returns the families that LangBot's web UI offers to a workspace.
func SelectableFamilies() []Family { return []Family{Docker, E2B, Nsjail} }

// Abilities says which limits are really in force in a backend's sandboxes.
type Abilities struct {
	Enforced Enforced
	Cgroups  string // what enforces the limits, or why some are not enforced
}

// Enforced says which of a [Limits] hold.
type Enforced struct{ Memory, PIDs, CPU bool }

// All reports whether every limit holds.
func (e Enforced) All() bool { return e.Memory && e.PIDs && e.CPU }

// A Site is an [Account] made concrete: it has a key, a template and a whole APIURL.
type Site struct {
	Account
	Domain string // of sandboxes, if neither SandboxURL nor the service names one
}

// ErrBadKey reports that a remote service refuses an account's key.
var ErrBadKey = errors.New("E2B does not accept the API key")
