//go:build linux

package tests

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"langbox/internal/expect"
	"langbox/systemd"
)

var storageChecks = []string{"bounded_ephemeral_storage", "hard_skill_storage_quota", "hard_workspace_quota", "inode_quota"}

func (d *daemon) initManaged(admission any) {
	d.Helper()
	d.must("box_init", fields{"admission": admission}, nil)
}

func (d *daemon) grant(revision int, life time.Duration, more ...fields) (reply fields, err error) {
	grant := fields{
		"instance_uuid": instance, "workspace_uuid": scope.Workspace, "execution_generation": 1, "entitlement_revision": revision,
		"expires_at": time.Now().Add(life).Format(time.RFC3339Nano), "max_sessions": 1, "max_managed_processes": 0,
	}
	for _, m := range more {
		maps.Copy(grant, m)
	}
	err = d.call("box_upsert_sandbox_admission_grant", grant, &reply)
	return reply, err
}

type readiness struct {
	Ready  bool            `json:"ready"`
	Mode   string          `json:"mode"`
	Checks map[string]bool `json:"checks"`
	Soft   bool            `json:"unsafe_soft_storage_limits"`
	Error  string          `json:"error"`
}

func (d *daemon) readyz() (r readiness) {
	d.Helper()
	response, err := http.Get("http://" + d.address + "/readyz")
	expect.NoError(d, err)
	defer response.Body.Close()
	expect.NoError(d, json.NewDecoder(response.Body).Decode(&r))
	expect.Equal(d, "whether the status is 200", response.StatusCode == http.StatusOK, r.Ready)
	return r
}

const renamedCheck = "hard_read_only_mount_quota"

// failed leaves out cgroup_v2, which depends on the machine, and the second name of a check.
func (r readiness) failed() (names []string) {
	for _, name := range slices.Sorted(maps.Keys(r.Checks)) {
		if !r.Checks[name] && name != "cgroup_v2" && name != renamedCheck {
			names = append(names, name)
		}
	}
	return names
}

func TestReadinessClaimsOnlyWhatItsProbeSaw(t *testing.T) {
	policy := fields{"required": true, "workspace_quota_mb": 16}
	for name, c := range map[string]struct {
		setting setting
		policy  fields
		failed  []string
	}{
		"with images":          {setting{engine: "builtin", operator: withImages, owner: &stranger}, policy, nil},
		"on nsjail":            {setting{engine: "nsjail", operator: withImages}, fields{"required": "yes", "workspace_quota_mb": "1", "read_only_rootfs": false}, nil},
		"with no quota asked":  {setting{engine: "builtin", operator: withImages}, fields{"required": true}, storageChecks[2:3]},
		"as a user":            {setting{engine: "builtin", daemon: &stranger}, policy, storageChecks[1:]},
		"with scratch lifted":  {setting{engine: "builtin", operator: "storage: {images: true, scratch_mb: 0}"}, policy, storageChecks[:1]},
		"with the unsafe flag": {setting{engine: "builtin", daemon: &stranger, env: []string{"LANGBOT_BOX_ALLOW_UNSAFE_SOFT_STORAGE_LIMITS=On"}}, policy, nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, c.setting)
			d.initManaged(c.policy)
			r := d.readyz()
			expect.Equal(t, "the failed checks", r.failed(), c.failed)
			expect.Equal(t, "the check under its later name", r.Checks[renamedCheck], r.Checks["hard_skill_storage_quota"])
			expect.Equal(t, "the mode", r.Mode, "grant_enforced")
			expect.Equal(t, "whether limits are soft", r.Soft, c.setting.env != nil)
			expect.Equal(t, "what the probe left", shell(t, `cd "$1"; find box -path '*/tenants/*'; ls state/volumes 2>/dev/null || true`, d.dir), "")
			if !systemd.Running() && d.status().Backend.Cgroups == "cgroup v1" {
				expect.Mentions(t, d.call("box_health", fields{}, nil), "BoxReadinessError:", "cgroup_v2")
			}
		})
	}
}

func TestManagedModeFailsClosed(t *testing.T) {
	for name, steps := range map[string][]any{
		"a misspelt key":       {fields{"require": true}},
		"a word for a section": {"on"},
		"a process allowed":    {fields{"required": false, "max_managed_processes": 1}},
		"turned off again":     {fields{"required": true}, fields{"required": false}},
		"left out again":       {fields{"required": true}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, setting{engine: "builtin"})
			sandbox := d.create(fields{"persistent": true})
			for _, admission := range steps {
				d.initManaged(admission)
			}
			expect.Eventually(t, "the earlier session is gone", func() bool { return len(cgroupsOf(t, sandbox)) == 0 })
			r := d.readyz()
			expect.Equal(t, "ready, and configured", []bool{r.Ready, r.Checks["configuration"]}, []bool{false, false})
			_, err := d.grant(1, time.Minute)
			expect.Mentions(t, err, "BoxReadinessError:", "admission")
			_, err = d.try("true", fields{"session_id": "global"})
			expect.Mentions(t, err, "BoxReadinessError:")
			expect.Equal(t, "available", d.status().Backend.Available, false)
		})
	}
	d := startDaemon(t, setting{engine: "host"})
	_, err := d.grant(1, time.Minute)
	expect.Mentions(t, err, "BoxAdmissionError:", "managed mode is off")
	d.initManaged(fields{"required": true})
	expect.Mentions(t, d.call("box_health", fields{}, nil), "required_backend")
}

func TestGrantsOnTheWire(t *testing.T) {
	d := startDaemon(t, setting{engine: "builtin"})
	d.initManaged(fields{"required": true})
	later := time.Now().Add(4 * time.Minute).UTC().Truncate(time.Second)
	_, err := d.grant(2, 0, fields{"expires_at": later.In(time.FixedZone("", 8*3600)).Format(time.RFC3339)})
	expect.NoError(t, err)
	reply, err := d.grant(2, time.Minute)
	expect.NoError(t, err)
	expect.Equal(t, "the reply", reply, fields{
		"installed": true, "workspace_uuid": "w", "execution_generation": 1.0, "entitlement_revision": 2.0,
		"expires_at": later.Format("2006-01-02T15:04:05") + ".000000+00:00", "max_sessions": 1.0, "max_managed_processes": 0.0,
	})
	for class, bad := range map[string][]fields{
		"PermissionError:":    {{"instance_uuid": "other"}},
		"BoxValidationError:": {{"expires_at": "2030-01-01T00:00:00"}, {"max_cpus": 1}, {"max_sessions": nil}, {"execution_generation": 0}},
		"BoxAdmissionError:":  {{"max_sessions": 2}, {"max_sessions": 0}, {"entitlement_revision": 1}, {"expires_at": "2999-01-01T00:00:00Z"}},
	} {
		for _, change := range bad {
			_, err := d.grant(2, time.Minute, change)
			expect.Mentions(t, err, class)
		}
	}
	reply = nil
	d.must("box_revoke_sandbox_admission_grant", fields{"instance_uuid": instance, "workspace_uuid": "w", "entitlement_revision": 2}, &reply)
	expect.Equal(t, "the revocation's reply", reply, fields{"revoked": true, "workspace_uuid": "w", "entitlement_revision": 2.0})
}
