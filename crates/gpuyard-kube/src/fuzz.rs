//! Seeded mutations of what this crate parses, each followed as far as a decision.

use fastrand::Rng;
use gpuyard_core::inventory::{Device, Link, Memory, PciePath};
use gpuyard_core::moves::eviction::{Mobility, Newcomers, find_room};
use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, Millis};
use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::classic::extender::filter::Question;
use crate::model::ask::{Ask, MEMORY};
use crate::model::objects::{Node, ObjectName, Pod};
use crate::model::quantity;
use crate::model::records::{self, Booking, Gpu, Ledger, RECORD, Report, now};
use crate::model::view::View;

const RESOURCE: &str = "gpuyard.io/gpu";
const ROUNDS: usize = 1000;
const NUMBERS: [u64; 9] = [0, 1, 2, 255, 1 << 16, u32::MAX as u64, 1 << 53, 1 << 63, u64::MAX];
const WORDS: [&str; 14] =
    ["", "0", "-1", "256", "1n", "8Ei", "1e308", "1e-308", "é", "Always", "a", "b", "GPU-0", "GPU-1"];

/// The JSON pointer of everything in `value`.
fn pointers(value: &Value, here: String, found: &mut Vec<String>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        pointers(inner, format!("{here}/{}", key.replace('/', "~1")), found);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        pointers(inner, format!("{here}/{index}"), found);
    }
    found.push(here);
}

/// Most changes keep the type, or few mutants would get past the parser.
fn mutants(sample: &Value, mut rng: Rng) -> impl Iterator<Item = String> {
    let mut places = Vec::new();
    pointers(sample, String::new(), &mut places);
    std::iter::repeat_with(move || {
        let mut mutant = sample.clone();
        for _ in 0..rng.usize(1..4) {
            let Some(value) = mutant.pointer_mut(rng.choice(&places).unwrap()) else { continue };
            match value {
                _ if rng.u8(..6) == 0 => {
                    let others = [json!(null), json!(-1), json!(1e308), json!("x"), json!([]), json!({})];
                    *value = rng.choice(others).unwrap();
                }
                Value::Null | Value::Number(_) => *value = rng.choice(NUMBERS).unwrap().into(),
                Value::String(_) => *value = rng.choice(WORDS).unwrap().into(),
                Value::Bool(flag) => *flag = !*flag,
                Value::Array(items) if rng.bool() => items.extend(rng.choice(items.clone())),
                Value::Array(items) => _ = items.pop(),
                Value::Object(fields) => {
                    _ = rng.choice(fields.keys()).cloned().map(|key| fields.remove(&key))
                }
            }
        }
        let mut text = mutant.to_string();
        if rng.u8(..50) == 0 {
            text.truncate(text.floor_char_boundary(rng.usize(..text.len())));
        }
        text
    })
}

#[track_caller]
fn assert_mixed([refused, accepted]: [usize; 2]) {
    assert!(refused > 20 && accepted > 20, "{accepted} were accepted, and {refused} refused");
}

fn sample_records() -> (Report, Ledger) {
    let gpu = |index: u32| {
        let link = |peer| Link::new(peer, Some(PciePath::Switch), Some(2));
        let (total, reserved, free) = (Bytes::gib(80), Some(Bytes::mib(500)), Bytes::gib(79));
        let device = Device {
            index,
            uuid: Some(format!("GPU-{index}")),
            name: Some("H100".to_owned()),
            memory: Some(Memory::own(total, reserved, free)),
            links: (0..4).filter(|peer| *peer != index).map(link).collect(),
            ..Device::default()
        };
        Gpu { device, pods: Some([("b".to_owned(), Bytes::mib(100))].into()), lent_to: None }
    };
    let gpus: Vec<_> = (0..4).map(gpu).collect();
    let book = |uid: &str, index: usize, memory| {
        let (gpus, until) = (vec![gpus[index].device.key()], now() + Millis::days(1));
        (uid.to_owned(), Booking { pod: ObjectName::default(), gpus, memory, until, is_hold: false })
    };
    let bookings = [book("a", 0, None), book("b", 1, Some(Bytes::gib(30)))].into();
    let ledger = Ledger { bookings, lock: Some(("b".to_owned(), now())) };
    (Report { time_ms: now(), gpus, ..Report::default() }, ledger)
}

fn object(value: Value) -> DynamicObject {
    serde_json::from_value(value).unwrap()
}

fn sample_view() -> View {
    let (mut view, (report, ledger)) = (View::new(RESOURCE), sample_records());
    let status = json!({"allocatable": {"cpu": "64", "memory": "512Gi"}});
    let site = view.edit("node");
    site.node = Some(Node::of(object(json!({"metadata": {}, "status": status}))));
    site.report = Some(Ok(report));
    site.ledger = Some(Ok(ledger));
    for uid in ["a", "b"] {
        let pod = json!({"metadata": {"uid": uid}, "spec": {"nodeName": "node"}});
        view.set_pod(Pod::of(object(pod)));
    }
    view
}

/// Whether it has a place. One must be of as many different GPUs as it wants, and none of them somebody's whole.
fn places(view: &mut View, needs: &Needs, input: &str) -> bool {
    view.settle(&["new".into()], 0);
    let refusal = view.refusal(Some(0), needs, None);
    let mobility = |_| Mobility::Evictable { priority: 0, needs: Needs { gpus: 1, ..Needs::default() } };
    find_room(
        &mut view.fleet,
        &Newcomers { needs: std::slice::from_ref(needs), priority: 0, keep_apart: false },
        mobility,
        |_, _| true,
    );
    let Some(grant) = view.fleet.place(needs, |site| site == 0) else { return false };
    let (mut gpus, site) = (grant.devices().cloned().collect::<Vec<_>>(), &view.sites[0]);
    gpus.sort();
    gpus.dedup();
    assert_eq!((gpus.len(), refusal), (needs.gpus as usize, None), "{input}");
    for (_, booking) in site.bookings().filter(|(uid, _)| site.booked_pods.contains(uid)) {
        let overlaps = booking.gpus.iter().any(|gpu| gpus.contains(gpu));
        assert!(!overlaps || (booking.memory.is_some() && needs.mem.is_some()), "{input}");
    }
    true
}

#[test]
fn a_quantity_is_finite_and_not_negative_or_is_refused() {
    let (mut rng, mut outcomes) = (Rng::with_seed(1), [0; 2]);
    let pieces =
        ["", "9", "0", ".", "-", "+", "e", "E", "i", "Ei", "n", "e308", "inf", " ", "é", "99999999999"];
    for _ in 0..20_000 {
        let mut text = rng.choice(["2", "500m", "1.5Gi", "20G", "2e9", "+.5k"]).unwrap().to_owned();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..=text.len());
            let [from, to] = [at, at + rng.usize(..2)].map(|at| text.floor_char_boundary(at));
            text.replace_range(
                from..to,
                &rng.choice(pieces).unwrap().repeat(rng.choice([1, 1, 1, 5]).unwrap()),
            );
        }
        let value = quantity::parse(&text);
        assert!(value.is_none_or(|value| value.is_finite() && value >= 0.0), "{text}");
        outcomes[usize::from(value.is_some())] += 1;
    }
    assert_mixed(outcomes);
}

#[test]
fn a_question_is_refused_or_gives_each_container_a_part_of_the_pods_gpus() {
    let container = |name: &str| {
        let limits = json!({RESOURCE: "1", MEMORY: "20Gi"});
        json!({"name": name, "resources": {"limits": limits, "requests": {"cpu": "500m", "memory": "1Gi"}}})
    };
    let mut sidecar = container("side");
    sidecar["restartPolicy"] = "Always".into();
    let spec = json!({
        "initContainers": [sidecar, container("init")], "containers": [container("main")], "priority": 5,
        "overhead": {"cpu": "1"}, "resources": {"requests": {"memory": "4Gi"}},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
    });
    let metadata = json!({"uid": "new", "name": "pod", "creationTimestamp": "2025-01-01T00:00:00Z"});
    let sample = json!({"Pod": {"metadata": metadata, "spec": spec}, "Nodes": null, "NodeNames": ["node"]});
    let (mut view, mut parsed, mut asked, mut placed) = (sample_view(), [0; 2], [0; 2], [0; 2]);
    for text in mutants(&sample, Rng::with_seed(2)).take(ROUNDS) {
        let question = serde_json::from_str::<Question>(&text);
        parsed[usize::from(question.is_ok())] += 1;
        let Ok(Question { pod, .. }) = question else { continue };
        let (ask, uid) = (Ask::of(&pod, RESOURCE), pod.uid().to_owned());
        asked[usize::from(ask.is_ok())] += 1;
        view.set_pod(pod);
        if let Ok(Some(Ask { needs, containers, .. })) = ask {
            let is_sound =
                |part: &std::ops::Range<usize>| !part.is_empty() && part.end <= needs.gpus as usize;
            assert!(containers.iter().all(|(_, part)| is_sound(part)), "{text}");
            placed[usize::from(places(&mut view, &needs, &text))] += 1;
        }
        view.forget_pod(&uid);
    }
    for tally in [parsed, asked, placed] {
        assert_mixed(tally);
    }
}

fn fuzz_record<T: DeserializeOwned>(sample: &Value, seed: u64, set: impl Fn(&mut View, Result<T, String>)) {
    let (mut view, mut parsed, mut placed) = (sample_view(), [0; 2], [0; 2]);
    let requests = [(1, None), (2, None), (3, None), (1, Some(Bytes::gib(60))), (3, Some(Bytes::gib(20)))]
        .map(|(gpus, mem)| Needs { gpus, mem, books_compute: true, ..Needs::default() });
    for needs in &requests {
        view.fleet.note_arrival(needs);
    }
    for text in mutants(sample, Rng::with_seed(seed)).take(ROUNDS) {
        let record = records::read(&object(json!({"metadata": {"annotations": {RECORD: text}}})));
        let is_read = record.is_ok();
        parsed[usize::from(is_read)] += 1;
        set(&mut view, record);
        view.age();
        for needs in &requests {
            let has_place = places(&mut view, needs, &text);
            assert!(is_read || !has_place, "{text}");
            placed[usize::from(has_place)] += 1;
        }
    }
    for tally in [parsed, placed] {
        assert_mixed(tally);
    }
}

#[test]
fn no_report_gives_a_gpu_twice() {
    fuzz_record(&json!(sample_records().0), 3, |view, report| view.edit("node").report = Some(report));
}

#[test]
fn no_ledger_gives_a_gpu_twice() {
    fuzz_record(&json!(sample_records().1), 4, |view, ledger| view.edit("node").ledger = Some(ledger));
}
