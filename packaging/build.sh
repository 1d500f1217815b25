#!/bin/bash
# build.sh NFPM BINARY ARCH OUT FORMAT...
# Packages a binary into the directory OUT. `make packages` calls it, from the top of the repository.
set -euo pipefail
nfpm=$(realpath "$1") binary=$2 out=$(realpath -m "$4")
export ARCH=$3 MAINTAINER=${MAINTAINER:-langbox maintainers <langbox@example.invalid>}
shift 4

# The version is the latest tag (or 0.0.0) plus the number of commits, so that a later build is an upgrade.
if [[ -z ${PACKAGE_VERSION:-} ]]; then
	tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*' 2>/dev/null || echo v0.0.0)
	PACKAGE_VERSION=$(tr - '~' <<<"${tag#v}")+$(git rev-list --count HEAD 2>/dev/null || echo 0)
fi
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export PACKAGE_VERSION SOURCE_DATE_EPOCH

umask 022
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$out"
cp "$binary" "$stage/langbox"
cp -r --no-preserve=mode packaging docs systemd/units bin/manual daemon/hook/python/sitecustomize.py "$stage"
cd "$stage"
gzip -9n manual/man
for page in docs/*.md; do
	echo "  - {packager: rpm, src: $page, dst: /usr/share/doc/langbox/${page#*/}, type: doc}"
done >>packaging/nfpm.yaml
cat >changelog.yaml <<-LOG
	- semver: $PACKAGE_VERSION-1
	  date: $(date -ud "@$SOURCE_DATE_EPOCH" +%FT%TZ)
	  packager: $MAINTAINER
	  deb: {urgency: medium, distributions: [unstable]}
	  changes: [{note: Built from the repository; its log lists the changes.}]
LOG
for format; do
	"$nfpm" package --config packaging/nfpm.yaml --packager "$format" --target "$out"
done
