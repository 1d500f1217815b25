//go:build linux

package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"langbox/internal/expect"
	"langbox/internal/proc"
	. "langbox/tests/harness"
)

// TestKubernetesAPI has a real API server, with the shipped role and Pod Security level. TestKubernetesNode also has a real node.
func TestKubernetesAPI(t *testing.T) {
	c := startCluster(t)
	k := startFakeKubelet(t, c)
	quotas := "/api/v1/namespaces/" + podNamespace + "/resourcequotas"
	k.send(http.MethodPost, quotas, `{"metadata": {"name": "q"}, "spec": {"hard": {"limits.memory": "1Ti"}}}`)
	k.send(http.MethodPatch, quotas+"/q/status", `{"status": {"hard": {"limits.memory": "1Ti"}, "used": {"limits.memory": "0"}}}`)
	var waiting sync.WaitGroup // these mostly wait for a timeout
	for name, test := range map[string]func(*testing.T, *fakeKubelet){
		"no policies": expectRefusalWithoutPolicies, "open node": expectRefusalOnAnOpenNode,
		"causes": expectCausesToBeNamed, "faults": expectAPIFaultsToPass,
	} {
		waiting.Go(func() { t.Run(name, func(t *testing.T) { test(t, k) }) })
	}
	t.Run("conformance", func(t *testing.T) { conformOnPods(t, c.setting(t, ""), false) })
	t.Run("network mode", func(t *testing.T) { expectPodInNetworkMode(t, c.setting(t, "")) })
	t.Run("takeover", func(t *testing.T) { expectPodTakeover(t, olderPods(t, k)) })
	t.Run("owners", func(t *testing.T) { expectRemoteOwners(t, c.setting(t, "")) })
	t.Run("both sides", func(t *testing.T) { expectPodsToKeepBothVersions(t, k) })
	t.Run("no CPU limit", func(t *testing.T) { expectNoCPULimitToBeReported(t, *c) })
	waiting.Wait()
	t.Run("NodeLocal DNS", func(t *testing.T) { expectNodeLocalDNSToBeOpen(t, *c) })
	t.Run("agent's tag", func(t *testing.T) { expectOnlyAMovingTagToBePulledAgain(t, *c) })
	t.Run("own addresses", func(t *testing.T) { expectTheClusterToBeClosed(t, k) })
	k.send(http.MethodDelete, quotas+"/q", "")
	t.Run("a stop during a start", func(t *testing.T) { expectAStopToLeaveNoPod(t, k) })
	t.Run("spares", func(t *testing.T) { expectSparePods(t, *c) })
	t.Run("500 sessions", func(t *testing.T) { expectOneWatch(t, c, 500) })
}

func (c *cluster) awaitNoPods(t *testing.T) {
	expect.Eventually(t, "no pod is left", func() bool { return len(c.pods(t)) == 0 })
}

func startOnPods(t *testing.T, s Setting) *Daemon {
	d := StartDaemon(t, s)
	d.AwaitSelfTest()
	return d
}

func expectPodTakeover(t *testing.T, s Setting) {
	d := startOnPods(t, s)
	skill := d.Dir + "/box/skill"
	WriteFile(t, skill+"/SKILL.md", "skill")
	mounts := Fields{"extra_mounts": []Fields{{"host_path": skill, "mount_path": "/workspace/.skills/s", "mode": "rw"}}}
	sandbox := d.Create(mounts)
	d.Prints("echo kept >/tmp/mark; echo old | tee removed >changed; cat .skills/s/SKILL.md; ls /var/run/secrets 2>/dev/null; env | grep KUBERNETES || true", "skill", mounts)
	d.StartProcess("p", `n=0; while read line; do echo $((n += 1)); done`)
	expect.Equal(t, "the first reply", Exchange(t, d.Attach("p"), "{}"), "1")
	d.Operator = strings.Replace(d.Operator, olderImage, "langbox", 1) // an upgrade changes the image too
	for i, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		d.End(signal)
		WriteFile(t, d.Workspace+"/changed", fmt.Sprint("new ", i))
		d = StartDaemon(t, d.Setting)
		expect.Equal(t, "the sandbox", d.Create(mounts), sandbox)
		got := d.Exec("cat /tmp/mark changed", mounts)
		expect.Equal(t, "the files", got.Stdout, fmt.Sprint("kept\nnew ", i))
		if signal == syscall.SIGKILL { // Nothing tells which side has changed, so both versions are kept.
			expect.Mentions(t, got.Stderr, "/workspace/changed.conflict-")
		}
		expect.Equal(t, "the process's count", Exchange(t, d.Attach("p"), "{}"), fmt.Sprint(i+2))
	}
	d.Prints("rm removed", "", mounts)
	expect.Equal(t, "a removed file is on the host", Exists(d.Workspace+"/removed"), false)
}

func expectPodInNetworkMode(t *testing.T, s Setting) {
	n := StartNewest(t, s, false)
	n.Init("network")
	n.Session()
	a := newArtifact(t, "skill")
	_, err := n.Prepare(a, n.Send(a.Archive))
	expect.NoError(t, err)
	expect.NoError(t, n.Upload("/workspace/inbox/in", []byte("attached")))
	n.Prints("tr a-z A-Z <inbox/in >out; "+a.Run(), "skill", Later(a.Mount()))
	out, err := n.Download("/workspace/out")
	expect.NoError(t, err)
	expect.Equal(t, "the download", string(out), "ATTACHED")
}

func expectRefusalWithoutPolicies(t *testing.T, k *fakeKubelet) {
	unfiltered := *k.cluster
	unfiltered.agentImage = "unfiltered"
	_, err := StartDaemon(t, unfiltered.setting(t, "")).Try("true")
	expect.Mentions(t, err, "BoxBackendUnavailableError", "the cluster must enforce NetworkPolicies")
}

func expectSparePods(t *testing.T, c cluster) {
	c.spares = 1
	c.awaitNoPods(t)
	d := startOnPods(t, c.setting(t, ""))
	WriteFile(t, d.Dir+"/box/skill/SKILL.md", "skill")
	session := func(id string) Fields {
		return Fields{"session_id": id, "host_path_mode": "ro", "extra_mounts": []Fields{{"host_path": d.Dir + "/box/skill", "mount_path": "/workspace/.skills/s", "mode": "rw"}}}
	}
	d.Create(session("a"))
	d.Create(session("b"))
	expect.Eventually(t, "a spare starts", func() bool { return len(c.pods(t)) > 2 })
	before := c.pods(t)
	expect.Mentions(t, before, "pod/"+offlinePod+d.Create(session("c")))
	d.Prints("cat .skills/s/SKILL.md; touch .skills/s/new && ! touch new 2>/dev/null", "skill", session("c"))
}

// during runs a command that never ends, and returns its error once disturb has been called with the pod's name.
func during(d *Daemon, disturb func(pod string)) error {
	pod, failed := offlinePod+d.Create(), make(chan error, 1)
	_ = os.Remove(d.Workspace + "/began")
	go func() {
		_, err := d.Try("touch began; sleep 300")
		failed <- err
	}()
	expect.Eventually(d, "the command runs", func() bool { d.Exec("true"); return Exists(d.Workspace + "/began") })
	disturb(pod)
	return <-failed
}

func expectCausesToBeNamed(t *testing.T, k *fakeKubelet) {
	d := startOnPods(t, k.cluster.setting(t, "start_timeout_sec: 20\n  node_selector: [pool=a]\n  tolerations: ['pool=a:NoSchedule', spot]\n  pull_secrets: [hub]\nnetwork: {allow: [example.test]}"))
	expect.Equal(t, "the operator's choices", k.cluster.kubectl(t, "get pod "+offlinePod+d.Create()+" -n "+podNamespace+
		` -o 'jsonpath={.spec.nodeSelector.pool} {.spec.tolerations[0:2].operator} {.spec.imagePullSecrets[0].name} {.spec.automountServiceAccountToken}'`), "a Equal Exists hub false")
	other := func(more Fields) error {
		_, err := d.Try("true", Fields{"session_id": "other"}, more)
		return err
	}
	expect.Mentions(t, other(Fields{"image": "unpullable"}), "BoxBackendUnavailableError", "cannot pull the image unpullable", "not found")
	expect.Mentions(t, other(Fields{"image": "unschedulable"}), "BoxCapacityExceededError", "cannot be scheduled", "Insufficient memory")
	expect.Mentions(t, other(Fields{"network": "on"}), "BoxValidationError", "network must be off", "a rule for a name")

	expect.Mentions(t, other(Fields{"memory_mb": 2 << 20}), "BoxCapacityExceededError", "exceeded quota")

	expect.Mentions(t, during(d, func(pod string) {
		k.send(http.MethodPost, podPath(pod)+"/eviction", `{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "`+pod+`"}}`)
	}), "the pod was evicted", "EvictionByEvictionAPI")
	d.Prints("echo a new pod", "a new pod")
}

// A front is a proxy before the API server, in which a test can watch and misbehave.
type front struct {
	*httptest.Server
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) (handled bool)]
}

func newFront(t *testing.T, k *fakeKubelet) *front {
	server, _ := url.Parse(k.cluster.server)
	forward, f := httputil.NewSingleHostReverseProxy(server), &front{}
	forward.Transport, forward.FlushInterval = k.client.Transport, -1
	f.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept := f.intercept.Load(); intercept == nil || !(*intercept)(w, r) {
			forward.ServeHTTP(w, r)
		}
	}))
	certificate, err := tls.LoadX509KeyPair(k.cluster.dir+"/ca.crt", k.cluster.dir+"/key")
	expect.NoError(t, err)
	f.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
	f.StartTLS()
	t.Cleanup(f.Close)
	return f
}

// expectAStopToLeaveNoPod stops the daemon after the API server has made a pod, and before the reply.
func expectAStopToLeaveNoPod(t *testing.T, k *fakeKubelet) {
	f := newFront(t, k)
	d := startOnPods(t, k.cluster.settingVia(t, Scratch(t), f.URL, ""))
	f.intercept.Store(new(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodPost || !strings.HasSuffix(r.URL.Path, "/pods") {
			return false
		}
		pod, _ := io.ReadAll(r.Body)
		k.send(r.Method, r.URL.Path, string(pod))
		_ = d.Process.Process.Signal(syscall.SIGINT)
		proc.Sleep(r.Context(), time.Second)
		_, _ = w.Write(pod)
		return true
	}))
	_, err := d.Try("true")
	expect.Equal(t, "whether the command failed", err != nil, true)
	expect.NoError(t, d.Process.Wait())
	k.cluster.awaitNoPods(t)
}

func expectAPIFaultsToPass(t *testing.T, k *fakeKubelet) {
	f, dir := newFront(t, k), Scratch(t)
	d := startOnPods(t, k.cluster.settingVia(t, dir, f.URL, ""))

	// A 429 is obeyed, and the retry has the token that was written meanwhile.
	var refusedAt atomic.Pointer[time.Time]
	rotated := k.cluster.kubectl(t, "create token langbox -n langbot --duration 3h")
	f.intercept.Store(new(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodPost {
			return false
		}
		if refusedAt.CompareAndSwap(nil, new(time.Now())) {
			WriteFile(t, dir+"/token", rotated)
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
			return true
		}
		expect.Equal(t, "it waited, and has the new token", []bool{time.Since(*refusedAt.Load()) >= time.Second, r.Header.Get("Authorization") == "Bearer "+rotated}, []bool{true, true})
		return false
	}))
	d.Prints("echo kept >/tmp/mark", "")
	_, err := d.Try("true", Fields{"session_id": "token", "extra_mounts": []Fields{{"host_path": dir + "/token", "mount_path": "/token", "mode": "ro"}}})
	expect.Mentions(t, err, "BoxValidationError", dir+"/token")

	// A broken watch resumes with no new list, and a version that is gone costs one list.
	var mu sync.Mutex
	var gets []string
	f.intercept.Store(new(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodGet || !strings.HasSuffix(r.URL.Path, "/pods") {
			return false
		}
		mu.Lock()
		defer mu.Unlock()
		gets = append(gets, fmt.Sprint("watch=", r.URL.Query().Get("watch"), " resumed=", r.URL.Query().Get("resourceVersion") != ""))
		if len(gets) == 1 {
			fmt.Fprint(w, `{"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}`)
		}
		return len(gets) == 1
	}))
	f.CloseClientConnections()
	d.Prints("echo started", "started", Fields{"session_id": "other"})
	expect.Eventually(t, "the watch runs again", func() bool { mu.Lock(); defer mu.Unlock(); return len(gets) >= 3 })
	mu.Lock()
	expect.Equal(t, "the requests", gets, []string{"watch=true resumed=true", "watch= resumed=false", "watch=true resumed=true"})
	mu.Unlock()

	// A broken link costs the running command, and not the session.
	got := during(d, func(string) {
		_, _ = d.Try("kill -KILL $(grep -lzx 'strea[m]' /proc/[0-9]*/cmdline | cut -d/ -f3)")
	})
	expect.Mentions(t, got, "the connection to the sandbox broke")
	d.Prints("cat /tmp/mark", "kept")
	expect.Eventually(t, "the command has been stopped", func() bool { return d.Exec("grep -q 'sleep.30[0]' /proc/[0-9]*/cmdline").ExitCode != 0 })
}

// expectOneWatch asks the API server's own metrics.
func expectOneWatch(t *testing.T, c *cluster, sessions int) {
	count := func(metric, verbs string) (sum int) {
		series := regexp.MustCompile(`(?m)^apiserver_` + metric + `{.*resource="pods",scope="namespace",subresource="",verb="(?:` + verbs + `)".* (\d+)$`)
		for _, match := range series.FindAllStringSubmatch(c.kubectl(t, "get --raw /metrics"), -1) {
			n, _ := strconv.Atoi(match[1])
			sum += n
		}
		return sum
	}
	c.awaitNoPods(t)
	d := LaunchDaemon(t, c.setting(t, ""))
	d.Connect()
	d.Must("box_init", Fields{"local": Fields{"host_root": d.Dir + "/box"}, "limits": Fields{"max_sessions": sessions}}, nil)
	d.Create(Fields{"session_id": "0"})
	before := count("request_total", "WATCH|LIST")
	var group errgroup.Group
	group.SetLimit(16)
	for i := range sessions {
		group.Go(func() error { return d.Call("box_create_session", d.Spec(Fields{"session_id": fmt.Sprint(i)}), nil) })
	}
	expect.NoError(t, group.Wait())
	expect.Eventually(t, "one watch is open", func() bool { return count("longrunning_requests", "WATCH") == 1 })
	// The API server ends a watch that falls behind on a busy machine.
	ended := count("request_total", "WATCH|LIST") - before
	if t.Logf("%d lists and ended watches", ended); ended > 3 || before == 0 {
		t.Errorf("the API server counted %d before the sessions", before)
	}
	expect.Equal(t, "the sessions", d.Status().Sessions, sessions)
	d.Prints("echo last", "last", Fields{"session_id": fmt.Sprint(sessions - 1)})
	d.End(syscall.SIGINT)
	c.awaitNoPods(t)
}
