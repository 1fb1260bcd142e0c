#!/bin/bash
# containerd and a kubelet, run from the folder that has their config and the image. Left to itself a kubelet changes
# the machine's sysctls, firewall and cgroups, so this must be the first process of new mount, pid and cgroup namespaces.
set -e
[ $$ = 1 ]
for folder in /run /var/lib /var/log /sys/fs/cgroup; do mount -t tmpfs none $folder; done
mkdir /run/etc /run/etc-work && mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
mkdir -p /etc/containers /run/cdi
# crun refuses a machine that has both kinds of cgroups.
printf '[engine]\nruntime = "runc"\n' > /etc/containers/containers.conf
. "$(dirname "$0")/cgroups.sh" /sys/fs/cgroup
mount --bind /proc/sys /proc/sys && mount -o remount,bind,ro /proc/sys
mount --bind /dev/null /dev/kmsg
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    file=/run/$(basename ${setting%=*})
    echo ${setting#*=} > $file && mount --bind $file /proc/sys/${setting%=*}
done

containerd --config containerd.toml &
until ctr version > /dev/null 2>&1; do sleep 0.1; done
ctr --namespace k8s.io images import image.tar
while :; do
    kubelet --config kubelet.json --kubeconfig "$1" --hostname-override "$2" --node-ip "$3" "${@:4}" || sleep 0.2
done
