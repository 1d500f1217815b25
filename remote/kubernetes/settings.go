package kubernetes

import (
	"errors"

	"langbox/box"
	"langbox/internal/loose"
	"langbox/internal/setting"
)

// Settings is the `kubernetes` part of the operator's file.
type Settings struct {
	Enabled         loose.Bool   `json:"enabled"`
	AgentImage      loose.String `json:"agent_image"`
	Kubeconfig      loose.String `json:"kubeconfig"` // "" means the service account of the daemon's own pod
	Namespace       loose.String `json:"namespace"`
	RuntimeClass    loose.String `json:"runtime_class"`
	NodeSelector    loose.List   `json:"node_selector"` // key=value
	Tolerations     loose.List   `json:"tolerations"`   // key[=value][:effect], as `kubectl taint` takes them
	PullSecrets     loose.List   `json:"pull_secrets"`
	DiskMB          loose.Int    `json:"disk_mb"`
	StartTimeoutSec loose.Int    `json:"start_timeout_sec"`
	AllowNodeAccess loose.Bool   `json:"allow_node_access"` // accepts nodes that cannot be closed to sandboxes
}

// Check returns every mistake.
func (s *Settings) Check() error {
	if s.Enabled && s.AgentImage == "" {
		return errors.New("kubernetes.agent_image must name an image that has this version of langbox")
	}
	return errors.Join(
		setting.Match("kubernetes.kubeconfig", "an absolute path", `/.+`, s.Kubeconfig),
		setting.Match("kubernetes.namespace", "a name in lower case", `[a-z0-9-]{0,63}`, s.Namespace),
		setting.Match("kubernetes.node_selector", "a list of key=value", `\w[\w./-]*=[\w.-]*`, s.NodeSelector...),
		setting.Match("kubernetes.tolerations", "a list of key[=value][:NoSchedule, :PreferNoSchedule or :NoExecute]",
			`\w[\w./-]*(=[\w.-]*)?(:(NoSchedule|PreferNoSchedule|NoExecute))?`, s.Tolerations...),
		setting.Match("kubernetes.pull_secrets", "a list of names in lower case", `[a-z0-9][a-z0-9.-]*`, s.PullSecrets...),
		setting.Between("kubernetes.disk_mb", s.DiskMB, 64, box.MaxQuotaMB),
		setting.Between("kubernetes.start_timeout_sec", s.StartTimeoutSec, 1, 3600),
	)
}
