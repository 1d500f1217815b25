#!/bin/sh
# The steps that the deb scripts and the rpm scripts share.
set -e
profile=/etc/apparmor.d/langbox

case $1 in
configure)
	if command -v systemd-sysusers >/dev/null; then
		systemd-sysusers langbox.conf
	else
		getent group langbox >/dev/null || groupadd --system langbox
	fi
	# The file may hold a proxy password. An upgrade keeps its old mode, and may leave a copy beside it.
	for file in /etc/langbox/config.yaml*; do
		[ ! -f "$file" ] || chmod o= "$file" || true
	done
	# AppArmor before 4.0 does not need the profile, and cannot parse it.
	if [ -e /etc/apparmor.d/abi/4.0 ]; then
		install -m 644 /usr/share/langbox/apparmor $profile
		if aa-enabled --quiet 2>/dev/null; then
			apparmor_parser --replace --skip-cache $profile || true
		fi
	fi
	;;
remove)
	# No new daemon will take over the sessions that are still running.
	[ ! -d /var/lib/langbox/runs ] || langbox --state-dir /var/lib/langbox sweep || true
	if [ -e $profile ]; then
		apparmor_parser --remove $profile 2>/dev/null || true
		rm $profile
	fi
	;;
esac
