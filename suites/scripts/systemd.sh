#!/bin/bash
# Boots a throwaway copy of the Debian in $1, with the folder $2 at the same place inside. This must be the first process
# of new mount, pid, cgroup, network, UTS and IPC namespaces. It starts no unit, and can change no kernel setting.
set -e
[ $$ = 1 ]
mkdir "$2/machine" && mount -t tmpfs none "$2/machine" && cd "$2/machine"
mkdir upper work root
mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work" none root && cd root
rm -r {lib,etc}/systemd/system/*.wants
mkdir -p ".$2" old && mount --bind "$2" ".$2"
mount -t proc none proc && mount --bind proc/sys proc/sys && mount -o remount,bind,ro proc/sys
mount -t sysfs -o ro none sys
mount -t tmpfs -o mode=755 none dev && cp -a /dev/{null,zero,urandom,fd} dev
mount -t tmpfs none sys/fs/cgroup
. "$(dirname "$0")/cgroups.sh" sys/fs/cgroup
pivot_root . old && umount --lazy /old
container=other exec /lib/systemd/systemd --unit=multi-user.target
