#!/bin/bash
# cluster.sh DIR [node]
# Runs etcd and an API server on loopback until its input ends. DIR gets their logs, an administrator's kubeconfig, and at last the file `ready`.
# With `node`, the cluster also has controllers, a scheduler, a registry, and one node in a VM. Run it in a network namespace of its own.
set -euo pipefail
[[ $$ == 1 ]] || exec unshare --pid --fork --mount-proc --kill-child "$0" "$@" # every server ends with this script
here=$(dirname "$(realpath "$0")")
PATH=$("$here/../fixtures.sh" kubernetes)/bin:$PATH
cd "$1"
export KUBECONFIG=$PWD/kubeconfig KUBECACHEDIR=$PWD/cache TMPDIR=$PWD
start() { "$@" &>"${1##*/}.log" & }

# All addresses are from the ranges for documentation. There is no kube-proxy, so the API server has the address of its own service.
api=127.0.0.1
if [[ ${2-} == node ]]; then
	api=192.0.2.1
	ip address add $api dev lo
	ip tuntap add node mode tap
	ip address add 198.51.100.1/30 dev node
	ip link set node up
	ip route add 203.0.113.0/24 via 198.51.100.2
fi

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out ca.crt -subj /CN=test -addext "subjectAltName=IP:$api" 2>/dev/null
openssl rand -hex 16 >token
echo "$(<token),admin,admin,system:masters" >tokens
cat >kubeconfig <<-END
	current-context: test
	contexts: [{name: test, context: {cluster: test, user: test}}]
	clusters: [{name: test, cluster: {server: "https://$api", certificate-authority: ca.crt}}]
	users: [{name: test, user: {tokenFile: token}}]
END
start etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $api --secure-port 443 --advertise-address 192.0.2.1 \
	--service-cluster-ip-range 192.0.2.0/24 --tls-cert-file ca.crt --tls-private-key-file key --token-auth-file tokens --authorization-mode RBAC \
	--service-account-issuer test --service-account-key-file ca.crt --service-account-signing-key-file key \
	--kubelet-preferred-address-types InternalIP --disable-admission-plugins TaintNodesByCondition \
	--feature-gates WatchList=false,SizeBasedListCostEstimate=false # these need a newer etcd than conda-forge has
until curl -fs --noproxy '*' --cacert ca.crt "https://$api/readyz" >/dev/null; do kill -0 $! && sleep 0.2 || exit; done

if [[ ${2-} == node ]]; then
	echo "{version: 0.1, storage: {filesystem: {rootdirectory: $PWD/images}}, http: {addr: '198.51.100.1:5000', relativeurls: true}}" >registry.yaml
	start docker-registry serve registry.yaml
	start kube-scheduler --kubeconfig kubeconfig --secure-port 0 --leader-elect=false
	start kube-controller-manager --kubeconfig kubeconfig --secure-port 0 --leader-elect=false --root-ca-file ca.crt \
		--controllers deployment,replicaset,serviceaccount,root-ca-cert-publisher,endpointslice,persistentvolume-binder,resourcequota
	install -D -t guest kubeconfig ca.crt token "$here/guest.sh"
	cp "$("$here/../fixtures.sh" policies)" guest/kube-network-policies
	# With -icount, the guest's clock counts its instructions. At the real clock's pace, the kubelet's periodic work leaves no time for pods.
	LANGBOX_TEST_VM=node LANGBOX_TEST_VM_CPUS=1 LANGBOX_TEST_SILENCE=86400 start "$here/../vm/vmrun" guest \
		-icount shift=1,sleep=on -netdev tap,id=node,ifname=node,script=no,downscript=no -device virtio-net-pci,netdev=node
	until grep -qs "became ready" vmrun.log; do kill -0 $! && sleep 1 || exit; done
fi
touch ready
cat >/dev/null
