package box

import (
	"strings"
)

// A Profile is one of LangBot's named sets of sandbox settings. LangBot applies
// them itself and sends complete specs; `langbox run` applies them here.
type Profile struct {
	Name          string
	Network       Network
	WorkspaceMode Mode
	Limits        Limits
	ReadOnlyRoot  bool
}

// Profiles returns the profiles. The first holds the defaults of a spec. It stays
// offline here, though later LangBots give their own default the network.
func Profiles() []Profile {
	return []Profile{
		{"default", NetworkOff, ReadWrite, Limits{CPUs: 1, MemoryMB: 512, PIDs: 128}, true},
		{"offline_readonly", NetworkOff, ReadOnly, Limits{CPUs: 0.5, MemoryMB: 256, PIDs: 64}, true},
		{"network_basic", NetworkOn, ReadWrite, Limits{CPUs: 1, MemoryMB: 512, PIDs: 128}, true},
		{"network_extended", NetworkOn, ReadWrite, Limits{CPUs: 2, MemoryMB: 1024, PIDs: 256}, false},
		{"offline", NetworkOff, ReadWrite, Limits{CPUs: 1, MemoryMB: 512, PIDs: 128}, true},
	}
}

// ProfileNamed looks up a profile.
func ProfileNamed(name string) (Profile, error) {
	var names []string
	for _, p := range Profiles() {
		if strings.EqualFold(p.Name, strings.TrimSpace(name)) {
			return p, nil
		}
		names = append(names, p.Name)
	}
	return Profile{}, ErrInvalid.Errorf("profile must be one of %s, not %.40q", strings.Join(names, ", "), name)
}

// Spec returns the profile as a spec with a scratch workspace.
func (p Profile) Spec() Spec {
	return Spec{
		Image:        DefaultImage,
		Network:      p.Network,
		Workspace:    Mount{MountPath: WorkspacePath, Mode: p.WorkspaceMode},
		Limits:       p.Limits,
		ReadOnlyRoot: p.ReadOnlyRoot,
	}
}

// DefaultSpec returns what a spec means by the fields that it leaves out.
func DefaultSpec() Spec { return Profiles()[0].Spec() }
