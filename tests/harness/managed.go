//go:build linux

package harness

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"time"

	"langbox/internal/expect"
)

func (d *Daemon) InitManaged(admission any) {
	d.Helper()
	d.Must("box_init", Fields{"admission": admission}, nil)
}

func (d *Daemon) Grant(revision int, life time.Duration, more ...Fields) (reply Fields, err error) {
	grant := Fields{
		"instance_uuid": Instance, "workspace_uuid": Scope.Workspace, "execution_generation": 1, "entitlement_revision": revision,
		"expires_at": time.Now().Add(life).Format(time.RFC3339Nano), "max_sessions": 1, "max_managed_processes": 0,
	}
	for _, m := range more {
		maps.Copy(grant, m)
	}
	err = d.Call("box_upsert_sandbox_admission_grant", grant, &reply)
	return reply, err
}

type Readiness struct {
	Ready  bool            `json:"ready"`
	Mode   string          `json:"mode"`
	Checks map[string]bool `json:"checks"`
	Soft   bool            `json:"unsafe_soft_storage_limits"`
	Error  string          `json:"error"`
}

func (d *Daemon) Readyz() (r Readiness) {
	d.Helper()
	response, err := http.Get("http://" + d.Address + "/readyz")
	expect.NoError(d, err)
	defer response.Body.Close()
	expect.NoError(d, json.NewDecoder(response.Body).Decode(&r))
	expect.Equal(d, "whether the status is 200", response.StatusCode == http.StatusOK, r.Ready)
	return r
}

const RenamedCheck = "hard_read_only_mount_quota"

// Failed leaves out cgroup_v2, which depends on the machine, and the second name of a check.
func (r Readiness) Failed() (names []string) {
	for _, name := range slices.Sorted(maps.Keys(r.Checks)) {
		if !r.Checks[name] && name != "cgroup_v2" && name != RenamedCheck {
			names = append(names, name)
		}
	}
	return names
}
