package box

// Traits are the fixed facts in which backends differ. The runtime decides by them, and never by a backend's name.
type Traits struct {
	// Isolated says that commands cannot reach the host's files, processes or network.
	Isolated bool

	// Remote says that sandboxes run on another machine, and work on copies of their mounts.
	Remote bool

	// Container says that a sandbox's root comes from an image, and that LangBot's `docker` settings apply.
	Container bool

	// FixedMounts says that a spare must know all of its mounts and their modes.
	FixedMounts bool

	// HostPrograms says that a sandbox runs the host's programs, and that its writable root is in its scratch space.
	HostPrograms bool

	// OverlayRoot says that changes to a writable root go to the scratch space, if that is a bounded directory.
	OverlayRoot bool
}

// RootInScratch reports whether the bound of the scratch space also holds for a writable root.
func (t Traits) RootInScratch(scratch Scratch) bool {
	return t.HostPrograms && scratch.Bound != Unbounded || t.OverlayRoot && scratch.Dir != ""
}

// Confined reports whether sandboxes run on this machine and can write only where langbox lets them.
func (t Traits) Confined() bool { return t.Isolated && !t.Remote }

// A Describer is a [Backend] that declares its traits.
type Describer interface {
	Traits() Traits
}

// TraitsOf returns the traits that a backend declares, or else the usual traits of its family.
func TraitsOf(backend Backend) Traits {
	if describer, ok := backend.(Describer); ok {
		return describer.Traits()
	}
	return backend.Family().Traits()
}

// Traits returns what LangBot expects of every backend of the family.
func (f Family) Traits() Traits {
	return Traits{Isolated: f != Host, Remote: f == E2B, Container: f == Docker, HostPrograms: f == Nsjail}
}

// Includes reports whether a request for the family may be served by backend.
func (f Family) Includes(backend Backend) bool {
	return f == backend.Family() || f == Local && TraitsOf(backend).Isolated && !backend.Family().Traits().Remote
}

// SelectableFamilies returns the families that LangBot's web UI offers to a workspace.
func SelectableFamilies() []Family { return []Family{Docker, E2B, Nsjail} }
