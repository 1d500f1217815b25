//go:build linux

package kubernetes

import (
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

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

// podSpecOf translates the description of a sandbox. prepare has the arguments of [Prepare].
func podSpecOf(spec *specs.Spec, prepare []string, settings *Settings, image string, network access) podSpec {
	sandbox := container{
		Name: sandboxContainer, Image: image, PullPolicy: "IfNotPresent", Command: spec.Process.Args, WorkingDir: spec.Process.Cwd,
		LastWords: "FallbackToLogsOnError",
	}
	limits := spec.Linux.Resources
	sandbox.Resources.Requests = map[string]string{"memory": fmt.Sprint(*limits.Memory.Limit / memoryShare), "cpu": cpuRequest, "ephemeral-storage": diskRequest}
	sandbox.Resources.Limits = map[string]string{"memory": fmt.Sprint(*limits.Memory.Limit), "ephemeral-storage": fmt.Sprint(settings.DiskMB, "Mi")}
	if limits.CPU != nil {
		sandbox.Resources.Limits["cpu"] = fmt.Sprint(*limits.CPU.Quota*1000/int64(*limits.CPU.Period), "m")
	}
	// As the user of the whole pod, it would also own the pause process, which would count against the limit on PIDs.
	sandbox.SecurityContext.User, sandbox.SecurityContext.Group = spec.Process.User.UID, spec.Process.User.GID
	sandbox.SecurityContext.Escalation = !spec.Process.NoNewPrivileges
	sandbox.SecurityContext.ReadOnlyRoot = spec.Root.Readonly
	sandbox.SecurityContext.Capabilities.Drop = []string{"ALL"}

	init := sandbox
	init.Name, init.Image, init.Command = "agent", string(settings.AgentImage), []string{program, PrepareCommand}
	for _, arg := range prepare {
		init.Command = append(init.Command, strings.ReplaceAll(arg, "$", "$$")) // the kubelet expands $(NAME)
	}
	pod := podSpec{Hostname: spec.Hostname, RestartPolicy: "Never", GracePeriod: 1, RuntimeClass: string(settings.RuntimeClass), NodeSelector: labels{}}
	for _, m := range spec.Mounts {
		name, below, _ := strings.Cut(m.Source, "/")
		sandbox.Mounts = append(sandbox.Mounts, volumeMount{name, below, m.Destination, slices.Contains(m.Options, "ro")})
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

// place adds the operator's choice of nodes and registries.
func place(pod *podSpec, settings *Settings) {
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
