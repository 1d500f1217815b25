//go:build linux

package kubernetes

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"langbox/box"
	"langbox/oci"
)

// The labels of a pod.
const (
	managerLabel = "app.kubernetes.io/managed-by"
	manager      = "langbox"
	stateLabel   = "langbox.state"
	runLabel     = "langbox.run"
	networkLabel = "langbox.network"
)

const (
	namePrefix       = "langbox-" // of pods and policies
	sandboxContainer = "sandbox"

	// program is where the agent's image has langbox.
	program = "/usr/bin/langbox"

	// Most sessions are idle, so a pod reserves only a part of its limits.
	memoryShare = 8
	cpuRequest  = "10m"
	diskRequest = "16Mi"
)

// Each pod has a user of its own from this range, because RLIMIT_NPROC counts a user's processes on the whole node.
const (
	firstUID = 0x6000_0000
	uids     = 1 << 28
)

// podSpecOf translates the description of a sandbox.
func podSpecOf(shape *box.Shape, settings *Settings, network access) podSpec {
	points := mountPointsOf(shape)
	spec := oci.Pod(shape, points, firstUID+rand.Uint32N(uids))
	sandbox := container{
		Name: sandboxContainer, Image: shape.Image, PullPolicy: "IfNotPresent", LastWords: "FallbackToLogsOnError",
		Command: spec.Process.Args, WorkingDir: spec.Process.Cwd,
	}
	limits := spec.Linux.Resources
	memory := *limits.Memory.Limit
	sandbox.Resources.Requests = quantities{Memory: fmt.Sprint(memory / memoryShare), CPU: cpuRequest, Disk: diskRequest}
	// The disk has no hard limit. The node checks it periodically,
	// and counts neither deleted files that are still open nor /dev/termination-log.
	sandbox.Resources.Limits = quantities{Memory: fmt.Sprint(memory), Disk: fmt.Sprint(settings.DiskMB, "Mi")}
	if limits.CPU != nil {
		sandbox.Resources.Limits.CPU = fmt.Sprint(*limits.CPU.Quota*1000/int64(*limits.CPU.Period), "m")
	}
	// As the user of the whole pod, it would also own the pause process, which would count against the limit on PIDs.
	sandbox.SecurityContext.User, sandbox.SecurityContext.Group = spec.Process.User.UID, spec.Process.User.GID
	sandbox.SecurityContext.Escalation = !spec.Process.NoNewPrivileges
	sandbox.SecurityContext.ReadOnlyRoot = spec.Root.Readonly
	sandbox.SecurityContext.Capabilities.Drop = []string{"ALL"}

	init := sandbox
	init.Name, init.Image, init.Command = "agent", string(settings.AgentImage), []string{program, PrepareCommand}
	init.PullPolicy = "" // The API server then chooses Always for the tag latest, as it does for the daemon's own pod.
	for _, arg := range namesToPrepare(points) {
		init.Command = append(init.Command, strings.ReplaceAll(arg, "$", "$$")) // the kubelet expands $(NAME)
	}
	pod := podSpec{Hostname: spec.Hostname, RestartPolicy: "Never", GracePeriod: 1}
	for _, m := range spec.Mounts {
		name, below, _ := strings.Cut(m.Source, "/")
		readOnly := slices.Contains(m.Options, "ro")
		sandbox.Mounts = append(sandbox.Mounts, volumeMount{name, below, m.Destination, readOnly})
		if !slices.Contains(pod.Volumes, volume{Name: name}) {
			pod.Volumes = append(pod.Volumes, volume{Name: name})
		}
		if m.Source == oci.PrivateVolume || m.Source == oci.CopiesVolume {
			init.Mounts = append(init.Mounts, volumeMount{Name: name, Path: m.Destination})
		}
	}
	pod.InitContainers, pod.Containers = []container{init}, []container{sandbox}
	pod.SecurityContext.NonRoot = true
	pod.SecurityContext.Seccomp.Type = "RuntimeDefault"
	if network == closed {
		// A look-up then fails at once, and does not wait for packets that are dropped.
		pod.DNSPolicy, pod.DNSConfig = "None", &dnsConfig{[]string{"127.0.0.1"}}
	}
	place(&pod, settings)
	return pod
}

// place adds the operator's choice of runtime, nodes and registries.
func place(pod *podSpec, settings *Settings) {
	pod.RuntimeClass, pod.NodeSelector = string(settings.RuntimeClass), labels{}
	for _, label := range settings.NodeSelector {
		key, value, _ := strings.Cut(label, "=")
		pod.NodeSelector[key] = value
	}
	for _, taint := range settings.Tolerations {
		t := toleration{Operator: "Exists"}
		taint, t.Effect, _ = strings.Cut(taint, ":")
		if t.Key, t.Value, _ = strings.Cut(taint, "="); t.Value != "" {
			t.Operator = "Equal"
		}
		pod.Tolerations = append(pod.Tolerations, t)
	}
	for _, secret := range settings.PullSecrets {
		pod.PullSecrets = append(pod.PullSecrets, named{secret})
	}
}
