package policy

import (
	"cmp"
	"path"
	"path/filepath"
	"slices"

	"langbox/box"
	"langbox/runtime/config"
)

// TenantsDir is the directory, in the default workspace and in skills_root, that has a directory for each tenant.
const TenantsDir = "tenants"

// Refusals that concern managed mode as a whole.
var (
	ErrNotManaged  = box.ErrNotAdmitted.Errorf("managed mode is off: admission.required is false")
	ErrNoProcesses = refuse("there are no managed processes")
)

func refuse(format string, args ...any) error {
	return box.ErrNotAdmitted.Errorf("in managed mode, "+format, args...)
}

// Managed reports whether managed mode is on.
func (r Rules) Managed() bool { return bool(r.Config.Admission.Required) }

// GrantPolicy returns the policy that grants must fit.
func (r Rules) GrantPolicy() (config.Policy, error) {
	switch a := r.Config.Admission; {
	case !r.Managed():
		return a.Policy, ErrNotManaged
	case a.Err != nil:
		return a.Policy, box.ErrNotReady.Errorf("%w", a.Err)
	default:
		return a.Policy, nil
	}
}

// CheckFamily refuses, in managed mode, every backend but the required one.
func (r Rules) CheckFamily(family box.Family) error {
	if required := box.Family(r.Config.Admission.Backend); r.Managed() && family != required {
		return refuse("backend must be %s", required)
	}
	return nil
}

// CheckSessionID returns why a request may not name a session by that id.
func (r Rules) CheckSessionID(id string) error {
	err := checkID("session_id", id)
	if err == nil && r.Managed() && id != config.ManagedSession {
		return refuse("session_id must be %s", config.ManagedSession)
	}
	return err
}

// CheckManaged refuses, in managed mode, a session that is not what [Rules.ManagedSpec] returns now.
func (r Rules) CheckManaged(id string, spec *box.Spec) error {
	if !r.Managed() {
		return nil
	}
	required := r.Config.Admission.Spec()
	required.Workspace.HostPath, required.ExtraMounts = spec.Workspace.HostPath, spec.ExtraMounts
	if id != config.ManagedSession || required.Conflict(spec) != "" {
		return box.ErrNotAdmitted.Errorf("the policy of managed mode changed while the request waited")
	}
	return nil
}

// A Tenant is a workspace, for the checks that depend on the host's paths.
type Tenant struct {
	Namespace string
	Resolve   func(path string) (string, error) // follows the links that can be trusted
}

// Dir returns the tenant's directory in root, which is the default workspace or skills_root.
func (t Tenant) Dir(root string) string { return filepath.Join(root, TenantsDir, t.Namespace) }

// resolve returns path itself if it cannot be resolved. Opening that path fails later.
func (t Tenant) resolve(path string) string {
	if resolved, err := t.Resolve(path); err == nil {
		return resolved
	}
	return path
}

// ManagedSpec refuses a spec that managed mode forbids, and otherwise returns the spec that the tenant gets.
func (r Rules) ManagedSpec(asked *box.Spec, workdir string, tenant Tenant) (*box.Spec, error) {
	spec, own := r.Config.Admission.Spec(), tenant.resolve(tenant.Dir(r.Config.DefaultWorkspace))
	switch err := r.CheckFamily(cmp.Or(asked.Backend, spec.Backend)); {
	case err != nil:
		return nil, err
	case asked.Network != box.NetworkOff:
		return nil, refuse("network must be off")
	case len(asked.ExtraMounts) > 0 && !asked.FixedMounts:
		return nil, refuse("extra_mounts must be empty")
	case asked.Workspace.MountPath != box.WorkspacePath:
		return nil, refuse("mount_path must be %s", box.WorkspacePath)
	case !box.Within(path.Clean(workdir), box.WorkspacePath):
		return nil, refuse("workdir must stay under %s", box.WorkspacePath)
	case asked.Workspace.HostPath != "" && tenant.resolve(asked.Workspace.HostPath) != own:
		return nil, refuse("host_path must be the workspace's own directory")
	}
	var err error
	if spec.ExtraMounts, err = r.checkMounts(asked, own, tenant); err != nil {
		return nil, err
	}
	spec.Artifacts, spec.FixedMounts = asked.Artifacts, asked.FixedMounts
	spec.Generation, spec.IdleTTLSec = asked.Generation, asked.IdleTTLSec
	spec.Workspace.HostPath = own
	if r.Config.NetworkMode {
		spec.Workspace.HostPath = asked.Workspace.HostPath
	}
	return &spec, nil
}

// checkMounts refuses the host's files that a tenant may not see, and returns the extra mounts with resolved sources.
func (r Rules) checkMounts(spec *box.Spec, own string, tenant Tenant) (mounts []box.Mount, err error) {
	for _, m := range spec.ExtraMounts {
		if m.Mode != box.ReadOnly || !box.Within(path.Clean(m.MountPath), box.WorkspacePath) {
			return nil, refuse("an extra mount must be read-only, and below %s", box.WorkspacePath)
		}
		if m.HostPath, err = r.checkSource(m.HostPath, tenant); err != nil {
			return nil, err
		}
		if m.HostPath != own && box.Within(m.HostPath, own) {
			return nil, refuse("an extra mount cannot come from inside the workspace, which is mounted already")
		}
		mounts = append(mounts, m)
	}
	for _, a := range spec.Artifacts {
		if a.HostPath == "" {
			continue
		}
		for _, name := range []string{a.HostPath, a.ManifestPath} {
			if _, err := r.checkSource(name, tenant); err != nil {
				return nil, err
			}
		}
	}
	return mounts, nil
}

// checkSource returns a resolved path. No sandbox can change where it leads, so the check stays valid.
func (r Rules) checkSource(name string, tenant Tenant) (string, error) {
	source, err := tenant.Resolve(name)
	if err != nil {
		return "", refuse("the path of an extra mount must resolve: %w", err)
	}
	hasSource := func(root string) bool { return box.Within(source, tenant.resolve(root)) }
	if !slices.ContainsFunc(r.Config.MountRoots, hasSource) {
		return "", refuse("an extra mount must come from under local.allowed_mount_roots")
	}
	// All other data of tenants is in the state directory, which no source may overlap.
	for _, root := range []string{r.Config.DefaultWorkspace, r.Config.SkillsRoot} {
		all := tenant.resolve(filepath.Join(root, TenantsDir))
		if box.Within(all, source) || box.Within(source, all) && !box.Within(source, filepath.Join(all, tenant.Namespace)) {
			return "", refuse("an extra mount must not contain, or lie in, another workspace's directory")
		}
	}
	return source, nil
}
