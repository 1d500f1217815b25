package box

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// Bounds on a command. The kernel takes no argument or variable of 128 KiB or more.
const (
	MaxArgLen   = 128<<10 - 1
	maxArgBytes = 1 << 20 // arguments and environment together
	maxArgCount = 8192    // likewise
	maxImageLen = 512
)

// Validate returns an [ErrInvalid] that names the first bad field as the wire does.
func (s *Spec) Validate() error {
	return cmp.Or(
		require(s.Network == NetworkOff || s.Network == NetworkOn, "network must be off or on, not %.40q", s.Network),
		require(s.Image != "" && len(s.Image) <= maxImageLen, "image must have 1 to %d characters", maxImageLen),
		require(s.Limits.CPUs > 0 && s.Limits.CPUs <= MaxCPUs, "cpus must be above 0 and at most %d", MaxCPUs),
		CheckRange("memory_mb", s.Limits.MemoryMB, MinMemoryMB, MaxMemoryMB),
		CheckRange("pids_limit", s.Limits.PIDs, 1, MaxPIDs),
		CheckRange("workspace_quota_mb", s.WorkspaceQuotaMB, 0, MaxQuotaMB),
		checkMode("host_path_mode", s.Workspace.Mode),
		CheckPath("host_path", cmp.Or(s.Workspace.HostPath, "/")),
		checkTarget("mount_path", s.Workspace.MountPath),
		s.checkExtraMounts(),
	)
}

func (s *Spec) checkExtraMounts() error {
	if len(s.ExtraMounts)+len(s.Artifacts) > MaxMounts {
		return ErrInvalid.Errorf("extra_mounts has more than %d entries, with artifact_mounts", MaxMounts)
	}
	for _, a := range s.Artifacts {
		if err := a.validate(); err != nil {
			return err
		}
	}
	for i, m := range s.ExtraMounts {
		err := cmp.Or(checkMode("mode", m.Mode), CheckPath("host_path", m.HostPath), checkTarget("mount_path", m.MountPath))
		if err != nil {
			return ErrInvalid.Errorf("extra_mounts[%d].%w", i, err)
		}
	}
	previous := ""
	for _, m := range s.Mounted() {
		if Within(path.Clean(s.Workspace.MountPath), m.MountPath) {
			return ErrInvalid.Errorf("extra_mounts: mount_path %q would cover the workspace", m.MountPath)
		}
		if m.MountPath == previous {
			return ErrInvalid.Errorf("extra_mounts: mount_path %q is used twice", m.MountPath)
		}
		previous = m.MountPath
	}
	return nil
}

// CheckWorkdir reports whether a command of this session may start in dir.
func (s *Spec) CheckWorkdir(dir string) error {
	return cmp.Or(
		CheckPath("workdir", dir),
		require(!s.HasHostWorkspace() || Within(path.Clean(dir), path.Clean(s.Workspace.MountPath)),
			"workdir must stay under %s", s.Workspace.MountPath),
	)
}

// Validate reports whether the kernel would take the command's text, arguments and environment.
func (c *Command) Validate() error {
	if strings.ContainsRune(c.Script, 0) {
		return ErrInvalid.Errorf("cmd must not contain NUL")
	}
	total := 0
	for _, arg := range c.Args {
		if len(arg) > MaxArgLen || strings.ContainsRune(arg, 0) {
			return ErrInvalid.Errorf("command and args must each be under 128 KiB and free of NUL")
		}
		total += len(arg)
	}
	for name, value := range c.Env {
		if name == "" || strings.ContainsAny(name, "=\x00") {
			return ErrInvalid.Errorf("env: %.40q is not a variable's name", name)
		}
		size := len(name) + len("=") + len(value)
		if size > MaxArgLen || strings.ContainsRune(value, 0) {
			return ErrInvalid.Errorf("env: %.40q must be under 128 KiB and free of NUL", name)
		}
		total += size
	}
	return require(total <= maxArgBytes && len(c.Args)+len(c.Env) <= maxArgCount,
		"args and env together must stay within %d bytes and %d entries", maxArgBytes, maxArgCount)
}

// CheckRange returns an [ErrInvalid] that names field unless low <= value <= high.
func CheckRange(field string, value, low, high int) error {
	return require(low <= value && value <= high, "%s must be between %d and %d, not %d", field, low, high, value)
}

// CheckPath returns an [ErrInvalid] that names field unless p is a usable absolute path.
func CheckPath(field, p string) error {
	return cmp.Or(
		require(path.IsAbs(p), "%s must be an absolute path, not %.80q", field, p),
		require(len(p) <= maxPathLen && !strings.ContainsRune(p, 0), "%s must be at most %d bytes and free of NUL", field,
			maxPathLen),
	)
}

func checkMode(field string, mode Mode) error {
	return require(mode == ReadWrite || mode == ReadOnly || mode == Unmounted, "%s must be rw, ro or none, not %.40q",
		field, mode)
}

func checkTarget(field, target string) error {
	if err := CheckPath(field, target); err != nil {
		return err
	}
	target = path.Clean(target)
	for _, reserved := range []string{"/proc", "/sys", "/dev", PrivatePath, ArtifactsPath} {
		if Within(target, reserved) || Within(reserved, target) {
			return ErrInvalid.Errorf("%s %q overlaps %s, which the sandbox itself needs", field, target, reserved)
		}
	}
	system := []string{"/usr", "/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc"}
	return require(!slices.Contains(system, target), "%s %q would cover the sandbox's own programs", field, target)
}

func require(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return ErrInvalid.Errorf(format, args...)
}
