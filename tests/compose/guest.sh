#!/bin/bash
# Runs as root inside the VM, in a copy of the kit.
set -euo pipefail
export LANGBOX_TEST_IN_VM=1 LANGBOX_TEST_KIT=$PWD
if [[ -e reboot ]]; then
	systemctl start docker
	exec ./vm.test -test.v -test.run '^TestComposeAfterAReboot$'
fi

# The paths and the sudo of the manual's commands.
mkdir -p /path/to/LangBot/docker /path/to/langbox/packaging
cp docker-compose.yaml /path/to/LangBot/docker
cp -r container /path/to/langbox/packaging
ln -s /usr/bin/env /usr/local/bin/sudo

echo "{\"data-root\": \"$PWD/docker\"}" | install -D /dev/stdin /etc/docker/daemon.json
systemctl start docker
[[ -s pattern ]] || ./vm.test -test.v -test.run '^TestRealDocker$'
./vm.test -test.v -test.run "^TestCompose$/($(cat pattern))"
if [[ -e reboot ]]; then
	sync
	systemctl reboot --force --force
fi
