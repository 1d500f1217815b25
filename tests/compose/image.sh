#!/bin/bash
# image.sh DIR
# Builds the container image, tries its programs, and writes it to DIR as Docker's data directory, with the name langbox.
# Both a build and `docker load` would take too long in the emulated VM.
set -euo pipefail
out=$(realpath -m "$1")
cd "$(dirname "$0")/../.."
base=$(tests/fixtures.sh base)
buildah() { command buildah --root "$base.buildah" --runroot "$base.buildah/run" --storage-driver overlay "$@"; }
build() { buildah build --isolation chroot --format docker --layers --pull-never "$@"; }

build --tag base --file - "$base" <<-'FILE'
	FROM scratch
	ADD root.tar /
	ENV PATH=/usr/local/go/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
	ENV LANGBOX_PACKAGE_CACHE_MB=0
FILE
build --tag go --file - "$base/wheels" <<-'FILE'
	FROM base
	RUN apt-get -qq update && apt-get -qqy install make >/dev/null
FILE
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p | cut -d/ -f1-3)
build --tag langbox --file packaging/container/Containerfile \
	--build-arg GO_IMAGE=go --build-arg BASE_IMAGE=base --build-arg "GOPROXY=$(go env GOPROXY)" --build-arg "APT_MIRROR=$mirror" \
	--build-arg PIP_INDEX_URL=file:///mnt --build-arg NPM_REGISTRY=http://npm.invalid/ --volume "$base/wheels:/mnt:ro" \
	--volume "$(go env GOROOT):/usr/local/go:ro" --volume "$(go env GOMODCACHE):/root/go/pkg/mod" --volume "$(go env GOCACHE):/root/.cache/go-build" .

# The image becomes one layer of the overlay2 driver. Docker checks only the digest of the configuration.
layer=$(printf %064d 1) link=$(printf %026d 1)
index=$out/image/overlay2
config=$(buildah inspect --type image langbox | jq -c ".Docker | del(.history, .parent) | .rootfs.diff_ids = [\"sha256:$layer\"]")
id=$(printf %s "$config" | sha256sum | cut -c-64)
put() { printf %s "$2" | install -D -m 600 /dev/stdin "$1"; }
put "$index/imagedb/content/sha256/$id" "$config"
put "$index/repositories.json" "{\"Repositories\": {\"langbox\": {\"langbox:latest\": \"sha256:$id\"}}}"
put "$index/layerdb/sha256/$layer/diff" "sha256:$layer"
put "$index/layerdb/sha256/$layer/cache-id" "$layer"
put "$index/layerdb/sha256/$layer/size" 0
put "$out/overlay2/$layer/link" "$link"
mkdir "$out/overlay2/l"
ln -s "../$layer/diff" "$out/overlay2/l/$link"
container=$(buildah from langbox)
trap 'buildah rm "$container" >/dev/null; buildah rmi --prune >/dev/null' EXIT
cp -a "$(buildah mount "$container")" "$out/overlay2/$layer/diff"

# Node and pandas take minutes to start in the VM, so the programs are tried here.
# shellcheck disable=SC2016
unshare --mount --net --pid --fork bash -ec '
	cd "$1" && mount -t proc proc proc && mount -t sysfs -o ro sysfs sys && mount --rbind /dev dev
	mount --mkdir -t tmpfs -o mode=755 tmpfs var/lib/langbox
	pivot_root . mnt && umount --lazy /mnt && exec env -i /usr/bin/langbox run --timeout 10m -- bash -c "$2"
' - "$(buildah mount "$container")" "$(cat tests/compose/programs.sh)"
