#!/bin/bash
# fixtures.sh NAME
# Prints the path of something that the tests need, and builds it from Debian's
# packages, as root, if the cache does not have it yet.
#   rootfs  a tar of a small Debian, the layer of the test image
#   guest   a directory with the kernel and disk of the test VM
#   linux510 the same VM with the oldest supported kernel
#   arm64   a VM like guest for arm64, with a test image in /rootfs.tar
#   linters a small Debian to chroot into, with what checks the packages
#   programs a Debian with the large programs that agents run, and uv from conda-forge
#   clients a Debian with wget, Java and Node, and pnpm, both kinds of yarn and bun from npm
#   debs    an apt repository with packages that set set-id bits, and all that they need beyond rootfs
#   memory  a directory in which npm has installed a real MCP server
#   policies a program that enforces NetworkPolicies, which neither Debian nor conda-forge has
#   docker  the test VM with Docker and Compose
#   servers a directory with Node, and a registry of ten real MCP servers and all that they need
#   base    a directory with stand-ins for what a build of the container image downloads
#   kubernetes a directory with etcd and the programs of Kubernetes in bin/
#   node    the test VM with a kubelet, a network plugin, gVisor, and the test image in containerd
# The last five also need micromamba, for the programs that Debian 12 has no recent version of.
set -euo pipefail
cache=${LANGBOX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/langbox-tests}
mkdir -p "$cache"
tmp=$(mktemp -d "$cache/tmp.XXXXXX")
trap 'rm -rf --one-file-system "$tmp"' EXIT

# bootstrap TARGET PACKAGES, from the Debian suites that this machine's apt uses.
bootstrap() {
	local sources
	# shellcheck disable=SC2016
	sources=$(apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
		'Created-By: Packages' 'Origin: Debian' 'Component: main' | sort -u)
	[[ $sources ]] || { echo "apt knows no Debian mirror; run apt-get update" >&2; exit 1; }
	mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io --include="$2" \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
		"$(. /etc/os-release && echo "$VERSION_CODENAME")" "$1" - <<<"$sources" >&2
}

rootfs() {
	bootstrap "$tmp/rootfs.tar" python3,python3-pip,nodejs,curl,ca-certificates
	mv "$tmp/rootfs.tar" "$1"
}

guest() {
	local root=$tmp/root
	bootstrap "$root" linux-image-cloud-amd64,tiny-initramfs,kmod,systemd-sysv,dbus,dbus-user-session,containerd,runc,crun,busybox-static,iproute2,procps,e2fsprogs,xfsprogs,rpm
	echo guest >"$root/etc/hostname"
	echo '127.0.0.1 localhost guest' >"$root/etc/hosts"
	: >"$root/etc/resolv.conf"
	chroot "$root" useradd -m -u 1000 tester
	systemctl --quiet --root="$root" disable containerd
	systemctl --quiet --root="$root" mask getty.target timers.target
	# There is no udev, so name the drivers.
	printf '%s\n' virtio_pci virtio_blk virtio_console overlay loop >"$root/etc/modules-load.d/guest.conf"
	cat >"$root/etc/systemd/system/guest.service" <<-'UNIT'
		[Unit]
		Requires=multi-user.target
		After=multi-user.target
		SuccessAction=poweroff-immediate
		FailureAction=poweroff-immediate
		[Service]
		Type=oneshot
		User=root
		OOMPolicy=continue
		TimeoutStopSec=1
		ExecStart=/usr/local/sbin/guest-main
	UNIT
	install -m 755 /dev/stdin "$root/usr/local/sbin/guest-main" <<-'MAIN'
		#!/bin/bash
		mkdir -p /share && mount /dev/vda /share && cd /share || exit
		echo started >/dev/vport*p2
		# A virtio port can be open only once, so the script gets a pipe.
		exec 3> >(cat >/dev/vport*p1); copier=$!
		bash guest.sh >&3 2>&3 3>&-
		echo $? >/dev/vport*p2
		exec 3>&-; timeout 2 tail -s .05 --pid=$copier -f /dev/null
	MAIN
	mkdir "$tmp/guest"
	cp "$root"/boot/vmlinuz-* "$tmp/guest/vmlinuz"
	mke2fs -q -t ext4 -d "$root" "$tmp/guest/root.img" 3G >/dev/null
	mv "$tmp/guest" "$1"
}

linters() {
	bootstrap "$tmp/root" lintian,rpmlint,rpm,rpm2cpio,cpio,zstd,zsh,fish
	mv "$tmp/root" "$1"
}

programs() {
	bootstrap "$tmp/root" chromium,libreoffice-writer-nogui,ffmpeg,python3-pandas,python3-matplotlib,python3-pip,python3-venv,libopenblas0-pthread,fonts-wqy-microhei,git,gcc,libc6-dev,make,golang-go,maven,ghostscript,nodejs,npm,curl,ca-certificates
	micromamba create -qy -p "$tmp/uv" -c conda-forge --override-channels --no-deps uv >&2
	install -t "$tmp/root/usr/local/bin" "$tmp"/uv/bin/uv{,x}
	mv "$tmp/root" "$1"
}

clients() {
	bootstrap "$tmp/root" wget,default-jdk-headless,nodejs,ca-certificates
	npm install --silent --global --prefix "$tmp/root/usr/local" pnpm@10 yarn@1 bun@1 >&2
	npm install --silent --global --prefix "$tmp/berry" @yarnpkg/cli-dist@4 >&2
	install "$tmp/berry/bin/yarn" "$tmp/root/usr/local/bin/yarn4"
	mv "$tmp/root" "$1"
}

# Debian 11's kernel is fetched with an apt state of its own, so the machine's sources do not change.
# The guest also gets the programs of rootfs, because the conformance suite needs Python.
linux510() {
	local apt=(apt-get -qq -o "Dir::State=$tmp/apt" -o "Dir::State::status=$tmp/apt/status" -o "Dir::Cache=$tmp/apt"
		-o "Dir::Etc::SourceList=$tmp/apt/sources" -o Dir::Etc::SourceParts=- -o APT::Sandbox::User=root -o Debug::NoLocking=1)
	mkdir -p "$tmp"/{apt/{lists,archives}/partial,root}
	: >"$tmp/apt/status"
	# shellcheck disable=SC2016
	apt-get indextargets --format 'deb $(REPO_URI) bullseye main' 'Label: Debian' | sed -n 1p >"$tmp/apt/sources"
	{ "${apt[@]}" update && "${apt[@]}" -y --download-only --no-install-recommends install linux-image-cloud-amd64; } >&2
	dpkg-deb -x "$tmp"/apt/archives/linux-image-5.10*.deb "$tmp/kernel"
	cp -r --sparse=always "$("$0" guest)" "$tmp/guest"
	cp "$tmp"/kernel/boot/vmlinuz-* "$tmp/guest/vmlinuz"
	unshare --mount bash -e >&2 <<-INSTALL
		mount -o loop "$tmp/guest/root.img" "$tmp/root"
		cp -a "$tmp"/kernel/lib/modules/* "$tmp/root/usr/lib/modules"
		chroot "$tmp/root" depmod "$(ls "$tmp/kernel/lib/modules")"
		tar -C "$tmp/root" --keep-directory-symlink --skip-old-files -xf "$("$0" rootfs)" ./usr
	INSTALL
	mv "$tmp/guest" "$1"
}

# This machine cannot run the packages' scripts, so the packages are only unpacked, and the few steps that matter follow.
# The image has what the conformance suite needs, and the guest has that and more.
arm64() {
	local root=$tmp/root programs=python3,mawk,procps,curl mirror
	local system=linux-image-cloud-arm64,kmod,systemd-sysv,dbus,passwd,containerd,runc,busybox-static,iproute2,e2fsprogs
	# shellcheck disable=SC2016
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
	for target in "$tmp/image:$programs" "$root:$programs,$system"; do
		local dir=${target%%:*}
		# shellcheck disable=SC2016
		mmdebstrap --quiet --variant=extract --architectures=arm64 --include='?essential' --include="${target#*:}" \
			--setup-hook='for d in bin sbin lib; do mkdir -p "$1/usr/$d"; ln -s "usr/$d" "$1"; done' \
			"$(. /etc/os-release && echo "$VERSION_CODENAME")" "$dir" "$mirror" >&2
		rm -rf "$dir"/usr/share/{doc,locale,man}
		for name in passwd group; do cp "$dir/usr/share/base-passwd/$name.master" "$dir/etc/$name"; done
		cp "$dir/usr/share/base-files/profile" "$dir/etc"
		ln -s mawk "$dir/usr/bin/awk"
		/usr/bin/python3 -m compileall -q -s "$dir" "$dir"/usr/lib/python3.*
	done
	tar -C "$tmp/image" -cf "$root/rootfs.tar" .
	depmod -b "$root" "$(ls "$root/lib/modules")"
	printf 'Package: passwd\nStatus: install ok installed\nVersion: 1\nArchitecture: all\n' >"$root/var/lib/dpkg/status"
	find "$root/usr" -printf '/usr/%P\n' >"$tmp/list" && install -Dm 644 "$tmp/list" "$root/var/lib/dpkg/info/passwd.list"
	echo tester:x:1000:1000::/:/bin/sh >>"$root/etc/passwd"
	echo tester:x:1000: >>"$root/etc/group"
	systemctl --quiet --root="$root" mask getty.target timers.target systemd-firstboot.service
	systemd-machine-id-setup --root="$root" >&2
	for file in etc/{host{s,name},resolv.conf,modules-load.d/guest.conf,systemd/system/guest.service} usr/local/sbin/guest-main; do
		debugfs -R "cat /$file" "$("$0" guest)/root.img" 2>/dev/null | install -D /dev/stdin "$root/$file"
	done
	mkdir "$tmp/guest"
	cp "$root"/boot/vmlinuz-* "$tmp/guest/vmlinuz"
	mke2fs -q -t ext4 -d "$root" "$tmp/guest/root.img" 3G >/dev/null
	mv "$tmp/guest" "$1"
}

debs() {
	tar -xOf "$("$0" rootfs)" ./var/lib/dpkg/status >"$tmp/status"
	mkdir -p "$tmp/debs/partial"
	apt-get install -qqy --download-only --no-install-recommends -o APT::Sandbox::User=root -o Debug::NoLocking=1 \
		-o Dir::State::status="$tmp/status" -o Dir::Cache="$tmp" -o Dir::Cache::archives="$tmp/debs" fontconfig openssh-client >&2
	for deb in "$tmp"/debs/*.deb; do
		sum=$(sha256sum <"$deb" | cut -c1-64)
		dpkg-deb --field "$deb"
		printf 'Filename: %s.deb\nSize: %s\nSHA256: %s\n\n' "$sum" "$(stat -c %s "$deb")" "$sum"
		mv "$deb" "$tmp/debs/$sum.deb"
	done >"$tmp/debs/Packages"
	mv "$tmp/debs" "$1"
}

memory() {
	npm install --silent --ignore-scripts --prefix "$tmp/memory" @modelcontextprotocol/server-memory@2026.8.31 >&2
	mv "$tmp/memory" "$1"
}

conda() {
	micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}" >&2
}

docker() {
	cp -r --sparse=always "$("$0" guest)" "$tmp/guest"
	conda "$tmp/conda" docker-compose
	mkdir "$tmp/root"
	unshare --mount bash -e >&2 <<-INSTALL
		mount -o loop "$tmp/guest/root.img" "$tmp/root" && cd "$tmp/root"
		mount -t proc proc proc && mount --bind /etc/resolv.conf etc/resolv.conf && mount --bind /etc/hosts etc/hosts
		chroot . sh -c 'apt-get -qq update && apt-get -qqy --no-install-recommends install docker.io apparmor openssl' </dev/null >/dev/null
		systemctl --quiet --root=. disable docker.service docker.socket apparmor.service
		install -D "\$(find -L "$tmp/conda" -name docker-compose -type f -print -quit)" usr/libexec/docker/cli-plugins/docker-compose
	INSTALL
	mv "$tmp/guest" "$1"
}

# registry/ has what npm has downloaded, each file under its escaped path.
servers() {
	local official=@modelcontextprotocol/server npm=(env "PATH=$tmp/servers/node/bin:$PATH" npm)
	mkdir -p "$tmp/servers/registry"
	conda "$tmp/servers/node" nodejs=22
	printf '%s\n' "$official"-{memory,filesystem,everything,sequential-thinking}@2026.8.31 \
		"$official"-{system-monitor,budget-allocator}@2.0.3 @eslint/mcp@0.3.13 @allpepper/memory-bank-mcp@0.2.2 \
		@agent-infra/mcp-server-commands@1.2.18 @agent-infra/mcp-server-filesystem@1.2.29 >"$tmp/servers/packages"
	xargs -a "$tmp/servers/packages" -P 4 -I {} "${npm[@]}" install --silent --ignore-scripts --no-audit \
		--no-update-notifier --cache "$tmp/cache" --prefix "$tmp/installed/{}" {} >&2
	python3 - "$tmp/cache/_cacache" "$tmp/servers/registry" "$("${npm[@]}" config get registry)" <<-'COPY'
		import base64, json, pathlib, sys, urllib.parse
		cache, target, registry = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3].rstrip("/") + "/"
		for index in cache.glob("index-v5/*/*/*"):
		    entry = json.loads(index.read_text().split("\t")[-1])
		    kind, digest = entry["integrity"].split()[0].split("-")
		    digest = base64.b64decode(digest).hex()
		    content = (cache / "content-v2" / kind / digest[:2] / digest[2:4] / digest[4:]).read_bytes()
		    path = urllib.parse.unquote(entry["key"].split(registry)[1])
		    if not path.endswith(".tgz"):
		        content = content.replace(registry.encode(), b"https://npm.example.test/")
		    (target / urllib.parse.quote_plus("/" + path)).write_bytes(content)
	COPY
	mv "$tmp/servers" "$1"
}

# root.tar stands in for node:22-trixie-slim, and wheels/ for a Python package index that has uv.
base() {
	mkdir -p "$tmp/base/wheels" "$tmp/wheel/uv-0.data/scripts" "$tmp/wheel/uv-0.dist-info"
	# shellcheck disable=SC2016
	mmdebstrap --quiet --variant=apt --format=directory --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' \
		trixie "$tmp/root" "$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)" >&2
	conda "$tmp/root/usr/local/node" nodejs=22
	ln -s ../node/bin/{node,npm,npx} "$tmp/root/usr/local/bin"
	tar -C "$tmp/root" -cf "$tmp/base/root.tar" .
	conda "$tmp/conda" uv
	cp "$tmp"/conda/bin/{uv,uvx} "$tmp/wheel/uv-0.data/scripts"
	printf 'Metadata-Version: 2.1\nName: uv\nVersion: 0\n' >"$tmp/wheel/uv-0.dist-info/METADATA"
	printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\n' >"$tmp/wheel/uv-0.dist-info/WHEEL"
	: >"$tmp/wheel/uv-0.dist-info/RECORD"
	mkdir "$tmp/base/wheels/uv"
	python3 -m zipfile -c "$tmp/base/wheels/uv/uv-0-py3-none-any.whl" "$tmp"/wheel/*
	echo '<a href="uv-0-py3-none-any.whl">uv</a>' >"$tmp/base/wheels/uv/index.html"
	mv "$tmp/base" "$1"
}

kubernetes() {
	conda "$tmp/conda" etcd kubernetes-{server,node,client}=1.34
	install -D -t "$tmp/kubernetes/bin" "$tmp"/conda/bin/{etcd,kube{-apiserver,-controller-manager,-scheduler,let,ctl}}
	mv "$tmp/kubernetes" "$1"
}

policies() {
	CGO_ENABLED=0 GOBIN=$tmp go install -ldflags '-s -w' sigs.k8s.io/kube-network-policies/cmd@v0.7.0
	mv "$tmp/cmd" "$1"
}

# The images are imported here, because that would take minutes in the emulated VM. runsc is Debian 13's, and is static.
node() {
	local image mirror
	# shellcheck disable=SC2016
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
	image=$(dirname "$(realpath "$0")")/kubernetes/image.sh
	cp -r --sparse=always "$("$0" guest)" "$tmp/guest"
	truncate -s 8G "$tmp/guest/root.img" && resize2fs -f "$tmp/guest/root.img" >&2
	mkdir "$tmp/root"
	unshare --mount --pid --fork bash -e >&2 <<-INSTALL
		mount -o loop "$tmp/guest/root.img" "$tmp/root" && cd "$tmp/root"
		mount -t proc proc proc && mount --bind /etc/resolv.conf etc/resolv.conf && mount --bind /etc/hosts etc/hosts
		chroot . sh -ec 'apt-get -qq update && apt-get -qqy --no-install-recommends install containernetworking-plugins
			echo "deb $mirror trixie main" >/etc/apt/sources.list
			apt-get -qq update && cd /tmp && apt-get -qq download runsc && dpkg-deb -x runsc*.deb runsc && mv runsc/usr/bin/runsc /usr/local/bin' </dev/null >/dev/null
		install -t usr/local/bin "$("$0" kubernetes)/bin/kubelet"
		echo 'disabled_plugins = ["cri"]' >tmp/containerd.toml
		chroot . containerd --config /tmp/containerd.toml --log-level error &
		until [[ -S run/containerd/containerd.sock ]]; do sleep 0.1; done
		tar -cf "$tmp/pause.tar" bin/busybox
		"$image" pause:latest "$tmp/pause.tar" '["/bin/busybox", "sleep", "inf"]' | chroot . ctr -n k8s.io images import -
		"$image" rockchin/langbot-sandbox:latest "$("$0" rootfs)" | chroot . ctr -n k8s.io images import -
		kill \$! && wait
	INSTALL
	mv "$tmp/guest" "$1"
}

[[ $# == 1 && $1 =~ ^(rootfs|guest|linux510|arm64|linters|programs|clients|debs|memory|docker|base|kubernetes|policies|node|servers)$ ]] || { echo "usage: fixtures.sh rootfs|guest|linux510|arm64|linters|programs|clients|debs|memory|docker|base|kubernetes|policies|node|servers" >&2; exit 2; }
# A change to the recipe changes the name, so a stale fixture is never used.
path=$cache/$1-$(declare -f bootstrap "$1" | sha256sum | cut -c1-12)
{ flock 9; [[ -e $path ]] || "$1" "$path"; } 9>"$cache/$1.lock"
echo "$path"
