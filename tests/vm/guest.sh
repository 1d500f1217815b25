#!/bin/bash
# Runs as root inside the VM, in a copy of the kit.
set -euo pipefail
[[ ! -d lib ]] || { cp -n lib/* /usr/lib/x86_64-linux-gnu/ || true; ldconfig; }

mkdir -p /tmp/image/usr/bin
cp /bin/busybox /tmp/image/usr/bin/
ln -s usr/bin /tmp/image/bin
chroot /tmp/image /usr/bin/busybox --install -s /usr/bin
if [[ -e /rootfs.tar ]]; then ln -s /rootfs.tar .; else tar -C /tmp/image -cf rootfs.tar .; fi

[[ ! -e /etc/pam.d/common-session ]] || systemctl start user@1000.service # the arm64 guest has no logins
[[ ! -s rounds ]] || export LANGBOX_TEST_ROUNDS=$(<rounds)
export LANGBOX_TEST_IN_VM=1 LANGBOX_TEST_KIT=$PWD PATH=$PWD:$PATH
# By default: the tests made for the VM, and the others that need no Python and take a path of their own on cgroup v2.
pattern=$(cat pattern) status=0
: "${pattern:=TestGuest|TestPackaged|TestAKilledDaemon|TestLimitsThatCannotHold|TestLocalNever}"
names=${pattern%%/*}
selected=
for suite in *.test; do
	own=$("./$suite" -test.list "$names")
	[[ $own ]] || continue
	selected+=$own$'\n'
	LANGBOX_TEST_SEALED=1 unshare --mount --net "./$suite" -test.v -test.run "$pattern" -test.skip '^TestPackaged$' \
		-test.bench "$pattern" -test.benchtime 16x || status=1
done
for name in ${names//|/ }; do
	grep -qE "$name" <<<"$selected" || { echo "FAIL: no test matches $name"; status=1; }
done

# The packaged service is in the machine's own namespaces, and its test changes the machine, so it comes last.
if [[ $selected == *TestPackaged* ]]; then
	./vm.test -test.v -test.run "^TestPackaged$/$(cut -s -d/ -f2- pattern)" || status=1
fi
exit $status
