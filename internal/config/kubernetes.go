package config

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"langbox/box"
	"langbox/internal/loose"
)

// Kubernetes configures the engine that runs sessions as pods.
type Kubernetes struct {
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

func (k *Kubernetes) check(hasSecrets bool) error {
	if bool(k.Enabled) && hasSecrets {
		return errors.New("pods do not pass the gateway that adds secrets: remove `secrets`, or kubernetes.enabled")
	}
	if k.Enabled && k.AgentImage == "" {
		return errors.New("kubernetes.agent_image must name an image that has this version of langbox")
	}
	return cmp.Or(
		matchAll("kubernetes.kubeconfig", "an absolute path", `/.+`, string(k.Kubeconfig)),
		matchAll("kubernetes.namespace", "a name in lower case", `[a-z0-9-]{0,63}`, string(k.Namespace)),
		matchAll("kubernetes.node_selector", "a list of key=value", `\w[\w./-]*=[\w.-]*`, k.NodeSelector...),
		matchAll("kubernetes.tolerations", "a list of key[=value][:NoSchedule, :PreferNoSchedule or :NoExecute]",
			`\w[\w./-]*(=[\w.-]*)?(:(NoSchedule|PreferNoSchedule|NoExecute))?`, k.Tolerations...),
		matchAll("kubernetes.pull_secrets", "a list of names in lower case", `[a-z0-9][a-z0-9.-]*`, k.PullSecrets...),
		box.CheckRange("kubernetes.disk_mb", int(k.DiskMB), 64, box.MaxQuotaMB),
		box.CheckRange("kubernetes.start_timeout_sec", int(k.StartTimeoutSec), 1, 3600),
	)
}

func matchAll(field, form, pattern string, values ...string) error {
	for _, value := range values {
		if value != "" && !regexp.MustCompile("^"+pattern+"$").MatchString(value) {
			return fmt.Errorf("%s must be %s, not %.80q", field, form, value)
		}
	}
	return nil
}
