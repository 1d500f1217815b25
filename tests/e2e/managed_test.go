//go:build linux

package e2e

import (
	"testing"
	"time"

	"langbox/internal/expect"
	"langbox/systemd"
	. "langbox/tests/harness"
)

var storageChecks = []string{"bounded_ephemeral_storage", "hard_skill_storage_quota", "hard_workspace_quota", "inode_quota"}

func TestReadinessClaimsOnlyWhatItsProbeSaw(t *testing.T) {
	policy := Fields{"required": true, "workspace_quota_mb": 16}
	for name, c := range map[string]struct {
		setting Setting
		policy  Fields
		failed  []string
	}{
		"with images":          {Setting{Engine: "builtin", Operator: WithImages, Owner: &Stranger}, policy, nil},
		"on nsjail":            {Setting{Engine: "nsjail", Operator: WithImages}, Fields{"required": "yes", "workspace_quota_mb": "1", "read_only_rootfs": false}, nil},
		"with no quota asked":  {Setting{Engine: "builtin", Operator: WithImages}, Fields{"required": true}, storageChecks[2:3]},
		"as a user":            {Setting{Engine: "builtin", Daemon: &Stranger}, policy, storageChecks[1:]},
		"with scratch lifted":  {Setting{Engine: "builtin", Operator: "storage: {images: true, scratch_mb: 0}"}, policy, storageChecks[:1]},
		"with the unsafe flag": {Setting{Engine: "builtin", Daemon: &Stranger, Env: []string{"LANGBOT_BOX_ALLOW_UNSAFE_SOFT_STORAGE_LIMITS=On"}}, policy, nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := StartDaemon(t, c.setting)
			d.InitManaged(c.policy)
			r := d.Readyz()
			expect.Equal(t, "the failed checks", r.Failed(), c.failed)
			expect.Equal(t, "the check under its later name", r.Checks[RenamedCheck], r.Checks["hard_skill_storage_quota"])
			expect.Equal(t, "the mode", r.Mode, "grant_enforced")
			expect.Equal(t, "whether limits are soft", r.Soft, c.setting.Env != nil)
			expect.Equal(t, "what the probe left", Shell(t, `cd "$1"; find box -path '*/tenants/*'; ls state/volumes 2>/dev/null || true`, d.Dir), "")
			if !systemd.Running() && d.Status().Backend.Cgroups == "cgroup v1" {
				expect.Mentions(t, d.Call("box_health", Fields{}, nil), "BoxReadinessError:", "cgroup_v2")
			}
		})
	}
}

func TestManagedModeFailsClosed(t *testing.T) {
	for name, steps := range map[string][]any{
		"a misspelt key":       {Fields{"require": true}},
		"a word for a section": {"on"},
		"a process allowed":    {Fields{"required": false, "max_managed_processes": 1}},
		"turned off again":     {Fields{"required": true}, Fields{"required": false}},
		"left out again":       {Fields{"required": true}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := StartDaemon(t, Setting{Engine: "builtin"})
			sandbox := d.Create(Fields{"persistent": true})
			for _, admission := range steps {
				d.InitManaged(admission)
			}
			expect.Eventually(t, "the earlier session is gone", func() bool { return len(CgroupsOf(t, sandbox)) == 0 })
			r := d.Readyz()
			expect.Equal(t, "ready, and configured", []bool{r.Ready, r.Checks["configuration"]}, []bool{false, false})
			_, err := d.Grant(1, time.Minute)
			expect.Mentions(t, err, "BoxReadinessError:", "admission")
			_, err = d.Try("true", Fields{"session_id": "global"})
			expect.Mentions(t, err, "BoxReadinessError:")
			expect.Equal(t, "available", d.Status().Backend.Available, false)
		})
	}
	d := StartDaemon(t, Setting{Engine: "host"})
	_, err := d.Grant(1, time.Minute)
	expect.Mentions(t, err, "BoxAdmissionError:", "managed mode is off")
	d.InitManaged(Fields{"required": true})
	expect.Mentions(t, d.Call("box_health", Fields{}, nil), "required_backend")
}

func TestGrantsOnTheWire(t *testing.T) {
	d := StartDaemon(t, Setting{Engine: "builtin"})
	d.InitManaged(Fields{"required": true})
	later := time.Now().Add(4 * time.Minute).UTC().Truncate(time.Second)
	_, err := d.Grant(2, 0, Fields{"expires_at": later.In(time.FixedZone("", 8*3600)).Format(time.RFC3339)})
	expect.NoError(t, err)
	reply, err := d.Grant(2, time.Minute)
	expect.NoError(t, err)
	expect.Equal(t, "the reply", reply, Fields{
		"installed": true, "workspace_uuid": "w", "execution_generation": 1.0, "entitlement_revision": 2.0,
		"expires_at": later.Format("2006-01-02T15:04:05") + ".000000+00:00", "max_sessions": 1.0, "max_managed_processes": 0.0,
	})
	for class, bad := range map[string][]Fields{
		"PermissionError:":    {{"instance_uuid": "other"}},
		"BoxValidationError:": {{"expires_at": "2030-01-01T00:00:00"}, {"max_cpus": 1}, {"max_sessions": nil}, {"execution_generation": 0}},
		"BoxAdmissionError:":  {{"max_sessions": 2}, {"max_sessions": 0}, {"entitlement_revision": 1}, {"expires_at": "2999-01-01T00:00:00Z"}},
	} {
		for _, change := range bad {
			_, err := d.Grant(2, time.Minute, change)
			expect.Mentions(t, err, class)
		}
	}
	reply = nil
	d.Must("box_revoke_sandbox_admission_grant", Fields{"instance_uuid": Instance, "workspace_uuid": "w", "entitlement_revision": 2}, &reply)
	expect.Equal(t, "the revocation's reply", reply, Fields{"revoked": true, "workspace_uuid": "w", "entitlement_revision": 2.0})
}
