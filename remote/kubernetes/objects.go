//go:build linux

package kubernetes

import (
	"fmt"
	"net/netip"
)

// These types have the fields of the API's objects that langbox writes or reads.

type labels = map[string]string

type metadata struct {
	Name            string `json:"name,omitempty"`
	Labels          labels `json:"labels,omitempty"`
	ResourceVersion string `json:"resourceVersion,omitempty"`
	Deleted         string `json:"deletionTimestamp,omitempty"`
}

// An object is what langbox creates.
type object[Spec any] struct {
	APIVersion string   `json:"apiVersion"`
	Kind       string   `json:"kind"`
	Metadata   metadata `json:"metadata"`
	Spec       Spec     `json:"spec"`
}

type podSpec struct {
	InitContainers  []container  `json:"initContainers"`
	Containers      []container  `json:"containers"`
	Volumes         []volume     `json:"volumes"`
	Hostname        string       `json:"hostname"`
	RestartPolicy   string       `json:"restartPolicy"`
	GracePeriod     int          `json:"terminationGracePeriodSeconds"`
	MountToken      bool         `json:"automountServiceAccountToken"`
	ServiceLinks    bool         `json:"enableServiceLinks"`
	DNSPolicy       string       `json:"dnsPolicy,omitempty"`
	DNSConfig       *dnsConfig   `json:"dnsConfig,omitempty"`
	RuntimeClass    string       `json:"runtimeClassName,omitempty"`
	NodeSelector    labels       `json:"nodeSelector,omitempty"`
	Tolerations     []toleration `json:"tolerations,omitempty"`
	PullSecrets     []named      `json:"imagePullSecrets,omitempty"`
	SecurityContext podSecurity  `json:"securityContext"`
}

type named struct {
	Name string `json:"name"`
}

type dnsConfig struct {
	Nameservers []string `json:"nameservers"`
}

type toleration struct {
	Key      string `json:"key"`
	Operator string `json:"operator"`
	Value    string `json:"value,omitempty"`
	Effect   string `json:"effect,omitempty"`
}

type podSecurity struct {
	NonRoot bool `json:"runAsNonRoot"`
	Seccomp struct {
		Type string `json:"type"`
	} `json:"seccompProfile"`
}

type volume struct {
	Name     string   `json:"name"`
	EmptyDir struct{} `json:"emptyDir"`
}

type container struct {
	Name       string        `json:"name"`
	Image      string        `json:"image"`
	PullPolicy string        `json:"imagePullPolicy,omitempty"`
	Command    []string      `json:"command"`
	WorkingDir string        `json:"workingDir"`
	Mounts     []volumeMount `json:"volumeMounts"`
	LastWords  string        `json:"terminationMessagePolicy"`
	Resources  struct {
		Requests quantities `json:"requests"`
		Limits   quantities `json:"limits"`
	} `json:"resources"`
	SecurityContext struct {
		User         uint32 `json:"runAsUser"`
		Group        uint32 `json:"runAsGroup"`
		Escalation   bool   `json:"allowPrivilegeEscalation"`
		ReadOnlyRoot bool   `json:"readOnlyRootFilesystem"`
		Capabilities struct {
			Drop []string `json:"drop"`
		} `json:"capabilities"`
	} `json:"securityContext"`
}

type quantities struct {
	Memory string `json:"memory"`
	CPU    string `json:"cpu,omitempty"`
	Disk   string `json:"ephemeral-storage"`
}

type volumeMount struct {
	Name     string `json:"name"`
	SubPath  string `json:"subPath,omitempty"`
	Path     string `json:"mountPath"`
	ReadOnly bool   `json:"readOnly,omitempty"`
}

type policySpec struct {
	Pods   selector     `json:"podSelector"`
	Types  []string     `json:"policyTypes"`
	Egress []egressRule `json:"egress,omitempty"`
}

type selector struct {
	Labels labels `json:"matchLabels"`
}

type egressRule struct {
	To    []peer `json:"to,omitempty"`
	Ports []port `json:"ports,omitempty"`
}

type peer struct {
	Block      *ipBlock  `json:"ipBlock,omitempty"`
	Namespaces *selector `json:"namespaceSelector,omitempty"`
	Pods       *selector `json:"podSelector,omitempty"`
}

type ipBlock struct {
	CIDR   netip.Prefix   `json:"cidr"`
	Except []netip.Prefix `json:"except,omitempty"`
}

type port struct {
	Protocol string `json:"protocol"`
	First    uint16 `json:"port"`
	Last     uint16 `json:"endPort,omitempty"`
}

type node struct {
	Spec struct {
		PodRanges []netip.Prefix `json:"podCIDRs"`
	} `json:"spec"`
	Status struct {
		Addresses []struct{ Address string } `json:"addresses"`
	} `json:"status"`
}

type endpointSlice struct {
	Endpoints []struct{ Addresses []netip.Addr } `json:"endpoints"`
}

// A pod is what langbox reads of one.
type pod struct {
	Metadata metadata `json:"metadata"`
	Status   struct {
		cause
		Phase      string `json:"phase"`
		HostIP     string `json:"hostIP"`
		Conditions []struct {
			cause
			Type   string `json:"type"`
			Status string `json:"status"`
		} `json:"conditions"`
		InitContainers []containerStatus `json:"initContainerStatuses"`
		Containers     []containerStatus `json:"containerStatuses"`
	} `json:"status"`
}

type containerStatus struct {
	Name  string `json:"name"`
	Image string `json:"image"`
	State struct {
		Waiting    cause     `json:"waiting"`
		Running    *struct{} `json:"running"`
		Terminated *struct {
			cause
			ExitCode int `json:"exitCode"`
		} `json:"terminated"`
	} `json:"state"`
}

type cause struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

// String quotes the message, because a command can write a container's last message.
func (c cause) String() string {
	if c.Message == "" {
		return c.Reason
	}
	return fmt.Sprintf("%s: %.1000q", c.Reason, c.Message)
}
