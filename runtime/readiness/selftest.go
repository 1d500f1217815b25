package readiness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/admission/policy"
	"langbox/runtime/provision"
	"langbox/runtime/session"
)

const (
	// selfTestTTL is how long a passed self-test counts. Running a jail into its limits
	// costs too much to repeat for each poll, and each session checks its own quota.
	selfTestTTL = 10 * time.Minute

	// quotaMB is what each directory of the self-test gets. The script tries to write more.
	quotaMB = 1

	skillsPath = "/skills"
)

// script prints "name value" lines. Its arguments are the state directory and the directory of all tenants.
const script = `
for kind in user mnt pid ipc uts net cgroup; do echo "$kind $(readlink /proc/self/ns/$kind)"; done
echo "hierarchy $(cat /proc/self/cgroup)"
echo "routes $(cat /proc/net/route /proc/net/ipv6_route 2>/dev/null | grep -cvE '^Iface| lo$')"
[ -e "$1/runs" ] || [ -e "$2" ] || echo "host hidden"
(: >/usr/.probe) 2>/dev/null || echo "programs read-only"
(: >/opt/langbot-artifacts/.probe) 2>/dev/null || echo "artifacts read-only"
bounded() {
	failure=$(LC_ALL=C dd if=/dev/zero of="$1/big" bs=1048576 count="$2" conv=fsync 2>&1)
	rm -f "$1/big"
	case $failure in *"No space left"* | *[Qq]"uota exceeded"*) echo small >"$1/small" && rm "$1/small" ;; *) false ;; esac
}
crowded() (
	cd "$1" && n=0 && while [ $n -lt 1000 ] && true 2>/dev/null >$n; do n=$((n+1)); done
	[ $n -gt 100 ] && [ $n -lt 1000 ]
)
for dir in /workspace /skills; do
	[ -d $dir ] || continue
	bounded $dir 2 && echo "$dir bounded"
	crowded $dir && echo "$dir/* bounded"
done
bounded /tmp 2 && bounded /var/tmp 2 && bounded "$HOME" 2 && bounded /dev/shm 17 &&
	{ [ ! -w / ] || bounded / 2; } && echo "scratch bounded"
`

type selfTestCache struct {
	findings Findings
	settings string
	at       time.Time
}

// get returns the last findings if they all passed and still apply, and otherwise runs the self-test.
func (cache *selfTestCache) get(
	ctx context.Context, p *provision.Provisioner, subject Subject, backend box.Backend,
) Findings {
	c := subject.Rules.Config
	workspace, _ := p.QuotaMethod(c)
	skills, _ := p.Storage.Method(c.SkillsRoot)
	settings := fmt.Sprint(c.Admission.Policy, c.NetworkMode, c.DefaultWorkspace, workspace, c.SkillsRoot, skills,
		backend.Traits().Engine)
	last := Readiness{Findings: cache.findings, AllowSoft: p.Storage.AllowSoft}
	if settings != cache.settings || last.Err() != nil || time.Since(cache.at) > selfTestTTL {
		t := &selfTest{Subject: subject, provisioner: p, missing: map[string]error{}, seen: map[string]string{}}
		t.err = t.run(ctx, backend)
		*cache = selfTestCache{t.findings(), settings, time.Now()}
	}
	return cache.findings
}

// A selfTest runs the script in a jail that is made as a tenant's would be.
type selfTest struct {
	Subject
	provisioner *provision.Provisioner

	err      error
	enforced box.Enforced
	missing  map[string]error  // by mount path: why a directory has no quota
	seen     map[string]string // the script's output
}

func (t *selfTest) run(ctx context.Context, backend box.Backend) (err error) {
	c, state := t.Rules.Config, t.provisioner.State
	spec := c.Admission.Spec()
	spec.Limits.MemoryMB, spec.Limits.PIDs, spec.WorkspaceQuotaMB = 64, 16, quotaMB
	if !c.NetworkMode {
		// The names are fixed, so that the next self-test removes what a crash has left.
		dir := func(root, name string) string {
			return filepath.Join(root, policy.TenantsDir, ".langbox-probe-"+state.StateID+"-"+name)
		}
		workspace, skills := dir(c.DefaultWorkspace, "workspace"), dir(c.SkillsRoot, "skills")
		for _, dir := range []string{workspace, skills} {
			if err := t.remove(dir); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, t.remove(dir)) }()
		}
		quota, err := t.provisioner.AcquireDir(t.Host, skills, quotaMB, false)
		if err != nil {
			return err
		}
		defer quota.Release()
		spec.Workspace.HostPath, t.missing[skillsPath] = workspace, quota.Missing
		spec.ExtraMounts = []box.Mount{{HostPath: skills, MountPath: skillsPath, Mode: box.ReadWrite}}
	}
	resources := t.Rules.Resources(&spec, backend.Traits())
	resources.ScratchMB = min(resources.ScratchMB, quotaMB)
	sandbox, err := t.provisioner.Create(ctx, &provision.Request{
		Session: box.Session{Label: "readiness"}, Spec: &spec, Backend: backend, Resources: resources,
		Host: t.Host, Hidden: t.Hidden, NetworkMode: c.NetworkMode,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sandbox.Close(ctx)) }()
	missing := sandbox.Layout.Bounds.Missing
	t.enforced, t.missing[box.WorkspacePath] = sandbox.Inner.Enforced(), failIf(missing != "", missing)

	var output strings.Builder
	args := []string{"sh", state.Root, filepath.Join(hostfs.ResolveSetting(c.DefaultWorkspace), policy.TenantsDir)}
	request := &box.Request{
		Command: box.Command{Script: script, Args: args, Dir: "/"}, Stdout: &output, Stderr: io.Discard,
	}
	_, err = session.Execute(ctx, sandbox.Inner, request)
	for line := range strings.Lines(output.String()) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		t.seen[name] = value
	}
	return err
}

// remove lifts the quota of a directory of the self-test, and removes the directory.
func (t *selfTest) remove(name string) error {
	quota, err := t.provisioner.AcquireDir(t.Host, name, 0, false)
	if err != nil {
		return err
	}
	defer quota.Release()
	return hostfs.As(t.Host.User, func() error { return statedir.Remove(name) })
}

func (t *selfTest) findings() Findings {
	unified := strings.HasPrefix(t.seen["hierarchy"], "0::") && t.enforced.All()
	return Findings{
		checkCgroups: cmp.Or(
			t.namespace("cgroup"),
			failIf(!unified, "the jail's memory, PIDs and CPU are not all limited by cgroup v2"),
		),
		checkNamespaces: cmp.Or(t.namespace("user"), t.namespace("pid"), t.namespace("ipc"), t.namespace("uts")),
		checkMounts: cmp.Or(t.namespace("mnt"), t.expect("host", "hidden", "the jail can see other tenants' directories"),
			t.expect("programs", "read-only", "the jail can write /usr")),
		checkNetwork: cmp.Or(t.namespace("net"), t.expect("routes", "0", "the jail has a route to another host")),
		checkWorkspaceQuota: cmp.Or(failIf(t.Rules.Config.Admission.WorkspaceQuotaMB == 0,
			"admission.workspace_quota_mb is 0"),
			t.bounded(box.WorkspacePath, "")),
		checkSkillQuota: t.bounded(skillsPath, ""),
		checkInodes:     cmp.Or(t.bounded(box.WorkspacePath, "/*"), t.bounded(skillsPath, "/*")),
		checkScratch: t.expect("scratch", "bounded",
			"the jail's /tmp or HOME has no bound: storage.scratch_mb must be above 0"),
	}
}

func (t *selfTest) expect(name, value, otherwise string) error {
	return cmp.Or(t.err, failIf(t.seen[name] != value, otherwise))
}

func (t *selfTest) namespace(kind string) error {
	ours, err := os.Readlink("/proc/self/ns/" + kind)
	return cmp.Or(
		t.err,
		err,
		failIf(t.seen[kind] == "" || t.seen[kind] == ours, "the jail has no "+kind+" namespace of its own"),
	)
}

func (t *selfTest) bounded(dir, suffix string) error {
	if t.Rules.Config.NetworkMode && dir == skillsPath { // skills are artifacts then, and their cache has its own limit
		return t.expect("artifacts", "read-only", "the jail can write "+box.ArtifactsPath)
	}
	return cmp.Or(t.missing[dir], t.expect(dir+suffix, "bounded", "the jail wrote past its quota in "+dir))
}
