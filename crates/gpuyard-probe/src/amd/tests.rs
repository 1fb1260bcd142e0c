//! On trees laid out as `kfd_topology.c`, `kfd_process.c` and the amdgpu manual have them.

use std::fs;

use super::*;
use crate::Gpus;

const GIB: u64 = 1 << 30;

struct Machine(tempfile::TempDir);

impl Machine {
    fn new() -> Self {
        Self(crate::files::tree(&[
            ("sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 64\nsimd_count 0\n"),
            ("sys/class/kfd/kfd/proc/.keep", ""),
        ]))
    }

    fn write(&self, path: &str, value: impl ToString) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, value.to_string() + "\n").unwrap();
    }

    fn node(&self, node: u64, file: &str, value: impl ToString) {
        self.write(&format!("sys/class/kfd/kfd/topology/nodes/{node}/{file}"), value);
    }

    fn card(&self, node: u64, file: &str, value: impl ToString) {
        self.write(&format!("sys/class/drm/renderD{}/device/{file}", 128 + node), value);
    }

    fn add_node(&self, node: u64, location: u64, unique_id: u64) {
        let fixed = "cpu_cores_count 0\nsimd_count 416\nsimd_per_cu 4\ngfx_target_version 90010\nmax_engine_clk_fcompute 1700";
        let minor = 128 + node;
        self.node(
            node,
            "properties",
            format!(
                "{fixed}\nlocation_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id {unique_id}"
            ),
        );
        self.node(node, "gpu_id", 1000 + node);
    }

    fn add_card(&self, node: u64, gib: u64) {
        self.add_node(node, node << 8, 0xabc0 + node);
        self.card(node, "mem_info_vram_total", gib * GIB);
        self.card(node, "mem_info_vram_used", 0);
    }

    fn reader(&self) -> impl FnMut() -> Vec<Device> + use<> {
        let (mut amd, mut gpus) = (Amd::open(self.0.path()).unwrap(), Gpus::default());
        move || gpus.read_from(&mut amd, Depth::Sensors).unwrap().devices
    }
}

#[test]
fn cards_are_read_in_rocms_order_and_what_one_lacks_is_absent() {
    let machine = Machine::new();
    for node in [2, 10] {
        machine.add_card(node, 64);
    }
    let files = [
        ("product_name", "AMD Instinct MI210"),
        ("mem_info_vram_used", "10737418240"),
        ("gpu_busy_percent", "73"),
        ("numa_node", "1"),
        ("local_cpulist", "4-5,9"),
        ("hwmon/hwmon3/temp2_input", "61000"),
        ("hwmon/hwmon3/power1_input", "212000000"),
        ("hwmon/hwmon3/freq1_input", "1700000000"),
        ("ras/umc_err_count", "ue: 0\nce: 7"),
    ];
    for (file, value) in files {
        machine.card(2, file, value);
    }
    machine.card(10, "numa_node", -1);
    machine.node(2, "io_links/0/properties", "type 2\nnode_from 2\nnode_to 0");
    machine.node(2, "io_links/1/properties", "type 11\nnode_from 2\nnode_to 10");
    machine.write("sys/class/kfd/kfd/proc/77/vram_1002", 9 * GIB);
    machine.write("sys/class/kfd/kfd/proc/77/vram_1010", 0);

    let [full, bare] = &machine.reader()()[..] else { panic!() };
    let identity = |gpu: &Device| [&gpu.uuid, &gpu.name, &gpu.bus_id].map(|text| text.clone().unwrap());
    assert_eq!(identity(full), ["GPU-000000000000abc2", "AMD Instinct MI210", "00000000:02:00.0"]);
    assert_eq!(identity(bare), ["GPU-000000000000abca", "AMD gfx90a", "00000000:0A:00.0"]);
    assert_eq!((full.memory.unwrap().free, full.utilization_percent), (Bytes::gib(54), Some(73)));
    assert_eq!(
        (full.numa_node, full.cpus.clone(), full.core_mhz),
        (Some(1), Some(vec![4, 5, 9]), Some(6656 * 1700))
    );
    let sensors = &full.sensors;
    assert_eq!((sensors.temperature_celsius, sensors.power_watts), (Some(61.0), Some(212.0)));
    assert_eq!((sensors.core_clock_mhz, sensors.ecc_corrected), (Some(1700), Some(7)));
    assert_eq!((full.links[0].peer, full.links[0].nvlinks), (1, Some(1)));
    let held = |gpu: &Device| {
        gpu.processes.iter().flatten().map(|it| (it.pid, it.memory.unwrap())).collect::<Vec<_>>()
    };
    assert_eq!((held(full), held(bare)), (vec![(77, Bytes::gib(9))], vec![]));
    assert_eq!((bare.utilization_percent, bare.numa_node, &bare.sensors), (None, None, &Default::default()));
}

#[test]
fn a_card_that_fails_goes_or_is_closed_gets_no_jobs() {
    let machine = Machine::new();
    for node in 1..=4 {
        machine.add_card(node, 64);
    }
    for file in ["kfd", "dri/renderD129", "dri/renderD130", "dri/renderD131"].iter() {
        machine.write(&format!("dev/{file}"), "");
    }
    let mut read = machine.reader();
    machine.card(2, "ras/umc_err_count", "ue: 1\nce: 0");
    read();
    machine.card(2, "ras/umc_err_count", "Query currently inaccessible");
    fs::remove_dir_all(machine.0.path().join("sys/class/drm/renderD131")).unwrap();
    let health: Vec<_> = read().into_iter().map(|gpu| gpu.health).collect();
    assert!(
        matches!(health[..], [Health::Healthy, Health::Faulty(_), Health::Lost(_), Health::Forbidden]),
        "{health:?}"
    );
}

#[test]
fn impossible_figures_are_absent_and_no_fault() {
    let machine = Machine::new();
    machine.add_card(1, 64);
    let files = [
        ("mem_info_vram_used", "18446744073709547520"),
        ("gpu_busy_percent", "65535"),
        ("hwmon/hwmon0/temp1_input", "511000"),
        ("hwmon/hwmon0/temp3_input", "-273000"),
        ("hwmon/hwmon0/power1_average", "65535000000"),
        ("hwmon/hwmon0/freq1_input", "65535000000"),
        ("hwmon/hwmon0/freq2_input", "-1000000"),
        ("hwmon/hwmon0/pwm1", "65535"),
        ("ras/umc_err_count", "ue: 4294967295\nce: 18446744073709551615"),
    ];
    for (file, value) in files {
        machine.card(1, file, value);
    }
    machine.write("sys/class/kfd/kfd/proc/77/vram_1001", u64::MAX - 4095);
    let gpu = machine.reader()().remove(0);
    assert_eq!((gpu.memory, gpu.utilization_percent, gpu.problem()), (None, None, None));
    assert_eq!((gpu.processes.unwrap()[0].memory, gpu.sensors), (None, Default::default()));
}

#[test]
fn cards_with_one_id_go_by_their_numbers() {
    let machine = Machine::new();
    for node in 1..=2 {
        machine.add_card(node, 64);
        machine.node(node, "properties", format!("simd_count 416\ndrm_render_minor {}", 128 + node));
        machine.card(node, "unique_id", "abc");
    }
    assert_eq!(machine.reader()().iter().map(|gpu| gpu.key().0).collect::<Vec<_>>(), ["index-0", "index-1"]);
}

#[test]
fn a_card_that_sleeps_is_idle_and_one_that_is_being_reset_is_faulty() {
    let refused =
        |status, error| load(crate::files::tree(&[("power/runtime_status", status)]).path(), |_| Err(error));
    for error in [Errno::PERM, Errno::BUSY] {
        assert_eq!(refused("suspended\n", error), (Some(0), Health::Healthy));
        assert!(matches!(refused("active\n", error), (None, Health::Faulty(_))));
    }
    assert_eq!(refused("active\n", Errno::OPNOTSUPP), (None, Health::Healthy));
}

#[test]
fn partitions_have_their_own_memory_and_one_set_of_sensors() {
    let machine = Machine::new();
    machine.add_card(1, 192);
    machine.add_node(2, 1 << 8 | 1, 0xabc1);
    machine.card(1, "hwmon/hwmon0/power1_input", 500_000_000);
    for node in 1..=2 {
        machine.node(node, "mem_banks/0/properties", format!("heap_type 1\nsize_in_bytes {}", 96 * GIB))
    }
    machine.write("sys/class/kfd/kfd/proc/77/vram_1002", GIB);
    let seen: Vec<_> = machine.reader()()
        .into_iter()
        .map(|gpu| (gpu.uuid, gpu.memory.unwrap().free, gpu.sensors.power_watts))
        .collect();
    assert_eq!(seen, [(None, Bytes::gib(96), Some(500.0)), (None, Bytes::gib(95), None)]);
}

#[test]
fn built_in_graphics_is_no_gpu_but_keeps_its_number() {
    let machine = Machine::new();
    machine.add_card(1, 2);
    machine.card(1, "hwmon/hwmon0/in1_input", 800);
    assert!(Amd::open(machine.0.path()).is_none());
    machine.add_card(2, 24);
    assert_eq!(
        machine.reader()().iter().map(|gpu| gpu.problem().is_none()).collect::<Vec<_>>(),
        [false, true]
    );
}
