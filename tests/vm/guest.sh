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
LANGBOX_TEST_KIT=$PWD LANGBOX_TEST_SEALED=1 PATH=$PWD:$PATH unshare --mount --net ./tests -test.v -test.run "$(cat pattern)"
