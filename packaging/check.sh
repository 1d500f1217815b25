#!/bin/bash
# Checks the packages in dist/ with lintian and rpmlint, and the completions with their shells.
# The tools run in a separate Debian root, so nothing is installed on this machine. This script needs root.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$(tests/fixtures.sh linters)

# shellcheck disable=SC2016
unshare --mount --net sh -ec '
	mount -t tmpfs none "$1/tmp"
	mount --rbind /dev "$1/dev"
	cp dist/*.deb dist/*.rpm bin/langbox bin/manual/* packaging/rpm/rpmlint.toml "$1/tmp"
	exec chroot "$1" env -i -C /tmp PATH=/usr/bin:/tmp HOME=/tmp LANG=C.UTF-8 bash -es' sh "$root" <<-'CHECKS'
	zsh -n zsh
	[[ $(fish -c 'source fish; complete -C "langbox langbot unin"' </dev/null) == uninstall* ]]
	lintian --allow-root --fail-on error ./*.deb </dev/null &
	rpmlint --config rpmlint.toml ./*.rpm </dev/null
	wait $!
CHECKS
