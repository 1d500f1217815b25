//go:build linux

package tests

import (
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"langbox/internal/expect"
	"langbox/oci"
)

func expectPodsToKeepBothVersions(t *testing.T, k *fakeKubelet) {
	d := startOnPods(t, k.cluster.setting(t, ""))
	// The test writes to the pod's volume as a background process would.
	inPod := k.dir + "/" + offlinePod + d.create() + "/" + oci.CopiesVolume + "/0"
	onHost := func() string {
		return shell(t, `cd "$1"; grep -r . | sed 's/conflict-[0-9a-f]*/conflict/' | LC_ALL=C sort | xargs`, d.workspace)
	}
	d.prints("echo old | tee a b c d >gone", "")
	writeFile(t, inPod+"/a", "pod")
	writeFile(t, d.workspace+"/a", "host")
	got := d.exec("cat a a.conflict-*; rm a a.conflict-*")
	expect.Equal(t, "both versions", got.Stdout, "hostpod")
	expect.Mentions(t, got.Stderr, `"/workspace/a" changed on both sides`)

	writeFile(t, inPod+"/b", "last")
	d.end(syscall.SIGTERM)
	expect.Equal(t, "the files when no daemon runs", onHost(), "b:last c:old d:old gone:old")
	writeFile(t, d.workspace+"/b", "host")
	writeFile(t, inPod+"/c", "pod")
	writeFile(t, d.workspace+"/d", "host")
	writeFile(t, inPod+"/d", "pod")
	shell(t, `touch -d '1 hour ago' "$1/d"; rm "$1/gone"`, d.workspace)
	d = startDaemon(t, d.setting)
	d.exec("true")
	expect.Equal(t, "the files after a takeover", onHost(), "b:host c:pod d.conflict:host d:pod")

	writeFile(t, inPod+"/c", "last")
	d.must("box_delete_session", fields{"session_id": "s"}, nil)
	expect.Mentions(t, onHost(), "c:last")
}

func expectNoCPULimitToBeReported(t *testing.T, c cluster) {
	c.agentImage = "cpu-limits"
	d := startOnPods(t, c.setting(t, ""))
	for id, limited := range map[string]bool{"limited": true, "unlimited": false} {
		d.must("box_init", fields{"docker": fields{"cpu_limit_enabled": limited}}, nil)
		var session struct {
			Enforced map[string]bool `json:"limits_enforced"`
		}
		d.must("box_create_session", d.spec(fields{"session_id": id}), &session)
		expect.Equal(t, "the CPU limit of "+id, session.Enforced["cpus"], limited)
	}
}

func expectRefusalOnAnOpenNode(t *testing.T, k *fakeKubelet) {
	onOpenNode := fields{"image": "open-node"}
	_, err := startOnPods(t, k.cluster.setting(t, "")).try("true", onOpenNode)
	expect.Mentions(t, err, "BoxBackendUnavailableError", "its own node", "kubernetes.allow_node_access: true")
	startOnPods(t, k.cluster.setting(t, "allow_node_access: true")).prints("echo ran", "ran", onOpenNode)
}

// expectTheClusterToBeClosed reads the policy, and sends nothing to the addresses in it.
func expectTheClusterToBeClosed(t *testing.T, k *fakeKubelet) {
	c := k.cluster
	d := startOnPods(t, c.setting(t, ""))
	k.send(http.MethodPost, "/api/v1/nodes", `{"metadata": {"name": "new"}, "spec": {"podCIDRs": ["203.0.113.0/24"]},
		"status": {"addresses": [{"type": "Hostname", "address": "new"},
		{"type": "ExternalIP", "address": "198.51.100.7"},
		{"type": "InternalIP", "address": "2001:db8:1::7"}]}}`)
	online := fields{"session_id": "on", "network": "on"}
	pods := map[string]string{"off": d.create(), "filtered": d.create(online)}
	expect.Mentions(t, c.kubectl(t, "get networkpolicy langbox-filtered -n "+podNamespace+" -o jsonpath={..except}"),
		`"192.0.2.1/32"`, `"198.51.100.7/32"`, `"203.0.113.0/24"`, `"2001:db8:1::/64"`)

	// The VPC CNI groups pods by their names up to the last hyphen.
	for access, sandbox := range pods {
		listed := c.kubectl(t, "get pods -o name -n "+podNamespace+" -l langbox.network="+access)
		expect.Mentions(t, listed, "pod/langbox-"+access+"-"+sandbox)
		expect.Equal(t, "the id has a hyphen", strings.Contains(sandbox, "-"), false)
	}

	c.kubectl(t, "delete clusterrolebinding langbox")
	defer c.kubectl(t, "apply -f ../packaging/kubernetes/access.yaml")
	expect.Eventually(t, "the role is gone", func() bool {
		return c.kubectl(t, "auth can-i list nodes -A --as system:serviceaccount:langbot:langbox || true") == "no"
	})
	_, err := d.try("true", fields{"session_id": "blind", "network": "on"})
	expect.Mentions(t, err, "cannot close the cluster's own addresses", "access.yaml")
	d.prints("echo offline", "offline", fields{"session_id": "other"})
}

// olderPods makes the first daemon an older release, if one is given.
func olderPods(s setting) setting {
	s.release = os.Getenv("LANGBOX_TEST_RELEASE")
	return s
}
