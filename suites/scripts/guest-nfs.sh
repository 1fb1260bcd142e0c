#!/bin/busybox sh
# The first process of the guest in test_nfs.py: a home on the kernel's own NFS server and client.
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir -p -m 1777 /dev/shm; chmod 1777 /tmp; mkdir -p /export /home /var/lib/nfs/v4recovery
echo "u1:x:1000:1000::/home/u1:/bin/sh" > /etc/passwd
echo "u1:x:1000:" > /etc/group
ip link set lo up
depmod; modprobe nfsd; modprobe nfsv4
mount -t tmpfs none /export; mkdir /export/u1; chown u1 /export/u1

# This is what mountd would tell the kernel. 9222 is root_squash, insecure, no_subtree_check and an fsid.
mount -t nfsd none /proc/fs/nfsd
cd /proc/net/rpc
echo "nfsd 127.0.0.1 2147483647 local" > auth.unix.ip/channel
echo "local /export 2147483647 9222 65534 65534 0" > nfsd.export/channel
echo 'local 1 \x00000000 2147483647 /export' > nfsd.fh/channel
cd /proc/fs/nfsd
echo "-3 +4" > versions; echo "tcp 2049" > portlist; echo 10 > nfsv4gracetime; echo 4 > threads; echo Y > v4_end_grace
mount -t nfs4 -o vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1 127.0.0.1:/ /home

say() { name=$1; shift; echo "@$name $("$@" 2>&1 | tr '\n' ' ')"; }
yard() { su u1 -c 'cd && LD_LIBRARY_PATH=/tmp/node exec gpuyard "$@"' -- gpuyard "$@"; }
standin /tmp/node --gpus 2; chmod -R a+rwX /tmp/node
hostname one
say mounted grep /home /proc/mounts
yard submit --each n=1..6 -- sh -c 'testjob >/dev/null; echo {n} | tee -a ran'
say sweep yard wait --group sweep-1
say run yard run -- echo foreground

# A job outlives a killed daemon, and the next one knows from its locked record that it runs.
job=$(yard submit -- sh -c 'echo before; until [ -e go ]; do usleep 100000; done; echo after | tee -a ran; exit 7')
until [ -n "$(yard logs "$job")" ]; do usleep 100000; done
killall -9 gpuyard-watch gpuyard-daemon
say survivor yard show "$job" --json

# Another server with the same home has a queue of its own.
(unshare -u sh -c 'hostname two; exec su u1 -c "cd && gpuyard submit -- true && gpuyard wait 1 && gpuyard daemon stop"') > /tmp/other 2>&1
say other cat /tmp/other

su u1 -c 'touch ~/go'
yard wait "$job"
yard daemon stop
say ended yard show "$job" --json
say log yard logs "$job"
say ran sort /export/u1/ran
# An emulated machine can be too slow for the spawner, which the daemon then does without.
say complaints sh -c 'grep -hE "WARN|ERROR" /export/u1/.local/state/gpuyard/hosts/*/daemon.log | grep -v spawner'
reboot -f
