use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::inventory::features::{Clique, Features, MigShape};
use crate::inventory::{Device, DeviceKind, Health, Link, Memory};
use crate::units::Bytes;

fn gpu(name: &str, profiles: Option<&[&str]>) -> Vec<Device> {
    let features = Features {
        memory: Some(Bytes::gib(40)),
        compute_capability: Some((8, 0)),
        pci_class: Some(0x03_0200),
        ..Features::default()
    };
    let kind = if profiles.is_some() { DeviceKind::MigParent } else { DeviceKind::Gpu };
    let instance = |(slot, profile): (u32, &&str)| {
        let mig = Some(MigShape { profile: (*profile).to_owned(), memory_mib: 4864, ..MigShape::default() });
        let kind = DeviceKind::MigInstance { slot, shares_memory: false };
        Device { kind, features: Some(Features { mig, ..Features::default() }), ..Device::default() }
    };
    let whole = Device { kind, name: Some(name.to_owned()), features: Some(features), ..Device::default() };
    [whole].into_iter().chain((0..).zip(profiles.unwrap_or_default()).map(instance)).collect()
}

fn inventory(gpus: Vec<Vec<Device>>) -> Inventory {
    let numbered = (0..)
        .zip(gpus)
        .flat_map(|(index, gpu)| gpu.into_iter().map(move |device| Device { index, ..device }));
    let driver_version = Some("550.54.05".to_owned());
    Inventory {
        devices: numbered.collect(),
        driver_version,
        cuda_version: Some(12_100),
        ..Inventory::default()
    }
}

fn node(gpus: Vec<Vec<Device>>) -> Survey {
    let (machine_type, pci) = (Ok("Big Box\n".to_owned()), Ok(Vec::new()));
    let nvidia = Ok(inventory(gpus));
    Survey {
        moves_live: false,
        closer: nvidia.clone(),
        nvidia,
        found_by: Discovery::Nvml,
        amd: Ok(Inventory::default()),
        machine_type,
        pci,
    }
}

fn labelled(survey: &Survey, mig_strategy: MigStrategy, sharing: Sharing) -> Draft {
    all(survey, &LabelConfig { mig_strategy, sharing, extra_labels: true, ..LabelConfig::default() }, 7)
        .unwrap()
}

/// Each word is `name=value`, or a name that must be absent.
#[track_caller]
fn assert_labels(draft: &Draft, expected: &str) {
    for word in expected.split_whitespace() {
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let key = if name.contains('/') { name.to_owned() } else { format!("nvidia.com/{name}") };
        assert_eq!(draft.labels.get(&key).map(String::as_str), value, "{key}");
    }
}

#[test]
fn the_commonest_model_wins_and_then_the_first() {
    let product = |names: &[&str]| {
        labelled(
            &node(names.iter().map(|name| gpu(name, None)).collect()),
            MigStrategy::None,
            Sharing::default(),
        )
    };
    assert_labels(&product(&["B", "A", "A"]), "gpu.product=A gpu.count=2 gpuyard.io/model.B.count=1");
    assert_labels(&product(&["B", "A", "A", "B"]), "gpu.product=B gpu.count=2");
    assert_labels(&product(&["DGX Display", "DGX Display", "A"]), "gpu.product=A gpuyard.io/gpu.count=1");
    assert_eq!([product(&["A", "B"]).warnings.len(), product(&["A", "A"]).warnings.len()], [1, 0]);
}

#[test]
fn each_mig_strategy_describes_its_own_resources() {
    let survey = node(vec![gpu("A 100", Some(&["1g.5gb", "1g.5gb"])), gpu("A 100", Some(&["1g.5gb"]))]);
    let under = |strategy| labelled(&survey, strategy, Sharing::of_gpus(SharingMethod::TimeSlicing, 4));
    assert_labels(&under(MigStrategy::None), "gpu.product=A-100 gpu.count=2 gpu.replicas=0 mig.strategy");
    assert_labels(
        &under(MigStrategy::Single),
        "gpu.product=A-100-MIG-1g.5gb-SHARED gpu.count=3 gpu.replicas=4 gpu.sharing-strategy=time-slicing \
         gpu.memory=4864 gpu.family=ampere mig.strategy=single",
    );
    assert_labels(
        &under(MigStrategy::Mixed),
        "gpu.memory=40960 mig-1g.5gb.product=A-100-MIG-1g.5gb mig-1g.5gb.count=3 mig-1g.5gb.replicas=1",
    );
    let mps = LabelConfig { sharing: Sharing::of_gpus(SharingMethod::Mps, 2), ..LabelConfig::default() };
    assert_eq!(nvidia(&survey, &mps), Err(Unlabelled::MpsWithMig(0)));
}

#[test]
fn single_needs_every_gpu_partitioned_alike() {
    for other in [None, Some(&[][..]), Some(&["2g.10gb"][..])] {
        let draft = labelled(
            &node(vec![gpu("A", Some(&["1g.5gb"])), gpu("A", other)]),
            MigStrategy::Single,
            Sharing::default(),
        );
        assert_labels(
            &draft,
            "gpu.product=A-MIG-INVALID gpu.count=0 gpu.replicas=0 gpu.memory=0 gpu.sharing-strategy=",
        );
        assert_eq!(draft.warnings.len(), 1);
    }
}

#[test]
fn a_clique_is_labelled_only_if_its_members_agree() {
    let with = |ids: [Option<u32>; 3]| {
        let mut gpus = vec![gpu("A", None); 3];
        for (gpu, id) in gpus.iter_mut().zip(ids) {
            gpu[0].features.as_mut().unwrap().clique = id.map(|id| Clique::new([0xab; 16], id));
        }
        labelled(&node(gpus), MigStrategy::None, Sharing::default())
    };
    assert_labels(&with([Some(9), None, Some(9)]), "gpu.clique=abababab-abab-abab-abab-abababababab.9");
    assert_labels(&with([Some(9), Some(8), Some(9)]), "gpu.clique");
}

#[test]
fn extra_labels_count_health_islands_and_amd() {
    // A chain of four, whose second GPU has a fault, and a pair.
    let mut gpus = vec![gpu("A", None); 6];
    for (one, other) in [(0, 1), (1, 2), (2, 3), (4, 5)] {
        gpus[one][0].links.push(Link { peer: other as u32, pcie: None, nvlinks: Some(2) });
        gpus[other][0].links.push(Link { peer: one as u32, pcie: None, nvlinks: Some(2) });
    }
    let extra = |survey: &Survey| labelled(survey, MigStrategy::None, Sharing::default());
    assert_labels(&extra(&node(gpus.clone())), "gpuyard.io/nvlink.largest-island=4 gpuyard.io/amd.count");
    assert_labels(
        &extra(&Survey { closer: Err("it hangs".to_owned()), ..node(gpus.clone()) }),
        "gpu.count=6 gpuyard.io/gpu.count=6 gpuyard.io/gpu.healthy gpuyard.io/nvlink.largest-island",
    );
    gpus[1][0].health = Health::Faulty("ECC".to_owned());
    let memory = Some(Memory { total: Bytes::gib(192), reserved: None, free: Bytes::ZERO, unified: false });
    let amd = Device { name: Some("AMD MI300X".to_owned()), memory, ..Device::default() };
    assert_labels(
        &extra(&Survey { amd: Ok(inventory(vec![vec![amd]; 2])), ..node(gpus) }),
        "gpu.count=6 gpuyard.io/gpu.count=8 gpuyard.io/gpu.healthy=7 gpuyard.io/nvlink.largest-island=2 \
         gpuyard.io/amd.count=2 gpuyard.io/amd.product=AMD-MI300X gpuyard.io/amd.memory=196608 \
         gpuyard.io/model.AMD-MI300X.count=2 gpuyard.io/amd.xgmi.largest-island",
    );
}

#[test]
fn long_names_that_differ_at_the_end_stay_apart_and_never_change() {
    let long = |last| legal::fit("", &format!("{}{last}", "a".repeat(70)), "-SHARED");
    assert_ne!(long('x'), long('y'));
    assert_eq!(long('x'), format!("{}-950351-SHARED", "a".repeat(49)));
}

fn with_capability(position: u8, capability: &[u8]) -> Result<Vec<PciConfig>, String> {
    let mut bytes = vec![0; 256];
    bytes[6] = 0x10;
    bytes[0x34] = 0x40;
    bytes[0x40] = 0x01;
    bytes[0x41] = position;
    for (byte, value) in bytes[usize::from(position)..].iter_mut().zip(capability) {
        *byte = *value;
    }
    Ok(vec![PciConfig { address: "0000:01:00.0".to_owned(), bytes }])
}

#[test]
fn a_vgpu_names_its_hosts_driver() {
    let read = |capability: &[u8]| vgpu(&with_capability(0x80, capability));
    assert_labels(
        &read(b"\x09\0\x1eVF\x05\x03x\0\x16550.54\0\0\0\0r550_00\0\0\0").unwrap(),
        "vgpu.present=true vgpu.host-driver-version=550.54 vgpu.host-driver-branch=r550_00",
    );
    assert_labels(&read(b"\x09\0\x1bPF").unwrap(), "vgpu.present=false");
    assert_labels(&read(b"\x05\x40").unwrap(), "vgpu.present=false");
    assert!(read(b"\x09\0\x1aVF\0\x16").is_err());
    assert_eq!(read(b"\x09\0\x1bVF\x05\0").unwrap().warnings.len(), 1);
    assert_labels(&vgpu(&Err("unprivileged".to_owned())).unwrap(), "vgpu.present");
}

/// Written apart from the product's rule, which it checks.
fn is_legal(text: &str) -> bool {
    let ends = [text.bytes().next(), text.bytes().last()];
    text.len() < 64
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && ends.iter().flatten().all(u8::is_ascii_alphanumeric)
}

fn assert_legal(draft: &Draft) {
    for (key, value) in &draft.labels {
        let name = key.strip_prefix("nvidia.com/").or(key.strip_prefix("gpuyard.io/")).unwrap();
        assert!(!name.is_empty() && is_legal(name) && is_legal(value), "{key}={value}");
    }
}

const ANY_TEXT: &str = "[a-c1 ._/\t\né-]{0,6}|[a-c1 ._-]{40,120}|\\PC{0,100}";

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_label_is_legal_and_a_product_keeps_its_ending(
        names in prop::collection::vec(ANY_TEXT, 1..3),
        machine in ANY_TEXT,
        driver in "[^.]{0,70}\\.[^.]{0,70}",
        profile in "([1-8]c\\.)?[1-8]g\\.[0-9]{1,20}gb(|\\.me|-me|\\.gfx|\\.me\\.all)",
        strategy in prop::sample::select(vec![MigStrategy::None, MigStrategy::Single, MigStrategy::Mixed]),
    ) {
        let mut survey = node(names.iter().map(|name| gpu(name, Some(&[&profile]))).collect());
        survey.nvidia.as_mut().unwrap().driver_version = Some(driver);
        survey.machine_type = Ok(machine);
survey.amd = survey.nvidia.clone();
        let draft = labelled(&survey, strategy, Sharing::of_gpus(SharingMethod::TimeSlicing, 2));
        assert_legal(&draft);
        if strategy == MigStrategy::Single {
            let ending = format!("MIG-{profile}-SHARED");
            prop_assert!(draft.labels["nvidia.com/gpu.product"].ends_with(&ending));
        }
    }

    #[test]
    fn no_pci_configuration_panics_hangs_or_gives_an_illegal_label(
        noise in prop::collection::vec(prop_oneof![0..4_u8, Just(9), Just(0x10), any::<u8>()], 0..300),
        position in 0x42..=0xff_u8,
        length: u8,
    ) {
        let planted = with_capability(position, &[&[9, 0, length, b'V', b'F'], &noise[..]].concat());
        for scan in [planted, Ok(vec![PciConfig { address: String::new(), bytes: noise }])] {
            match vgpu(&scan) {
                Ok(draft) => assert_legal(&draft),
                Err(error) => prop_assert!(matches!(error, Unlabelled::VgpuRecord(_))),
            }
        }
    }
}
