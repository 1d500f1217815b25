// Package box is the vocabulary of langbox: what a sandbox is asked to be,
// what a command in it yields, and the interfaces that a backend implements.
package box

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
)

// Paths inside every sandbox.
const (
	WorkspacePath = "/workspace"             // where the workspace is, unless the spec moves it
	ArtifactsPath = "/opt/langbot-artifacts" // read-only inside; the daemon can add to it at any time
	PrivatePath   = "/.langbox"              // the agent and its helpers
	SharedPath    = "/shared"                // the directory that all chats and MCP servers of a tenant have
	ServerPath    = "/srv/mcp"               // an MCP server's own files
)

// DefaultImage is the image that LangBot asks for unless configured otherwise.
const DefaultImage = "rockchin/langbot-sandbox:latest"

// Bounds on a spec, well above real use.
const (
	MaxCPUs     = 1024
	MinMemoryMB = 32
	MaxMemoryMB = 1 << 24
	MaxPIDs     = 1 << 20
	MaxQuotaMB  = 1<<31 - 1
	MaxMounts   = 256
	maxPathLen  = 4095
)

// A Family is a backend as LangBot knows it. Later LangBots reject any other name.
type Family string

// The families, and Local, which stands for the first of Docker and Nsjail that works.
const (
	Local  Family = "local"
	Docker Family = "docker"
	Nsjail Family = "nsjail"
	Host   Family = "host"
	E2B    Family = "e2b"
)

// ParseFamily reads a backend's name as a person writes it.
func ParseFamily(name string) (Family, error) {
	switch family := Family(strings.ToLower(strings.TrimSpace(name))); family {
	case Local, Docker, Nsjail, Host, E2B:
		return family, nil
	case "containerd", "podman":
		return Docker, nil
	default:
		return "", ErrInvalid.Errorf("backend must be local, docker, containerd, nsjail, host or e2b, not %.40q", name)
	}
}

// Network says whether a sandbox may reach anything but its own loopback.
type Network string

// The network settings.
const (
	NetworkOff Network = "off"
	NetworkOn  Network = "on"
)

// A Mode is the access that a sandbox has to a mount.
type Mode string

// The modes.
const (
	ReadWrite Mode = "rw"
	ReadOnly  Mode = "ro"
	Unmounted Mode = "none"
)

// A Mount asks for a host path to appear in a sandbox.
type Mount struct {
	HostPath  string `json:"host_path"`
	MountPath string `json:"mount_path"`
	Mode      Mode   `json:"mode"`
}

// Limits is a budget of resources.
type Limits struct {
	CPUs     float64 `json:"cpus"` // 0 lifts the limit; a Spec cannot ask for that
	MemoryMB int     `json:"memory_mb"`
	PIDs     int     `json:"pids"` // processes and threads
}

// An Account says where and as whom a remote backend makes sandboxes. It holds a secret.
type Account struct {
	APIKey     string
	APIURL     string
	SandboxURL string
	Template   string
}

// A Spec holds the settings that are fixed for the life of a session.
type Spec struct {
	Backend          Family  // "" leaves the choice to the configuration
	Account          Account // for E2B; the zero value leaves it to the configuration
	Image            string
	Network          Network
	Workspace        Mount // with no HostPath, or Unmounted, it is private scratch space
	ExtraMounts      []Mount
	Limits           Limits
	ReadOnlyRoot     bool
	Persistent       bool
	WorkspaceQuotaMB int
	IdleTTLSec       int // if above 0, how long it lives unused, even if persistent

	// These belong to one request, and may differ from the next.
	Artifacts   []Artifact
	MaxSessions int    // if above 0, the most that the workspace may have with this one
	Generation  string // if set, the session must exist, and be that one
	FixedMounts bool   // other extra mounts are a conflict, and no reason to recreate the session
}

// HasHostWorkspace reports whether the workspace is a directory of the host.
func (s *Spec) HasHostWorkspace() bool {
	return s.Workspace.HostPath != "" && s.Workspace.Mode != Unmounted
}

// Mounted returns the extra mounts that take effect, each once, parents before children.
func (s *Spec) Mounted() []Mount {
	mounts := slices.Grow([]Mount(nil), len(s.ExtraMounts))
	for _, m := range s.ExtraMounts {
		if m.Mode != Unmounted {
			mounts = append(mounts, Mount{path.Clean(m.HostPath), path.Clean(m.MountPath), m.Mode})
		}
	}
	slices.SortFunc(mounts, func(a, b Mount) int { return strings.Compare(a.MountPath, b.MountPath) })
	return slices.Compact(mounts)
}

// Conflict names, as "field=value", the first setting of s that other
// contradicts. It returns "" if there is none.
func (s *Spec) Conflict(other *Spec) string {
	if other.Account != (Account{}) && other.Account != s.Account {
		return "another e2b_config"
	}
	if other.FixedMounts && !slices.Equal(s.Mounted(), other.Mounted()) {
		return "other extra_mounts"
	}
	for _, field := range []struct {
		name         string
		mine, theirs any
	}{
		{"backend", s.Backend, cmp.Or(other.Backend, s.Backend)},
		{"network", s.Network, other.Network},
		{"image", s.Image, other.Image},
		{"host_path", s.Workspace.HostPath, other.Workspace.HostPath},
		{"host_path_mode", s.Workspace.Mode, other.Workspace.Mode},
		{"mount_path", s.Workspace.MountPath, other.Workspace.MountPath},
		{"persistent", s.Persistent, other.Persistent},
		{"cpus", s.Limits.CPUs, other.Limits.CPUs},
		{"memory_mb", s.Limits.MemoryMB, other.Limits.MemoryMB},
		{"pids_limit", s.Limits.PIDs, other.Limits.PIDs},
		{"read_only_rootfs", s.ReadOnlyRoot, other.ReadOnlyRoot},
		{"workspace_quota_mb", s.WorkspaceQuotaMB, other.WorkspaceQuotaMB},
	} {
		if field.mine != field.theirs {
			return fmt.Sprintf("%s=%v", field.name, field.mine)
		}
	}
	return ""
}

// Within reports whether the clean path p is root or lies under it.
func Within(p, root string) bool {
	rest, ok := strings.CutPrefix(p, strings.TrimSuffix(root, "/"))
	return ok && (rest == "" || rest[0] == '/')
}
