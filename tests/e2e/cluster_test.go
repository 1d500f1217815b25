//go:build linux

package e2e

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"langbox/box"
	"langbox/box/boxtest"
	"langbox/daemon/configfile"
	"langbox/internal/expect"
	"langbox/internal/proc"
	"langbox/internal/statedir"
	"langbox/remote/kubernetes"
	. "langbox/tests/harness"
)

// podNamespace is that of packaging/kubernetes.
const podNamespace = "langbox-sandboxes"

// offlinePod starts the name of a pod with no network.
const offlinePod = "langbox-off-"

// A cluster is what kubernetes/cluster.sh runs, with the shipped namespace and role.
type cluster struct {
	dir        string
	server     string
	agentImage string
	spares     int
	openNodes  bool
	noLimits   bool // The stand-in kubelet limits no memory.
}

func startCluster(t *testing.T, args ...string) *cluster {
	if !Exists(Kit("kubernetes")) {
		t.Skip("etcd and the API server need micromamba")
	}
	c := &cluster{dir: os.Getenv("LANGBOX_TEST_CLUSTER"), agentImage: "langbox"}
	if c.dir == "" {
		c.dir = Scratch(t)
		script := exec.Command("../kubernetes/cluster.sh", append([]string{c.dir}, args...)...)
		script.Stdout, script.Stderr = os.Stdout, os.Stderr
		input, err := script.StdinPipe()
		expect.NoError(t, err)
		expect.NoError(t, script.Start())
		ended := make(chan struct{})
		go func() { _ = script.Wait(); close(ended) }()
		t.Cleanup(func() { _ = input.Close(); <-ended })
		for !Exists(c.dir + "/ready") {
			if proc.Wait(100*time.Millisecond, ended) {
				t.Fatalf("the cluster did not start:\n%s", Shell(t, `tail -n 5 "$1"/*.log`, c.dir))
			}
		}
	}
	c.server = c.kubectl(t, `config view -o 'jsonpath={.clusters[0].cluster.server}'`)
	c.kubectl(t, `apply -f - <<END
{apiVersion: v1, kind: Namespace, metadata: {name: langbot}}
---
$(cat ../../packaging/kubernetes/access.yaml)
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: `+podNamespace+`}}
END`)
	return c
}

// kubectl runs as the administrator. Its arguments are a line for the shell.
func (c *cluster) kubectl(tb testing.TB, line string) string {
	tb.Helper()
	return Shell(tb, `"$1" --kubeconfig "$2/kubeconfig" --cache-dir "$2/cache" `+line, Kit("kubernetes/bin/kubectl"), c.dir)
}

func (c *cluster) pods(tb testing.TB) []string {
	return strings.Fields(c.kubectl(tb, "get pods -o name -n "+podNamespace))
}

// setting returns a daemon that has only the shipped role. more continues the section `kubernetes`.
func (c *cluster) setting(t *testing.T, more string) Setting {
	return c.settingVia(t, Scratch(t), c.server, more)
}

// settingVia writes a kubeconfig and its token into dir.
func (c *cluster) settingVia(t *testing.T, dir, server, more string) Setting {
	WriteFile(t, dir+"/token", c.kubectl(t, "create token langbox -n langbot --duration 4h"))
	WriteFile(t, dir+"/kubeconfig", fmt.Sprintf(`current-context: c
contexts: [{name: c, context: {cluster: c, user: u, namespace: %s}}]
clusters: [{name: c, cluster: {server: %q, certificate-authority: %s/ca.crt}}]
users: [{name: u, user: {tokenFile: token}}]`, podNamespace, server, c.dir))
	if c.openNodes {
		more = "allow_node_access: true\n  " + more
	}
	if c.noLimits {
		more += "\nrequire_limits: false"
	}
	return Setting{Operator: fmt.Sprintf("max: {spares: %d}\nkubernetes:\n  enabled: true\n  agent_image: %s\n  kubeconfig: %s/kubeconfig\n  %s", c.spares, c.agentImage, dir, more)}
}

// conformOnPods runs the conformance suite on a backend in this process.
func conformOnPods(t *testing.T, s Setting, onNode bool) {
	s.Prepare(t)
	operator, err := configfile.LoadOperator(s.Dir + "/operator.yaml")
	expect.NoError(t, err)
	state, err := statedir.Open(s.Dir + "/state")
	expect.NoError(t, err)
	defer state.Detach()
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	backend := kubernetes.NewBackend(&operator.Kubernetes, &operator.Network, operator.Reserve, state, log)
	defer backend.Close(context.Background())
	abilities, err := backend.Probe(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "the limits in force", abilities.Enforced, box.Enforced{Memory: onNode, CPU: onNode, PIDs: true}) // or the suite would pass by leaving cases out
	boxtest.Run(t, boxtest.Subject{Backend: backend, Owner: Stranger, Image: box.DefaultImage, Dir: Scratch(t), Unprivileged: onNode, Reuse: onNode})
}
