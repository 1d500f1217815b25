#!/bin/bash
# Runs as root inside the VM, in a copy of the kit.
set -euo pipefail
[[ ! -d lib ]] || { cp -n lib/* /usr/lib/x86_64-linux-gnu/ || true; ldconfig; }

mkdir -p /tmp/image/usr/bin
cp /bin/busybox /tmp/image/usr/bin/
ln -s usr/bin /tmp/image/bin
chroot /tmp/image /usr/bin/busybox --install -s /usr/bin
tar -C /tmp/image -cf rootfs.tar .

systemctl start user@1000.service
export LANGBOX_TEST_KIT=$PWD PATH=$PWD:$PATH
pattern=$(cat pattern) status=0
LANGBOX_TEST_SEALED=1 unshare --mount --net ./tests -test.v -test.run "$pattern" -test.skip '^TestPackaged$' || status=1

# The packaged service is in the machine's own namespaces, and its test changes the machine, so it comes last.
if [[ $(./tests -test.list "${pattern%%/*}") == *TestPackaged* ]]; then
	./tests -test.v -test.run "^TestPackaged$/$(cut -s -d/ -f2- pattern)" || status=1
fi
exit $status
