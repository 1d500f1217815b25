#!/bin/bash
# Installs the Debian packages that the tests need, if any is missing, E2B's own client, and uv.
# Arguments name more packages.
set -euo pipefail
packages=(
	containerd runc docker-registry mmdebstrap qemu-system-x86 e2fsprogs systemd rpm tzdata
	bash-completion iproute2 gcc libc6-dev curl ca-certificates openssl python3 python3-pip python3-venv python3-requests python3-httpx git pipx wget "$@"
)
[[ -x /usr/bin/node ]] || packages+=(nodejs)
command -v npm >/dev/null || packages+=(npm)
missing=()
for package in "${packages[@]}"; do
	[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
# The fixtures are built from apt's lists, so those are needed either way.
if ((${#missing[@]})) || [[ -z $(apt-get indextargets 'Created-By: Packages') ]]; then
	apt-get update -q
fi
if ((${#missing[@]})); then
	DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
fi

pinned=$(dirname "$0")/e2e/testdata/e2b
cache=${LANGBOX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/langbox-tests}
client=$cache/e2b-client
if ! cmp -s "$pinned/package-lock.json" "$client/installed.json"; then
	mkdir -p "$client"
	cp "$pinned"/package{,-lock}.json "$client"
	npm ci --prefix "$client" --ignore-scripts --no-audit --no-fund
	cp "$client"/{package-lock,installed}.json
fi

# Debian 12 has no uv. Without either source, the tests that need uv are skipped.
if [[ ! -e $cache/uv/bin/uvx ]]; then
	if uv=$(command -v uv); then
		install -D -t "$cache/uv/bin" "$uv" "${uv}x"
	elif command -v micromamba >/dev/null; then
		micromamba create --quiet --yes --prefix "$cache/uv" --channel conda-forge uv
	fi
fi
