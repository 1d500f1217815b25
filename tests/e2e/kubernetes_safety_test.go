//go:build linux

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	"langbox/oci"
	. "langbox/tests/harness"
)

func expectPodsToKeepBothVersions(t *testing.T, k *fakeKubelet) {
	d := startOnPods(t, k.cluster.setting(t, ""))
	// The test writes to the pod's volume as a background process would.
	inPod := k.dir + "/" + offlinePod + d.Create() + "/" + oci.CopiesVolume + "/0"
	onHost := func() string {
		return Shell(t, `cd "$1"; grep -r . | sed 's/conflict-[0-9a-f]*/conflict/' | LC_ALL=C sort | xargs`, d.Workspace)
	}
	d.Prints("echo old | tee a b c d >gone", "")
	WriteFile(t, inPod+"/a", "pod")
	WriteFile(t, d.Workspace+"/a", "host")
	got := d.Exec("cat a a.conflict-*; rm a a.conflict-*")
	expect.Equal(t, "both versions", got.Stdout, "hostpod")
	expect.Mentions(t, got.Stderr, `"/workspace/a" changed on both sides`)

	WriteFile(t, inPod+"/b", "last")
	d.End(syscall.SIGTERM)
	expect.Equal(t, "the files when no daemon runs", onHost(), "b:last c:old d:old gone:old")
	WriteFile(t, d.Workspace+"/b", "host")
	WriteFile(t, inPod+"/c", "pod")
	WriteFile(t, d.Workspace+"/d", "host")
	WriteFile(t, inPod+"/d", "pod")
	Shell(t, `touch -d '1 hour ago' "$1/d"; rm "$1/gone"`, d.Workspace)
	d = StartDaemon(t, d.Setting)
	d.Exec("true")
	expect.Equal(t, "the files after a takeover", onHost(), "b:host c:pod d.conflict:host d:pod")

	WriteFile(t, inPod+"/c", "last")
	d.Must("box_delete_session", Fields{"session_id": "s"}, nil)
	expect.Mentions(t, onHost(), "c:last")
}

func expectNoCPULimitToBeReported(t *testing.T, c cluster) {
	c.agentImage = "cpu-limits"
	d := startOnPods(t, c.setting(t, ""))
	for id, limited := range map[string]bool{"limited": true, "unlimited": false} {
		d.Must("box_init", Fields{"docker": Fields{"cpu_limit_enabled": limited}}, nil)
		var session struct {
			Enforced map[string]bool `json:"limits_enforced"`
		}
		d.Must("box_create_session", d.Spec(Fields{"session_id": id}), &session)
		expect.Equal(t, "the CPU limit of "+id, session.Enforced["cpus"], limited)
	}
}

func expectRefusalOnAnOpenNode(t *testing.T, k *fakeKubelet) {
	onOpenNode := Fields{"image": "open-node"}
	_, err := startOnPods(t, k.cluster.setting(t, "")).Try("true", onOpenNode)
	expect.Mentions(t, err, "BoxBackendUnavailableError", "its own node", "kubernetes.allow_node_access: true")
	startOnPods(t, k.cluster.setting(t, "allow_node_access: true")).Prints("echo ran", "ran", onOpenNode)
}

// expectTheClusterToBeClosed reads the policy, and sends nothing to the addresses in it.
func expectTheClusterToBeClosed(t *testing.T, k *fakeKubelet) {
	c := k.cluster
	d := startOnPods(t, c.setting(t, ""))
	k.send(http.MethodPost, "/api/v1/nodes", `{"metadata": {"name": "new"}, "spec": {"podCIDRs": ["203.0.113.0/24"]},
		"status": {"addresses": [{"type": "Hostname", "address": "new"},
		{"type": "ExternalIP", "address": "198.51.100.7"},
		{"type": "InternalIP", "address": "2001:db8:1::7"}]}}`)
	online := Fields{"session_id": "on", "network": "on"}
	pods := map[string]string{"off": d.Create(), "filtered": d.Create(online)}
	expect.Mentions(t, c.kubectl(t, "get networkpolicy langbox-filtered -n "+podNamespace+" -o jsonpath={..except}"),
		`"192.0.2.1/32"`, `"198.51.100.7/32"`, `"203.0.113.0/24"`, `"2001:db8:1::/64"`)

	// The VPC CNI groups pods by their names up to the last hyphen.
	for access, sandbox := range pods {
		listed := c.kubectl(t, "get pods -o name -n "+podNamespace+" -l langbox.network="+access)
		expect.Mentions(t, listed, "pod/langbox-"+access+"-"+sandbox)
		expect.Equal(t, "the id has a hyphen", strings.Contains(sandbox, "-"), false)
	}

	c.kubectl(t, "delete clusterrolebinding langbox")
	defer c.kubectl(t, "apply -f ../../packaging/kubernetes/access.yaml")
	expect.Eventually(t, "the role is gone", func() bool {
		return c.kubectl(t, "auth can-i list nodes -A --as system:serviceaccount:langbot:langbox || true") == "no"
	})
	_, err := d.Try("true", Fields{"session_id": "blind", "network": "on"})
	expect.Mentions(t, err, "cannot close the cluster's own addresses", "access.yaml")
	d.Prints("echo offline", "offline", Fields{"session_id": "other"})
}

// expectNodeLocalDNSToBeOpen reads the policy, and sends nothing to the address in it.
func expectNodeLocalDNSToBeOpen(t *testing.T, c cluster) {
	c.agentImage = "node-local-dns"
	startOnPods(t, c.setting(t, "")).Create(Fields{"network": "on"})
	rule := c.kubectl(t, "get networkpolicy langbox-filtered -n "+podNamespace+" -o 'jsonpath={.spec.egress[-1]}'")
	expect.Mentions(t, rule, `"ports":[{"port":53,"protocol":"UDP"},{"port":53,"protocol":"TCP"}]`,
		`"169.254.20.10/32"`, `"node-local-dns"`, `"kube-dns"`)
}

func expectOnlyAMovingTagToBePulledAgain(t *testing.T, c cluster) {
	for image, want := range map[string]string{"langbox:latest": "Always", "langbox:1.2": "IfNotPresent"} {
		c.agentImage = image
		pod := offlinePod + startOnPods(t, c.setting(t, "")).Create()
		got := c.kubectl(t, "get pod "+pod+" -n "+podNamespace+" -o 'jsonpath={.spec.initContainers[0].imagePullPolicy}'")
		expect.Equal(t, "the policy for "+image, got, want)
	}
}

// olderPods makes the first daemon and its pods' agent those of an older release, if one is given.
func olderPods(t *testing.T, k *fakeKubelet) Setting {
	release := os.Getenv("LANGBOX_TEST_RELEASE")
	if release == "" {
		return k.cluster.setting(t, "")
	}
	d := StartDaemon(t, Setting{Engine: "builtin", Release: release}) // the agent is embedded, so copy a running one
	Shell(t, `install "/proc/$1/exe" "$2/older-agent"`, fmt.Sprint(agentOf(t, d.Create())), k.dir)
	d.Stop()

	older := *k.cluster
	older.agentImage = olderImage
	s := older.setting(t, "")
	s.Release = release
	return s
}
