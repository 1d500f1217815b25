#!/bin/sh
# Docker mounts the container's cgroups read-only. `bind` changes only this container's mounts.
# If a step fails, mount or mknod says so, and langbox reports the limits that it cannot enforce.
findmnt --list --noheadings --types cgroup,cgroup2 --options ro --output TARGET | xargs -rn1 mount -o remount,bind,rw
# Scratch space on disk needs loop devices. Unlike `devices` in Compose, this also starts on a host that has none.
[ -e /dev/loop-control ] || mknod -m 600 /dev/loop-control c 10 237
# Docker fills the volume that LangBot shares only once, so an upgrade must replace the hook there.
langbox langbot hook >/hook/new && mv /hook/new /hook/sitecustomize.py
exec langbox "$@"
