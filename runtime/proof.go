package runtime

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
	"langbox/internal/config"
	"langbox/internal/hostfs"
	"langbox/internal/statedir"
	"langbox/runtime/admission"
)

// proofLife is how long a proof of every check stands. Running a jail into
// its limits costs too much to repeat for each poll, and each session checks its own quota.
const proofLife = 10 * time.Minute

// The probe's folders get this much, and its script tries for more.
const probeQuotaMB = 1

// probeScript prints "name value" lines. Its arguments are the state folder and that of all tenants.
const probeScript = `
for kind in user mnt pid ipc uts net; do echo "$kind $(readlink /proc/self/ns/$kind)"; done
echo "cgroup $(cat /proc/self/cgroup)"
echo "routes $(cat /proc/net/route /proc/net/ipv6_route 2>/dev/null | grep -cvE '^Iface| lo$')"
[ -e "$1/runs" ] || [ -e "$2" ] || echo "host hidden"
(: >/usr/.probe) 2>/dev/null || echo "programs read-only"
(: >/opt/langbot-artifacts/.probe) 2>/dev/null || echo "artifacts read-only"
bounded() {
	dd if=/dev/zero of="$1/big" bs=1048576 count="$2" conv=fsync 2>/dev/null; full=$?
	rm -f "$1/big"
	[ $full != 0 ] && echo small >"$1/small" && rm "$1/small"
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
bounded /tmp 2 && bounded /var/tmp 2 && bounded "$HOME" 2 && bounded /dev/shm 17 && { [ ! -w / ] || bounded / 2; } && echo "scratch bounded"
`

// A proof is what a jail, made as a tenant's would be, was seen to be unable to do.
type proof struct {
	findings Findings
	subject  string
	at       time.Time
}

// of returns the last proof if it was complete and still applies, and else makes another.
func (pr *proof) of(ctx context.Context, p *Principal, c *config.Box, backend box.Backend) Findings {
	storage := &p.runtime.Storage
	workspace, _ := p.quotaMethod(c)
	skills, _ := storage.Method(c.SkillsRoot)
	subject := fmt.Sprint(c.Admission.Policy, c.NetworkMode, c.DefaultWorkspace, workspace, c.SkillsRoot, skills, backend.Engine())
	standing := Readiness{Findings: pr.findings, AllowSoft: storage.AllowSoft}
	if subject != pr.subject || standing.Err() != nil || time.Since(pr.at) > proofLife {
		*pr = proof{p.prove(ctx, c, backend), subject, time.Now()}
	}
	return pr.findings
}

// proveCaps has a tenant of its own ask for too much, in a grant and then under a good one.
// Its principal is a stand-in with the same config, so that the client's is left with no trace of it.
func proveCaps(ctx context.Context, r *Runtime, c *config.Box) Findings {
	now, policy := time.Now(), c.Admission.Policy
	grant := func(sessions, processes int) (admission.Record, error) {
		g := admission.Grant{Generation: 1, Revision: 1, Expires: now.Add(time.Second), MaxSessions: sessions, MaxProcesses: processes}
		record, _, err := admission.Record{}.With(g, policy, g.Generation, now)
		return record, err
	}
	refused := func(what string, err error) error {
		class := box.ClassOf(err)
		return onlyIf(class != box.ErrNotAdmitted && class != box.ErrNotReady, fmt.Errorf("%s was not refused", what))
	}
	w := &Workspace{principal: &Principal{runtime: r, config: c}, scope: Scope{Generation: 1}, ctx: context.WithoutCancel(ctx)}
	w.record, _ = grant(int(policy.MaxSessions), 0) // without it, all below is refused anyway
	_, twoSessions := grant(2, 0)
	_, oneProcess := grant(0, 1)
	process := &ProcessSpec{ID: "probe", Command: "true", Dir: box.WorkspacePath}
	_, started := w.startProcess(ctx, config.ManagedSession, process, process.command())
	return Findings{
		checkSessionCap: cmp.Or(refused("a grant of two sessions", twoSessions), refused("a second session", w.admits("second", new(policy.Spec())))),
		checkProcessCap: cmp.Or(refused("a grant of a managed process", oneProcess), refused("a managed process", started)),
	}
}

// A trial is one run of the probe's jail.
type trial struct {
	plan     *box.Plan
	missing  map[string]error // by mount path: why a folder has no quota
	enforced box.Enforced
	seen     map[string]string
}

func (p *Principal) prove(ctx context.Context, c *config.Box, backend box.Backend) Findings {
	t := &trial{missing: map[string]error{}, seen: map[string]string{}}
	failure := t.run(ctx, p, c, backend)
	expect := func(name, value, otherwise string) error {
		return cmp.Or(failure, onlyIf(t.seen[name] != value, errors.New(otherwise)))
	}
	own := func(kinds ...string) error {
		for _, kind := range kinds {
			ours, err := os.Readlink("/proc/self/ns/" + kind)
			if err := cmp.Or(failure, err, onlyIf(t.seen[kind] == "" || t.seen[kind] == ours, fmt.Errorf("the jail has no %s namespace of its own", kind))); err != nil {
				return err
			}
		}
		return nil
	}
	bounded := func(dir, what string) error {
		if c.NetworkMode && dir == "/skills" { // they are artifacts, whose cache has its own limit
			return expect("artifacts", "read-only", "the jail can write "+box.ArtifactsPath)
		}
		return cmp.Or(t.missing[dir], expect(dir+what, "bounded", "the jail wrote past its quota in "+dir))
	}
	unified := strings.HasPrefix(t.seen["cgroup"], "0::") && strings.Contains(t.seen["cgroup"], t.plan.ID) && t.enforced.All()
	return Findings{
		checkCgroups:        cmp.Or(failure, onlyIf(!unified, errors.New("the jail's memory, PIDs and CPU are not all limited by cgroup v2"))),
		checkNamespaces:     own("user", "pid", "ipc", "uts"),
		checkMounts:         cmp.Or(own("mnt"), expect("host", "hidden", "the jail can see other tenants' folders"), expect("programs", "read-only", "the jail can write /usr")),
		checkNetwork:        cmp.Or(own("net"), expect("routes", "0", "the jail has a route to another host")),
		checkWorkspaceQuota: cmp.Or(onlyIf(c.Admission.WorkspaceQuotaMB == 0, errors.New("admission.workspace_quota_mb is 0")), bounded("/workspace", "")),
		checkSkillQuota:     bounded("/skills", ""),
		checkInodes:         cmp.Or(bounded("/workspace", "/*"), bounded("/skills", "/*")),
		checkScratch:        expect("scratch", "bounded", "the jail's /tmp or HOME has no bound: storage.scratch_mb must be above 0"),
	}
}

func (t *trial) run(ctx context.Context, p *Principal, c *config.Box, backend box.Backend) (err error) {
	r, policy := p.runtime, c.Admission.Spec()
	t.plan = &box.Plan{Label: "readiness", Owner: p.identity.User, Network: policy.Network, Limits: policy.Limits, ReadOnlyRoot: policy.ReadOnlyRoot}
	t.plan.Limits.MemoryMB, t.plan.Limits.PIDs = 64, 16
	if t.plan.ID, t.plan.Dir, err = r.State.NewSandbox(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Storage.remove(t.plan.Dir)) }()
	for target, root := range map[string]string{"/workspace": c.DefaultWorkspace, "/skills": c.SkillsRoot} {
		if c.NetworkMode {
			break
		}
		// The name is fixed, so that what a crash leaves is cleared by the next probe.
		name := filepath.Join(root, tenantsDir, ".langbox-probe-"+r.State.StateID+"-"+target[1:])
		if err := r.Storage.discard(p.host(c), name); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, r.Storage.discard(p.host(c), name)) }()
		dir, quota, err := r.Storage.hold(p.host(c), name, probeQuotaMB)
		if err != nil {
			return err
		}
		defer quota.Release()
		defer dir.Close()
		t.plan.Binds, t.missing[target] = append(t.plan.Binds, box.Bind{Source: dir, Target: target}), quota.Missing
	}
	if c.NetworkMode {
		dir, quota, err := r.Storage.makeWorkspace(t.plan, probeQuotaMB)
		if err != nil {
			return err
		}
		defer dir.Close()
		t.plan.Binds, t.missing[box.WorkspacePath] = []box.Bind{{Source: dir, Target: box.WorkspacePath}}, quota.Missing
	}
	t.plan.Scratch = r.Storage.scratch(t.plan, min(int(r.Operator.Storage.ScratchMB), probeQuotaMB))
	return t.runScript(ctx, backend, r.State.Root, filepath.Join(hostfs.ResolveSetting(c.DefaultWorkspace), tenantsDir))
}

func (t *trial) runScript(ctx context.Context, backend box.Backend, hidden ...string) (err error) {
	sandbox, err := backend.Create(ctx, t.plan)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sandbox.Close(context.WithoutCancel(ctx))) }()
	t.enforced = sandbox.Enforced()
	cmd := &box.Command{Script: probeScript, Args: append([]string{"sh"}, hidden...), Dir: "/"}
	process, err := sandbox.Start(ctx, cmd)
	if err != nil {
		return err
	}
	defer process.Release()
	var output strings.Builder
	_, err = follow(ctx, process, &Job{Stdout: &output, Stderr: io.Discard})
	for line := range strings.Lines(output.String()) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		t.seen[name] = value
	}
	return err
}

// discard lifts the quota of a probe's folder, and removes the folder.
func (s *Storage) discard(host *hostfs.Host, name string) error {
	dir, quota, err := s.hold(host, name, 0)
	if err != nil {
		return err
	}
	defer quota.Release()
	defer dir.Close()
	return hostfs.As(host.User, func() error { return statedir.Remove(dir.Name()) })
}
