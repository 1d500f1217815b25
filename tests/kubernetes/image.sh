#!/bin/bash
# image.sh NAME LAYER [ENTRYPOINT]
# Prints an archive for `ctr images import` of an image whose only layer is the tar file LAYER. ENTRYPOINT is a JSON list.
set -euo pipefail
tmp=$(mktemp -d)
trap 'rm -r "$tmp"' EXIT
ln -s "$(realpath "$2")" "$tmp/layer.tar"
printf '{"architecture": "amd64", "os": "linux", "config": {"Entrypoint": %s}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
	"${3:-null}" "$(sha256sum <"$2" | cut -c-64)" >"$tmp/config.json"
printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$1" >"$tmp/manifest.json"
tar -C "$tmp" -ch manifest.json config.json layer.tar
