#!/bin/busybox sh
# The first process of the guest in test_cgroups.py. The kernel's command line sets $version.
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
chmod 1777 /tmp
echo "u1:x:1000:1000::/tmp:/bin/sh" > /etc/passwd
echo "u1:x:1000:" > /etc/group
echo "root:x:0:0::/tmp:/bin/sh" >> /etc/passwd
cd /sys/fs/cgroup

# The daemon's user gets a cgroup of their own, as from systemd's Delegate=yes. Another stands for a container.
if [ "$version" = 2 ]; then
    mount -t cgroup2 none .; cd "$PWD"
    echo "+memory +cpu" > cgroup.subtree_control
    units=unit; mkdir unit box
    echo 200M > box/memory.max; echo "50000 100000" > box/cpu.max
    boxes=box
else
    mount -t tmpfs none .; cd "$PWD"
    for controllers in memory cpu,cpuacct; do
        mkdir $controllers; mount -t cgroup -o $controllers none $controllers
        mkdir $controllers/unit $controllers/box
    done
    echo 200M > memory/box/memory.limit_in_bytes; echo 50000 > cpu,cpuacct/box/cpu.cfs_quota_us
    units="memory/unit cpu,cpuacct/unit"; boxes="memory/box cpu,cpuacct/box"
fi
chown -R u1 $units
inside() { for group in $1; do echo 0 > /sys/fs/cgroup/$group/cgroup.procs; done; shift; exec "$@"; }
(inside "$units" su u1 -c 'exec gpuyard daemon run') &

say() { name=$1; shift; echo "@$name $("$@" 2>&1 | tr '\n' ' ')"; }
yard() { su u1 -c 'exec gpuyard "$@"' -- gpuyard "$@"; }
finished() { job=$(yard submit "$@" 2>/dev/null); yard wait "$job" 2>/dev/null; yard show "$job" --json; }
hog='tail /dev/zero'
cd /tmp
until yard daemon status > /dev/null; do usleep 100000; done

finished -- cat /proc/self/cgroup > /dev/null
say membership yard logs 1
say throttled finished --cpus 0.2 --time 5s -- sh -c 'while :; do :; done'
say over_limit finished --ram 40M -- $hog
say kernel_log sh -c 'dmesg | grep -c "Memory cgroup out of memory"'
say host_full finished -- $hog

# It leaves its session, its parent and its environment, and then its shim is killed. Only the cgroup still knows it.
job=$(yard submit -- sh -c '(setsid env -i sleep 12345 &); sleep 600' 2>/dev/null)
fugitive() { ps -o args | grep '^sleep 12345'; }
until fugitive > /dev/null; do usleep 100000; done
killall -9 gpuyard-shim
yard cancel "$job"
say escaped fugitive

say nested finished --ram 100M -- env GPUYARD_HOME=/tmp/inner gpuyard ps
say nested_daemon su u1 -c 'GPUYARD_HOME=/tmp/inner gpuyard daemon status --json'
say left_over find /sys/fs/cgroup -name 'gpuyard-job-*'

# Outside the delegated cgroup, this user may make none.
plain() { su u1 -c 'GPUYARD_HOME=/tmp/plain exec gpuyard run "$@"' -- gpuyard "$@"; }
say plain_over_limit plain --ram 20M -- $hog
say plain_host_full plain -- $hog

boxed() { (inside "$boxes" env GPUYARD_HOME=/tmp/boxed "$@"); }
say box_metrics boxed sh -c 'while :; do :; done & gpuyard metrics --json --interval 3s; kill $!'
say box_refusal boxed gpuyard run --ram 300M -- true
[ "$version" = 2 ] || reboot -f

# The system service, where systemd would put it, with two stand-in GPUs whose files are harmless devices.
mknod -m 666 /dev/nvidiactl c 1 3; mknod -m 666 /dev/nvidia0 c 1 7; mknod -m 666 /dev/nvidia1 c 1 8
standin /tmp/node --gpus 2
export LD_LIBRARY_PATH=/tmp/node STANDIN_DEVICE_FILES=/dev
mkdir /sys/fs/cgroup/gpuyard.service
serve() {
    (inside gpuyard.service gpuyard daemon run --system) &
    service=$!
    until gpuyard daemon status --json | grep -q '"system": true'; do usleep 100000; done
}
serve
say gpu_1 grep -m 2 uuid /tmp/node/node.json
say fenced yard run --pin 1 -- sh -c 'echo $CUDA_VISIBLE_DEVICES; env -u CUDA_VISIBLE_DEVICES testjob; : < /dev/nvidia0; true < /dev/nvidia1'
say service_over_limit finished --ram 40M -- $hog

stubborn='for door in /sys/fs/cgroup/cgroup.procs /sys/fs/cgroup/unit/cgroup.procs; do echo $$ > $door; done
    cat /proc/self/cgroup; kill -STOP $PPID; trap "" TERM; setsid sleep 12345 & sleep 600'
job=$(yard submit --gpus 2 --cpus 0.5 --grace 1s -- sh -c "$stubborn")
until fugitive > /dev/null; do usleep 100000; done
cd /sys/fs/cgroup/gpuyard-jobs/gpuyard-job-$job-*
until [ "$(cat cpu.weight)" != 100 ]; do usleep 100000; done
say service_limits cat cpu.weight cpu.max
say service_members sh -c 'for pid in $(cat cgroup.procs); do cat /proc/$pid/comm; done | sort -u'
cd /tmp
kill $service; wait $service
serve
say survivor fugitive
yard cancel "$job"
say service_escaped fugitive

# Driver 615 limits a guarded job's cgroup too. Setting the path goes around the guard.
mkdir -m 1777 /dev/shm; mkdir /etc/gpuyard; echo 'jobs.guard = "always"' > /etc/gpuyard/config.toml
sed -i 's/"driver_version": *"[^"]*"/"driver_version": "615.10"/' /tmp/node/node.json
kill $service; wait $service
serve
yard submit --pin 0 --mem 40G -- sleep 600 > /tmp/neighbour
say around_guard finished --pin 0 --mem 10G -- env LD_LIBRARY_PATH=/tmp/node testjob --alloc 20G
say within_limit finished --pin 0 --mem 10G -- env LD_LIBRARY_PATH=/tmp/node testjob --alloc 9G
say grown finished --pin 0 --mem 10G -- testjob --alloc 20G
say driver_limit yard run --pin 0 --mem 10G -- sh -c 'echo $GPUYARD_MEM_DRIVER_BYTES'
sed -i 's/"driver_version": *"[^"]*"/"driver_version": "580.10"/' /tmp/node/node.json
say refused_limit yard run --pin 0 --mem 10G -- sh -c 'echo "[$GPUYARD_MEM_DRIVER_BYTES]"; testjob --alloc 20G'
yard cancel $(cat /tmp/neighbour)
finished -- true > /dev/null

# The file that only CUDA needs has the number of a harmless device.
mknod -m 666 /dev/nvidia-uvm c 1 9; mkdir /sys/fs/cgroup/user.slice
opens='true < /dev/nvidia-uvm && echo uvm; true < /dev/nvidiactl && echo gpu'
login() { (inside user.slice su u1 -c 'exec "$@"' -- sh "$@"); }
say login_before login sh -c "$opens"
echo 'service.jobs_only = true' > /etc/gpuyard/config.toml; yard ps > /dev/null 2>&1
say login login sh -c "$opens"
say roots_login inside user.slice sh -c "$opens"
say logins_run login gpuyard run -- sh -c "$opens"
say logins_submit login sh -c 'gpuyard logs -f $(gpuyard submit -- sh -c "$0") 2>/dev/null' "$opens"
gpuyard daemon stop
say login_after login sh -c "$opens"
say service_left_over find /sys/fs/cgroup/gpuyard-jobs -name "gpuyard-job-$job-*"
reboot -f
