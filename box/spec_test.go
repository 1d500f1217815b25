package box_test

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestProfilesAreValid(t *testing.T) {
	for _, profile := range box.Profiles() {
		spec := profile.Spec()
		expect.NoError(t, spec.Validate())
		found, err := box.ProfileNamed(" " + strings.ToUpper(profile.Name))
		expect.NoError(t, err)
		expect.Equal(t, "the profile found", found, profile)
	}
}

func TestABadSpecNamesItsField(t *testing.T) {
	mounts := func(targets ...string) func(*box.Spec) {
		return func(s *box.Spec) {
			for i, target := range targets {
				s.ExtraMounts = append(s.ExtraMounts, box.Mount{HostPath: fmt.Sprint("/srv/", i), MountPath: target, Mode: box.ReadOnly})
			}
		}
	}
	for says, spoil := range map[string]func(*box.Spec){
		"network":                    func(s *box.Spec) { s.Network = "maybe" },
		"image":                      func(s *box.Spec) { s.Image = "" },
		"cpus":                       func(s *box.Spec) { s.Limits.CPUs = math.NaN() },
		"memory_mb":                  func(s *box.Spec) { s.Limits.MemoryMB = math.MaxInt },
		"pids_limit":                 func(s *box.Spec) { s.Limits.PIDs = 0 },
		"workspace_quota_mb":         func(s *box.Spec) { s.WorkspaceQuotaMB = -1 },
		"host_path_mode":             func(s *box.Spec) { s.Workspace.Mode = "rwx" },
		"host_path must be at most":  func(s *box.Spec) { s.Workspace.HostPath = "/a\x00b" },
		`mount_path "/" overlaps`:    func(s *box.Spec) { s.Workspace.MountPath = "/" },
		"extra_mounts[1].mount_path": mounts("/a", "/a/../proc/self"),
		"own programs":               mounts("/usr/"),
		"used twice":                 mounts("/a", "/a/"),
		"cover the workspace":        mounts("/workspace"),
		"more than 256":              mounts(make([]string, 257)...),
	} {
		spec := box.DefaultSpec()
		spoil(&spec)
		err := spec.Validate()
		expect.Mentions(t, err, says)
		expect.Equal(t, "the class", box.ClassOf(err), box.ErrInvalid)
	}
}

func TestWorkdirStaysInAMountedWorkspace(t *testing.T) {
	spec := box.DefaultSpec()
	expect.NoError(t, spec.CheckWorkdir("/tmp"))
	spec.Workspace.HostPath = "/srv"
	for dir, ok := range map[string]bool{"/workspace": true, "/workspace/a/..": true, "/workspace/..": false, "/workspaces": false, "a": false} {
		expect.Equal(t, dir, spec.CheckWorkdir(dir) == nil, ok)
	}
}

func TestABadCommandIsRefusedWithoutItsSecrets(t *testing.T) {
	big := strings.Repeat("s3cret", 20_000)
	for says, cmd := range map[string]box.Command{
		"cmd":             {Script: "a\x00"},
		"variable's name": {Env: map[string]string{"A=B": "s3cret"}},
		`"KEY" must be`:   {Env: map[string]string{"KEY": big + big}},
		"together":        {Args: []string{big, big, big, big, big, big, big, big, big}},
	} {
		err := cmd.Validate()
		expect.Mentions(t, err, says)
		expect.Equal(t, "the value is shown", strings.Contains(err.Error(), "s3cret"), false)
	}
}

func TestTheOutermostClassCounts(t *testing.T) {
	cause := errors.New("cause")
	err := fmt.Errorf("context: %w", box.ErrNotReady.Errorf("outer: %w", box.ErrInvalid.Errorf("inner: %w", cause)))
	expect.Equal(t, "the class", box.ClassOf(err), box.ErrNotReady)
	expect.Equal(t, "the text", err.Error(), "context: outer: inner: cause")
	expect.Equal(t, "the cause is kept", errors.Is(err, cause), true)
}
