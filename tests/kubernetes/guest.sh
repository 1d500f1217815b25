#!/bin/bash
# Runs as root inside the VM, and makes it a node of the cluster of cluster.sh.
set -euo pipefail
modprobe -a virtio_net veth nfnetlink_queue
ip address add 198.51.100.2/30 dev eth0
ip link set eth0 up
ip route add default via 198.51.100.1

# These save emulated work, as do crun and the kubelet's settings below.
export GOGC=800
echo never >/sys/kernel/mm/transparent_hugepage/enabled
rm /usr/bin/systemd-run # or the kubelet starts a unit for every mount

install -D /dev/stdin /etc/cni/net.d/pods.conflist <<-'END'
	{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		{"type": "ptp", "ipam": {"type": "host-local", "subnet": "203.0.113.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >/etc/containerd/config.toml <<-'END'
	version = 2
	[plugins."io.containerd.grpc.v1.cri"]
	sandbox_image = "pause:latest"
	cni.bin_dir = "/usr/lib/cni"
	registry.mirrors."registry.test".endpoint = ["http://198.51.100.1:5000"]
	containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
	containerd.runtimes.runc.options.BinaryName = "crun"
END
containerd --log-level warn &

install -D -t /run/secrets/kubernetes.io/serviceaccount token ca.crt
KUBERNETES_SERVICE_HOST=192.0.2.1 KUBERNETES_SERVICE_PORT=443 \
	./kube-network-policies --hostname-override guest --metrics-bind-address 127.0.0.1:9080 &

cat >kubelet.yaml <<-'END'
	apiVersion: kubelet.config.k8s.io/v1beta1
	kind: KubeletConfiguration
	authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
	authorization: {mode: AlwaysAllow}
	cgroupsPerQOS: false
	enforceNodeAllocatable: []
	makeIPTablesUtilChains: false
	imageGCHighThresholdPercent: 100
	runtimeRequestTimeout: 10m
END
kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip 198.51.100.2 --housekeeping-interval 60s
