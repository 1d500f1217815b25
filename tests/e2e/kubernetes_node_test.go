//go:build linux

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"langbox/internal/expect"
	. "langbox/tests/harness"
)

// This address is that of kubernetes/cluster.sh, in the tests' own network.
const outside = "198.51.100.1:5000" // the registry, which is not on the node

// TestKubernetesNode runs real pods on a node in a VM.
func TestKubernetesNode(t *testing.T) {
	if os.Getenv("LANGBOX_TEST_NODE") == "" {
		t.Skip("run `make test-kubernetes`")
	}
	c := startCluster(t, "node")
	program, err := os.ReadFile(Kit("langbox"))
	expect.NoError(t, err)
	r, repository := &registry{backend: outside}, "langbox-"+DigestOf(program)[:12]
	r.push(t, repository, Image{Layer: TarOf(t, TarEntry{Name: "usr/bin/langbox", Content: program})})
	c.agentImage = "registry.test/" + repository
	c.openNodes = true // kube-network-policies does not filter what a pod sends to its own node.

	t.Run("conformance", func(t *testing.T) { conformOnPods(t, c.setting(t, ""), true) })
	t.Run("network", func(t *testing.T) { expectPoliciesToHold(t, c) })
	t.Run("kustomization", func(t *testing.T) { expectKustomizationToServe(t, c) })
	t.Run("causes", func(t *testing.T) {
		d := startOnPods(t, c.setting(t, ""))
		_, err := d.Try("true", Fields{"image": "registry.test/none"})
		expect.Mentions(t, err, "cannot pull the image registry.test/none", "failed to resolve reference")
		_, err = d.Try("true", Fields{"memory_mb": 1 << 20})
		expect.Mentions(t, err, "cannot be scheduled", "Insufficient memory")
	})
	t.Run("disk", func(t *testing.T) {
		d := startOnPods(t, c.setting(t, "disk_mb: 64"))
		pod := "pod/" + offlinePod + d.Create()
		d.Prints("fallocate -l 80M /tmp/full", "")
		c.kubectl(t, "wait "+pod+" -n "+podNamespace+" --for delete --timeout 9m") // the kubelet measures about once a minute
		expect.Mentions(t, d.Logged(), "sandbox died")
	})
	t.Run("takeover", func(t *testing.T) { expectPodTakeover(t, c.setting(t, "")) })
	t.Run("network mode", func(t *testing.T) { expectPodInNetworkMode(t, c.setting(t, "")) })
	t.Run("unclaimed", func(t *testing.T) {
		d := startOnPods(t, c.setting(t, ""))
		pod := "pod/" + offlinePod + d.Create()
		d.Kill()
		c.kubectl(t, "wait "+pod+" -n "+podNamespace+" --for jsonpath={.status.phase}=Failed --timeout 5m")
		expect.Equal(t, "the sweep's status", d.Invoke(t, "", "sweep").Code, 0)
		c.awaitNoPods(t)
	})
}

func expectPoliciesToHold(t *testing.T, c *cluster) {
	reaches := func(addresses ...string) string {
		return `for a in ` + strings.Join(addresses, " ") + `; do timeout 10 bash -c ": >/dev/tcp/${a%:*}/${a#*:}" && echo yes || echo no; done`
	}
	d := startOnPods(t, c.setting(t, ""))
	pod := offlinePod + d.Create()
	listener := c.kubectl(t, "get pod "+pod+" -n "+podNamespace+" -o jsonpath={.status.podIP}") + ":8000"
	d.StartProcess("server", "exec python3 -c \"import socket, time; s = socket.create_server(('', 8000)); open('/tmp/up', 'w'); time.sleep(900)\"")
	d.Prints(awaits("/tmp/up")+reaches(listener, outside, "192.0.2.1:443"), "yes\nno\nno")
	d.Prints(reaches(outside, "192.0.2.1:443", listener), "yes\nno\nno", Fields{"session_id": "on", "network": "on"})
}

// expectKustomizationToServe uses LangBot's own manifests if there is a checkout.
func expectKustomizationToServe(t *testing.T, c *cluster) {
	dir, manifests := Scratch(t), "../kubernetes/langbot.yaml"
	if checkout := os.Getenv("LANGBOX_TEST_LANGBOT"); checkout != "" {
		manifests = checkout + "/docker/kubernetes.yaml"
	}
	Shell(t, `cp ../../packaging/kubernetes/* "$1"; cp "$2" "$1/langbot.yaml"; sed -i "s|registry.example/langbox|$3|" "$1/kustomization.yaml"`, dir, manifests, c.agentImage)
	Shell(t, `echo "  allow_node_access: true" >>"$1/config.yaml"`, dir)
	built := c.kubectl(t, "kustomize "+dir)
	for _, word := range []string{"hostPath", "affinity", "privileged"} {
		expect.Equal(t, "the manifests have "+word, strings.Contains(built, word), false)
	}
	expect.Mentions(t, built, "/hook/sitecustomize.py", "name: PYTHONPATH")
	// The node's directories stand in for the cluster's storage.
	for claim, mode := range map[string]string{"langbot-box": "ReadWriteMany", "langbox-state": "ReadWriteOnce"} {
		c.kubectl(t, fmt.Sprintf(`apply -f - <<END
{apiVersion: v1, kind: PersistentVolume, metadata: {name: %s}, spec: {capacity: {storage: 10Gi}, accessModes: [%s],
 claimRef: {namespace: langbot, name: %[1]s}, hostPath: {path: /srv/%[1]s, type: DirectoryOrCreate}}}
END`, claim, mode))
	}
	c.kubectl(t, "apply -f - <<END\n{apiVersion: v1, kind: Secret, metadata: {name: langbot-box-control, namespace: langbot}, stringData: {token: "+Token+"}}\nEND")
	c.kubectl(t, "apply -k "+dir)
	defer func() {
		if t.Failed() {
			t.Log(c.kubectl(t, "logs -n langbot deployment/langbot-box || true"))
		}
		c.kubectl(t, "delete -n langbot deployments,replicasets --all")
		c.kubectl(t, "delete -n langbot pods -l app=langbot-box")
		c.kubectl(t, "delete -n "+podNamespace+" pods --all")
	}()

	// With no kube-proxy, the client goes to the service's endpoint.
	d := &Daemon{TB: t, Workspace: "/app/data/box/default/tenants/" + Scope.Namespace()}
	connect := func() {
		c.kubectl(t, "rollout status -n langbot deployment/langbot-box --timeout 9m")
		expect.Eventually(t, "the service has an endpoint", func() bool {
			address := c.kubectl(t, `get endpointslices -n langbot -l kubernetes.io/service-name=langbot-box -o 'jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses[0]}'`)
			d.Address = address + ":5410"
			return address != ""
		})
		d.Connect()
		d.Must("box_init", Fields{"local": Fields{"host_root": "/app/data/box"}}, nil)
	}
	connect()
	d.AwaitSelfTest()
	sandbox := d.Create()
	d.Prints("echo kept | tee /tmp/mark >file; whoami", "sandbox")
	d.StartProcess("p", "cat")
	expect.Equal(t, "the relay's echo", Exchange(t, d.Attach("p"), "1"), "1")

	c.kubectl(t, "delete -n langbot pods -l app=langbot-box")
	connect()
	expect.Equal(t, "the sandbox after the daemon's pod was replaced", d.Create(), sandbox)
	d.Prints("cat /tmp/mark file", "kept\nkept")
	expect.Equal(t, "the relay's echo", Exchange(t, d.Attach("p"), "2"), "2")
}
