package containerd

import "langbox/internal/loose"

// Settings is the `containerd` part of the operator's file.
type Settings struct {
	Address      loose.String `json:"address"`
	Runtime      loose.String `json:"runtime"`
	Snapshotter  loose.String `json:"snapshotter"`
	HostsDirs    loose.List   `json:"hosts_dirs"`
	DockerFile   loose.String `json:"docker_daemon_json"`
	DockerSocket loose.String `json:"docker_socket"`
}
