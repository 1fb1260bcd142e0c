# Mounts at $1 each hierarchy that this process is in, as its cgroup namespace shows it.
controllers=$(cut -d: -f2 /proc/self/cgroup)
if [ -z "$controllers" ]; then
    mount -t cgroup2 none "$1"
    mkdir "$1/init" && echo $$ > "$1/init/cgroup.procs"
fi
for list in $controllers; do
    folder=$1/${list#name=}
    mkdir "$folder" && mount -t cgroup -o "${list/name=/none,name=}" none "$folder"
done
