use gpuyard_core::metrics::{Cpu, HostCounters};
use gpuyard_core::units::Bytes;

const MACHINE: [(&str, &str); 4] = [
    ("proc/stat", "cpu  10 1 5 70 10 1 1 2 7 0\ncpu0 0\ncpu1 0\ncpu2 0\ncpu3 0\nintr 9\n"),
    ("proc/meminfo", "MemTotal:  8388608 kB\nMemFree: 1 kB\nMemAvailable:  6291456 kB\n"),
    ("proc/vmstat", "pgalloc_dma 1\npgalloc_normal 9\npgfree 4\noom_kill 3\n"),
    ("proc/pressure/memory", "some avg10=12.50 avg60=0.00 avg300=0.00 total=1\nfull avg10=1.00\n"),
];

fn read(files: &[(&str, &str)]) -> HostCounters {
    super::Counters::under(crate::files::tree(files).path()).read()
}

#[test]
fn what_is_missing_or_garbled_is_absent() {
    assert_eq!(
        read(&[("proc/stat", "cpu x"), ("proc/meminfo", "MemTotal:"), ("proc/net/dev", "a: b")]),
        HostCounters::default()
    );
}

#[test]
fn a_machine_without_limits_is_read_whole() {
    let half_scattered = format!("Node 0, zone Normal 1024{} 1", " 0".repeat(9));
    let counters = read(&[&MACHINE[..], &[("proc/buddyinfo", &half_scattered)]].concat());
    assert_eq!(counters.cpu, Some(Cpu::Machine { busy: 20, total: 100 }));
    let memory = counters.memory.unwrap();
    assert_eq!(
        (memory.used, memory.stalled, memory.scattered, memory.oom_kills),
        (Bytes::gib(2), Some(0.125), Some(0.5), Some(3))
    );
    assert_eq!(memory.turnover, Some((Bytes(10 * procfs::page_size()), Bytes(4 * procfs::page_size()))));
}

#[test]
fn a_cgroups_limits_count_in_either_version() {
    let version_2 = [
        ("proc/self/cgroup", "0::/pod/app\n"),
        ("proc/self/mountinfo", "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"),
        ("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n"),
        ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
        ("sys/fs/cgroup/pod/cpu.max", "150000 100000\n"),
        ("sys/fs/cgroup/pod/cpuset.cpus.effective", "0-1,3\n"),
        ("sys/fs/cgroup/pod/cpu.stat", "usage_usec 77\n"),
        ("sys/fs/cgroup/pod/memory.max", "1000\n"),
        ("sys/fs/cgroup/pod/memory.current", "700\n"),
        ("sys/fs/cgroup/pod/memory.stat", "inactive_file 200\n"),
        ("sys/fs/cgroup/pod/memory.events", "oom 5\noom_kill 1\n"),
    ];
    let version_1 = [
        ("proc/self/cgroup", "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n"),
        (
            "proc/self/mountinfo",
            "1 0 0:1 /docker/a /c rw - cgroup cgroup rw,cpu,cpuacct\n2 0 0:2 /docker/a /m rw - cgroup cgroup rw,memory\n",
        ),
        ("c/cpu.cfs_quota_us", "150000\n"),
        ("c/cpu.cfs_period_us", "100000\n"),
        ("c/cpuacct.usage", "77000\n"),
        ("m/memory.limit_in_bytes", "1000\n"),
        ("m/memory.usage_in_bytes", "700\n"),
        ("m/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"),
        ("m/memory.oom_control", "oom_kill_disable 0\noom_kill 1\n"),
    ];
    for files in [&version_2[..], &version_1] {
        let counters = read(&[&MACHINE[..], files].concat());
        assert_eq!(counters.cpu, Some(Cpu::Limited { used_us: 77, cpus: 1.5 }));
        let memory = counters.memory.unwrap();
        assert_eq!(
            (memory.total, memory.used, memory.oom_kills, memory.stalled),
            (Bytes(1000), Bytes(500), Some(1), None)
        );
    }
}

#[test]
fn nothing_is_counted_twice() {
    let interfaces = ["lo", "eth0", "bond0", "ib0", "veth0", "veth1"]
        .map(|name| format!(" {name}: 1 0 0 0 0 0 0 0 2 0\n"))
        .concat();
    let disks = ["nvme0n1", "nvme0n1p1", "dm-0"].map(|name| format!("8 0 {name} 9 9 1 9 9 9 2 9\n")).concat();
    let mut files = vec![
        ("proc/net/dev", interfaces.as_str()),
        ("sys/class/net/eth0/device", ""),
        ("sys/class/net/bond0/lower_eth0", ""),
        ("sys/class/net/ib0/device", ""),
        ("sys/class/net/ib0/type", "32\n"),
        ("sys/class/net/veth0/ifindex", "7"),
        ("sys/class/net/veth0/iflink", "8"),
        ("sys/class/net/veth1/ifindex", "8"),
        ("sys/class/net/veth1/iflink", "7"),
        ("sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data", "10"),
        ("sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data", "15"),
        ("proc/diskstats", &disks),
        ("sys/block/nvme0n1/device", ""),
        ("sys/block/dm-0/hidden", "0\n"),
        ("sys/class/hwmon/hwmon0/temp1_input", "61500\n"),
        ("sys/class/hwmon/hwmon0/temp1_crit", "100000\n"),
        ("sys/class/hwmon/hwmon1/temp2_input", "127000\n"),
    ];
    let zones = [
        ("intel-rapl:0", "package-0"),
        ("intel-rapl:0:0", "core"),
        ("intel-rapl:0:1", "dram\n"),
        ("intel-rapl-mmio:0", "package-0"),
    ];
    let zones = zones.map(|(zone, name)| {
        [("name", name), ("energy_uj", "5"), ("max_energy_range_uj", "9")]
            .map(|(file, text)| (format!("sys/class/powercap/{zone}/{file}"), text))
    });
    files.extend(zones.iter().flatten().map(|(path, text)| (path.as_str(), *text)));
    let counters = read(&files);
    assert_eq!(counters.physical_network, [("eth0".to_owned(), 3), ("mlx5_0/1".to_owned(), 100)].into());
    assert_eq!(
        (counters.virtual_network, counters.disks),
        ([("veth0".to_owned(), 3)].into(), [("nvme0n1".to_owned(), 1536)].into())
    );
    assert_eq!(counters.energy.keys().collect::<Vec<_>>(), ["intel-rapl:0", "intel-rapl:0:1"]);
    assert_eq!(counters.hottest_celsius, Some(61.5));
}

#[test]
fn a_multipath_nvme_disk_is_counted_by_its_paths() {
    let root = crate::files::tree(&[
        ("proc/diskstats", "0 0 nvme0c0n1 9 9 1 9 9 9 2 9\n259 1 nvme0n1 0 0 0 0 0 0 0 0\n"),
        ("sys/devices/nvme0/state", ""),
        ("sys/devices/nvme-subsys0/iopolicy", ""),
        ("sys/block/nvme0c0n1/hidden", "1\n"),
        ("sys/block/nvme0n1/hidden", "0\n"),
    ]);
    for (disk, device) in [("nvme0c0n1", "nvme0"), ("nvme0n1", "nvme-subsys0")] {
        let link = root.path().join(format!("sys/block/{disk}/device"));
        std::os::unix::fs::symlink(format!("../../devices/{device}"), link).unwrap();
    }
    assert_eq!(super::Counters::under(root.path()).read().disks, [("nvme0c0n1".to_owned(), 1536)].into());
}

#[test]
fn a_cpu_limit_is_never_set_against_another_cgroups_use() {
    let counters = |accounted: &str| {
        let membership = format!("3:cpuset:/slurm/job_1\n2:cpuacct:/{accounted}\n");
        let usage = format!("a/{accounted}/cpuacct.usage");
        let files = [
            ("proc/self/cgroup", membership.as_str()),
            (
                "proc/self/mountinfo",
                "1 0 0:1 / /a rw - cgroup cgroup rw,cpuacct\n2 0 0:2 / /s rw - cgroup cgroup rw,cpuset\n",
            ),
            ("s/slurm/job_1/cpuset.effective_cpus", "0-1\n"),
            (&usage, "77000\n"),
        ];
        read(&[&MACHINE[..], &files].concat())
    };
    assert_eq!(counters("slurm/job_1").cpu, Some(Cpu::Limited { used_us: 77, cpus: 2.0 }));
    assert_eq!(counters("system.slice/slurmd.service").cpu, Some(Cpu::Machine { busy: 20, total: 100 }));
}
