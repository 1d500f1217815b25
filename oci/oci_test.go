//go:build linux

package oci

import (
	"encoding/json"
	"flag"
	"os"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"langbox/box"
	"langbox/internal/expect"
)

var update = flag.Bool("update", false, "rewrite the golden files")

var machine = Machine{Agent: "/state/langbox-agent", OpenFiles: 65536}

func shapeFor(profile box.Profile, owner box.User) *box.Shape {
	return &box.Shape{
		ID: "id", Dir: "/state/id", Owner: owner, Network: profile.Network, Limits: profile.Limits, ReadOnlyRoot: profile.ReadOnlyRoot,
		MountPoints: []box.MountPoint{{Target: box.WorkspacePath, IsDir: true}},
	}
}

func golden(t *testing.T, name string, value any) {
	got, err := json.MarshalIndent(value, "", " ")
	expect.NoError(t, err)
	path := "testdata/" + name + ".json"
	if *update {
		expect.NoError(t, os.WriteFile(path, append(got, '\n'), 0o644))
	}
	want, err := os.ReadFile(path)
	expect.NoError(t, err)
	if string(got)+"\n" != string(want) {
		t.Errorf("%s differs; run `go test ./oci -update` and read the diff", path)
	}
}

func TestGoldenSpecs(t *testing.T) {
	golden(t, "seccomp", filter())
	withoutFilter := func(spec *specs.Spec) *specs.Spec {
		expect.Equal(t, "the filter", spec.Linux.Seccomp, filter())
		spec.Linux.Seccomp = nil // it has a file of its own
		return spec
	}
	owner := box.User{UID: 1001, GID: 1002}
	for _, profile := range box.Profiles() {
		env := []string{"PATH=/bin", "HOME=/x", "LANG=zh_CN.UTF-8"}
		golden(t, "container-"+profile.Name, withoutFilter(Container(shapeFor(profile, owner), machine, env)))
	}
	userland := Userland{Shared: []string{"/usr", "/opt/node"}, Path: []string{"/opt/node/bin"}}
	golden(t, "jail-default", withoutFilter(Jail(shapeFor(box.Profiles()[0], owner), machine, userland)))
}

func TestOnlyANetworkThatIsOnCanBeTheHosts(t *testing.T) {
	for _, profile := range box.Profiles() {
		own := namespaces(shapeFor(profile, box.User{}), Machine{HostNetwork: true})
		expect.Equal(t, profile.Name+" has its own", own[len(own)-1].Type == specs.NetworkNamespace, profile.Network == box.NetworkOff)
	}
}
