#!/bin/sh
# What the deb's scripts and the rpm's have in common.
set -e
profile=/etc/apparmor.d/langbox

case $1 in
configure)
	if command -v systemd-sysusers >/dev/null; then
		systemd-sysusers langbox.conf
	else
		getent group langbox >/dev/null || groupadd --system langbox
	fi
	# An AppArmor before 4.0 has no need of the profile, and would fail on it.
	if [ -e /etc/apparmor.d/abi/4.0 ]; then
		install -m 644 /usr/share/langbox/apparmor $profile
		if aa-enabled --quiet 2>/dev/null; then
			apparmor_parser --replace --skip-cache $profile || true
		fi
	fi
	;;
remove)
	# No daemon will come for the sessions that the last one has left.
	[ ! -d /var/lib/langbox/runs ] || langbox --state-dir /var/lib/langbox sweep || true
	if [ -e $profile ]; then
		apparmor_parser --remove $profile 2>/dev/null || true
		rm $profile
	fi
	;;
esac
