//go:build linux

package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/coder/websocket"
	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/agent/inside"
	"langbox/internal/expect"
	"langbox/internal/proc"
	"langbox/internal/thread"
	"langbox/oci"
	. "langbox/tests/harness"
)

// A fakeKubelet stands in for a scheduler and a node behind a real API server. It runs a pod's real agent in namespaces, over
// this machine's programs, and with no cgroup. A pod with the image `unfiltered` behaves as if NetworkPolicies
// had no effect, and one with the image `open-node` as if they had none on its own node.
type fakeKubelet struct {
	*testing.T
	cluster *cluster
	client  *http.Client
	token   string
	dir     string

	running sync.Map // each *fakePod by name
	work    sync.WaitGroup
}

type fakePod struct {
	Metadata struct {
		Name, ResourceVersion, DeletionTimestamp string
		Labels                                   map[string]string
	}
	Spec struct {
		InitContainers, Containers []struct {
			Image        string
			Command      []string
			VolumeMounts []struct {
				Name, SubPath, MountPath string
				ReadOnly                 bool
			}
			SecurityContext struct{ RunAsUser int }
			Resources       struct{ Limits map[string]string }
		}
	}
	agent *exec.Cmd
}

// The statuses of pods that do not start, by image.
var stuckPods = map[string]string{
	"unpullable":    `{"containerStatuses": [{"name": "sandbox", "image": "unpullable", "state": {"waiting": {"reason": "ErrImagePull", "message": "not found"}}}]}`,
	"unschedulable": `{"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "1 Insufficient memory"}]}`,
}

// olderImage stands for the image of the last release.
const olderImage = "older-langbox"

func startFakeKubelet(t *testing.T, c *cluster) *fakeKubelet {
	c.noLimits = true
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(Shell(t, `cat "$1/ca.crt"`, c.dir)))
	k := &fakeKubelet{T: t, cluster: c, token: Shell(t, `cat "$1/token"`, c.dir), dir: Scratch(t)}
	k.client = &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}}
	expect.NoError(t, unix.Mount("tmpfs", k.dir, "tmpfs", 0, "mode=755"))
	Shell(t, `install "$1" "$2/agent"`, Kit("langbox-agent"), k.dir)

	mux := http.NewServeMux()
	mux.HandleFunc("/exec/{namespace}/{pod}/sandbox", k.serveExec)
	server := httptest.NewTLSServer(mux)
	k.send(http.MethodPost, "/api/v1/nodes", fmt.Sprintf(`{"metadata": {"name": "fake"}, "status": {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
		"daemonEndpoints": {"kubeletEndpoint": {"Port": %d}}}}`, server.Listener.Addr().(*net.TCPAddr).Port))
	k.work.Go(func() {
		for version := ""; t.Context().Err() == nil; { // the API server ends a watch that falls behind
			version = k.follow(version)
		}
	})
	t.Cleanup(func() {
		for name := range k.running.Range {
			k.kill(name.(string))
		}
		k.work.Wait()
		server.Close()
		k.client.CloseIdleConnections()
		expect.NoError(t, unix.Unmount(k.dir, unix.MNT_DETACH))
	})
	return k
}

// open ignores a refusal, because a pod may have been deleted at any time.
func (k *fakeKubelet) open(method, path, body string) io.ReadCloser {
	request, _ := http.NewRequestWithContext(k.Context(), method, k.cluster.server+path, strings.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+k.token)
	if request.Header.Set("Content-Type", "application/json"); method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	reply, err := k.client.Do(request)
	if err != nil {
		expect.Equal(k, "the test has ended, at "+err.Error(), k.Context().Err() != nil, true)
		return http.NoBody
	}
	return reply.Body
}

func (k *fakeKubelet) send(method, path, body string) {
	reply := k.open(method, path, body)
	defer reply.Close()
	_, _ = io.Copy(io.Discard, reply)
}

func podPath(name string) string { return "/api/v1/namespaces/" + podNamespace + "/pods/" + name }

func (k *fakeKubelet) setStatus(name, status string) {
	k.send(http.MethodPatch, podPath(name)+"/status", `{"status": `+status+`}`)
}

func (k *fakeKubelet) follow(version string) (last string) {
	watch := k.open(http.MethodGet, "/api/v1/pods?watch=true&resourceVersion="+version, "")
	defer watch.Close()
	for events := json.NewDecoder(watch); ; {
		var event struct {
			Type   string
			Object *fakePod
		}
		if events.Decode(&event) != nil {
			return version
		}
		version = event.Object.Metadata.ResourceVersion
		switch p := event.Object; {
		case event.Type == "ADDED":
			k.work.Go(func() { k.run(p) })
		case event.Type == "MODIFIED" && p.Metadata.DeletionTimestamp != "":
			k.kill(p.Metadata.Name)
			k.work.Go(func() { k.send(http.MethodDelete, podPath(p.Metadata.Name)+"?gracePeriodSeconds=0", "") })
		}
	}
}

func (k *fakeKubelet) kill(name string) {
	if p, ok := k.running.Load(name); ok {
		_ = p.(*fakePod).agent.Process.Kill()
	}
}

func (k *fakeKubelet) run(p *fakePod) {
	name := p.Metadata.Name
	if status, ok := stuckPods[p.Spec.Containers[0].Image]; ok {
		k.setStatus(name, status)
		return
	}
	k.send(http.MethodPost, podPath(name)+"/binding", `{"metadata": {"name": "`+name+`"}, "target": {"name": "fake"}}`)
	p.agent = exec.Command("sh", append([]string{"-ec", `mount -aT fstab; ip link set lo up; exec chroot --userspec "$0:$0" root "$@"`, fmt.Sprint(p.Spec.Containers[0].SecurityContext.RunAsUser)}, p.Spec.Containers[0].Command...)...)
	p.agent.Dir, p.agent.Stderr = k.makeVolumes(p), os.Stderr
	p.agent.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET}
	if err := p.agent.Start(); err != nil {
		k.Error(err)
		return
	}
	k.running.Store(name, p)
	var deleted bool
	expect.Eventually(k, "the agent runs", func() bool {
		line, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.agent.Process.Pid))
		stat, _ := proc.ReadStat(p.agent.Process.Pid)
		deleted = err != nil || stat.Zombie // a spare's start can be cancelled
		return deleted || strings.HasPrefix(string(line), inside.Agent)
	})
	if !deleted && (p.Metadata.Labels["langbox.network"] == "open" || p.Spec.Containers[0].Image == "unfiltered") {
		defer k.listenIn(p.agent.Process.Pid, "127.0.0.1:443").Close()
	}
	if !deleted && p.Spec.Containers[0].Image == "open-node" {
		defer k.listenIn(p.agent.Process.Pid, "127.0.0.1:10250").Close()
	}
	k.setStatus(name, `{"phase": "Running", "hostIP": "127.0.0.1",
		"containerStatuses": [{"name": "sandbox", "state": {"running": {}}}]}`)
	_ = p.agent.Wait()
	k.running.Delete(name)
	k.setStatus(name, `{"phase": "Failed", "containerStatuses": [{"name": "sandbox", "state": {"terminated": {"exitCode": 1, "reason": "Error"}}}]}`)
}

// listenIn lets a pod reach what it takes for the API server or its node.
func (k *fakeKubelet) listenIn(pid int, address string) (listener net.Listener) {
	expect.NoError(k, thread.Disposable(func() error {
		namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
		if err != nil {
			return err
		}
		defer namespace.Close()
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			listener, err = net.Listen("tcp", address)
		}
		return err
	}))
	return listener
}

// makeVolumes also does the work of the init container. It returns a directory with the pod's fstab.
func (k *fakeKubelet) makeVolumes(p *fakePod) string {
	dir, uid := filepath.Join(k.dir, p.Metadata.Name), p.Spec.Containers[0].SecurityContext.RunAsUser
	create := func(path, content string) {
		path = dir + "/" + path
		_ = os.MkdirAll(filepath.Dir(path), 0o755) // a failure shows when the pod starts
		_ = os.WriteFile(path, []byte(content), 0o755)
		_ = os.Chown(filepath.Dir(path), uid, uid)
		_ = os.Chown(path, uid, uid)
	}
	for _, name := range []string{"root/", "upper/", "work/", oci.TmpDir + "/", oci.HomeDir + "/", oci.CopiesVolume + "/"} {
		create(name, "")
	}
	for _, name := range p.Spec.InitContainers[0].Command[2:] {
		create(oci.CopiesVolume+"/"+name, "")
	}
	for path, content := range oci.PodFiles(uid) {
		create(oci.PrivateVolume+strings.TrimPrefix(path, box.PrivatePath), content)
	}
	if p.Spec.InitContainers[0].Image == "cpu-limits" && p.Spec.Containers[0].Resources.Limits["cpu"] == "1" {
		create("upper/sys/fs/cgroup/cpu.max", "100000 100000")
	}
	create(oci.PrivateVolume+"/copies/", "")
	if p.Spec.InitContainers[0].Image == "node-local-dns" {
		create("upper/etc/resolv.conf", "search cluster.local\nnameserver 169.254.20.10\n")
	}
	agent := k.dir + "/agent"
	if p.Spec.InitContainers[0].Image == olderImage {
		agent = k.dir + "/older-agent"
	}
	_ = os.Link(agent, dir+"/"+oci.PrivateVolume+"/agent")
	fstab := fmt.Sprintf("overlay %[1]s/root overlay lowerdir=/,upperdir=%[1]s/upper,workdir=%[1]s/work\nproc %[1]s/root/proc proc defaults\n/dev %[1]s/root/dev none rbind\n", dir)
	for _, m := range p.Spec.Containers[0].VolumeMounts {
		source := filepath.Join(dir, m.Name, m.SubPath)
		if info, err := os.Stat(source); err == nil && !info.IsDir() {
			create("upper"+m.MountPath, "")
		}
		fstab += fmt.Sprintf("%s %s/root%s none bind,X-mount.mkdir,%s\n", source, dir, m.MountPath, map[bool]string{true: "ro", false: "rw"}[m.ReadOnly])
	}
	create("fstab", fstab)
	return dir
}

func (k *fakeKubelet) serveExec(w http.ResponseWriter, r *http.Request) {
	found, ok := k.running.Load(r.PathValue("pod"))
	if !ok {
		http.Error(w, "container not found", http.StatusInternalServerError)
		return
	}
	socket, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"v4.channel.k8s.io"}})
	if err != nil {
		return
	}
	defer socket.CloseNow()
	socket.SetReadLimit(-1)
	p := found.(*fakePod)
	uid := fmt.Sprint(p.Spec.Containers[0].SecurityContext.RunAsUser)
	cmd := exec.Command("nsenter", append([]string{"-t", fmt.Sprint(p.agent.Process.Pid), "-p", "-n", "-m", "-r", "-w", "-S", uid, "-G", uid}, r.URL.Query()["command"]...)...)
	cmd.Env = []string{"KUBERNETES_SERVICE_HOST=127.0.0.1", "KUBERNETES_SERVICE_PORT=443"}
	cmd.Stdout, cmd.Stderr = execChannel{socket, 1}, execChannel{socket, 2}
	stdin, _ := cmd.StdinPipe()
	go func() {
		defer stdin.Close()
		for {
			_, message, err := socket.Read(context.Background())
			if err != nil {
				return
			}
			_, _ = stdin.Write(message[1:])
		}
	}()
	_ = cmd.Run()
}

type execChannel struct {
	socket *websocket.Conn
	number byte
}

func (c execChannel) Write(p []byte) (int, error) {
	return len(p), c.socket.Write(context.Background(), websocket.MessageBinary, append([]byte{c.number}, p...))
}
