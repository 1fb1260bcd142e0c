//! Seeded mutants of valid input. `FUZZ_SCALE=100` makes that many times as many, and `FUZZ_SEED` others.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fastrand::Rng;
use gpuyard_core::labels::{PciConfig, vgpu};
use gpuyard_core::phases::ring::{self, Ring};
use gpuyard_core::phases::timeline;
use gpuyard_core::phases::{Report, Training};
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use serde_json::{Value, json};

use crate::rig::{Rig, text};

const EXTREMES: [u64; 12] =
    [0, 1, 2, 3, 255, 65_536, 1 << 31, (1 << 32) - 1, 1 << 53, (1 << 63) - 1, 1 << 63, u64::MAX];
const WORDS: &str = "-|.|,|;|\"|\t|\r\n|\n|e308|e-400|nan|inf|\0|é|\u{feff}|\u{1b}[2J|=|[|{|T|d|ms| ";

/// One generator for each round, so that a round doesn't depend on what the last one found.
fn rounds(usual: u64) -> impl Iterator<Item = Rng> {
    let setting = |name| std::env::var(name).map_or(1, |text| text.parse::<u64>().unwrap());
    let seed = setting("FUZZ_SEED");
    (0..usual * setting("FUZZ_SCALE")).map(move |round| Rng::with_seed(seed << 32 | round))
}

fn extreme(random: &mut Rng) -> u64 {
    EXTREMES[random.usize(..EXTREMES.len())]
}

fn mutate_text(sample: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=bytes.len());
        let digits = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let (cut, new) = match random.u8(..8) {
            0 => (random.usize(..8), Vec::new()),
            1 => (1, vec![random.u8(..)]),
            2 => (0, sample[random.usize(..sample.len())..].to_vec()),
            3 | 4 => (0, random.choice(WORDS.split('|').collect::<Vec<_>>()).unwrap().into()),
            _ => (digits, extreme(random).to_string().into()),
        };
        bytes.splice(start..bytes.len().min(start + cut), new);
    }
    bytes
}

/// Changes one value somewhere inside, mostly to another of its type.
fn mutate_json(value: &mut Value, random: &mut Rng) {
    let is_odd = random.u8(..16) == 0;
    match value {
        Value::Object(fields) if !is_odd && !fields.is_empty() => {
            let chosen = random.usize(..fields.len());
            mutate_json(fields.values_mut().nth(chosen).unwrap(), random);
        }
        Value::Array(items) if !items.is_empty() && random.u8(..4) == 0 => items.extend(items.clone()),
        Value::Array(items) if !is_odd && !items.is_empty() => {
            let chosen = random.usize(..items.len());
            mutate_json(&mut items[chosen], random);
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::String(word) if !is_odd && !word.is_empty() => {
            *value = text(&mutate_text(word.as_bytes(), random)).into()
        }
        Value::Number(_) | Value::Null if !is_odd => *value = extreme(random).into(),
        _ => {
            *value = random
                .choice([json!(null), json!([]), json!({}), json!(""), json!(-1), json!(i32::MIN)])
                .unwrap()
        }
    }
}

/// A fuzzer that only ever reaches one side of a parser shows little.
#[track_caller]
fn assert_both_sides(accepted: impl Iterator<Item = bool>) {
    let (good, bad): (Vec<_>, Vec<_>) = accepted.partition(|was| *was);
    assert!(!good.is_empty() && !bad.is_empty(), "{} accepted, and {} refused", good.len(), bad.len());
}

#[test]
fn sizes_and_durations() {
    assert_both_sides(rounds(20_000).map(|mut random| {
        let sample =
            random.choice(["20G", "1.5GiB", "512 MB", "2h30m", "0.5s", "3d", "250ms", "0.25"]).unwrap();
        let mutant = text(&mutate_text(sample.as_bytes(), &mut random));
        let size = mutant
            .parse::<Bytes>()
            .inspect(|size| assert!(*size <= Bytes::gib(1 << 20), "{mutant} is {size}"));
        let time = mutant
            .parse::<Millis>()
            .inspect(|time| assert!(*time <= Millis::days(3650), "{mutant} is {time}"));
        size.is_ok() | time.is_ok() | mutant.parse::<MilliCpus>().is_ok()
    }));
}

#[test]
fn pci_configuration_space() {
    let mut sample = vec![0; 256];
    sample[6] = 0x10;
    sample[0x34] = 0x60;
    sample[0x60..0x62].copy_from_slice(&[1, 0xd0]);
    sample[0xd0..0xeb].copy_from_slice(b"\x09\x00\x1bVF\x00\x16550.54.10\0r550_00\0\0\0");
    assert_both_sides(rounds(20_000).map(|mut random| {
        let mut bytes = sample.clone();
        for _ in 0..3 {
            let place = random.choice([6..7, 0x34..0x35, 0x60..0x63, 0xd0..0xd8, 0..256]).unwrap();
            bytes[random.usize(place)] = [random.u8(..), 0x60, 0xd0, 0xff, 9][random.usize(..5)];
        }
        bytes.truncate(random.usize(..2048));
        vgpu(&Ok(vec![PciConfig { address: "0000:01:00.0".into(), bytes }]))
            .is_ok_and(|draft| draft.warnings.is_empty())
    }));
}

#[test]
fn phase_rings() {
    assert_both_sides(rounds(200).map(|mut random| {
        let mut ring = || {
            // Words that count upwards are a plausible run: every time and total is later than the last.
            let mut words: Vec<u64> = (0..ring::SIZE as u64 / 8).map(|place| place << 24).collect();
            words[..5].copy_from_slice(&[
                u64::from_le_bytes(*b"gyring01"),
                1,
                random.u64(..2),
                2,
                random.u64(..) & !1,
            ]);
            words[10..13].fill(random.u64(..200));
            for _ in 0..random.usize(..12) {
                let within = random.choice([48, 192, 2000]).unwrap();
                words[random.usize(..within)] = extreme(&mut random);
            }
            let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
            Some(Ring::parse(&bytes, extreme(&mut random))?.later_by(extreme(&mut random)))
        };
        let Some(rings) = [ring(), ring()].into_iter().collect::<Option<Vec<_>>>() else { return false };
        let report = Report::of(&rings);
        assert!(report.phases.total().is_finite() && timeline::lanes(&rings).len() <= 4);
        serde_json::to_string(&Training::of(&rings)).is_ok()
    }));
}

#[test]
fn traces() {
    let rig = Rig::without_gpus();
    let files = [
        (
            "nodes",
            "sn,cpu_milli,memory_mib,gpu,model,performance\na,64000,262144,2,T4,10\nb,96000,786432,8,V100,25\n",
        ),
        (
            "pods",
            "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,4000,1024,1,500,T4|V100\nq,8000,4096,8,1000,\n",
        ),
        (
            "jobs",
            "job_id,num_gpu,submit_time,duration,time_limit\n1,1,0,100,0\n2,8,10,50.5,60\n3,4,20,30,10\n",
        ),
    ];
    assert_both_sides(rounds(300).map(|mut random| {
        for (name, sample) in &files {
            rig.write(name, sample);
        }
        let (name, sample) = random.choice(files).unwrap();
        let (header, rows) =
            sample.split_at(if random.u8(..8) == 0 { 0 } else { sample.find('\n').unwrap() });
        std::fs::write(rig.path(name), [header.into(), mutate_text(rows.as_bytes(), &mut random)].concat())
            .unwrap();
        let output = rig.output(match name {
            "jobs" => "simulate queue --jobs jobs --cluster 1x8 --move-cost 1",
            _ => "simulate pack --nodes nodes --pods pods --policy default,fgd --moves-per-pod 1",
        });
        let is_explained = output.status.code() == Some(1) && output.stderr.starts_with(b"gpuyard: ");
        assert!(
            output.status.success() || is_explained,
            "{:?} gave {output:?}",
            text(&std::fs::read(rig.path(name)).unwrap())
        );
        output.status.success()
    }));
}

fn requests(rig: &Rig, job: u64) -> Vec<Value> {
    let viewpoint = json!({"mask": "0,1", "minors": [0, 1], "rocr_mask": null, "hip_mask": null});
    let needs = json!({
        "gpus": 1, "mem": 1 << 30, "models": ["h100"], "cpus": 10, "ram": 1 << 28, "time": 9000, "viewpoint": viewpoint, "pin": [0],
    });
    let options = json!({
        "name": "a", "priority": 0, "after": [1], "retries": 0, "signal": "SIGUSR1", "grace": 10, "uuids": false, "means": "restart",
        "group": "g", "max_running": 2,
    });
    let attributes = json!({"umask": 18, "limits": [[7, 100, 100]], "nice": 0, "cpus": [0]});
    // With this PATH, no mutant of the command is a program.
    let context = json!({"variables": [["PATH", rig.path("empty")]], "attributes": attributes});
    let submit = json!({"submit": {
        "token": 1, "request": needs, "options": options, "command": {"argv": ["no-such-program"], "cwd": rig.path("")},
        "mode": {"detached": context}, "more": [["b", ["no-such-program"]]],
    }});
    let others = [
        json!({"attach": job}),
        json!({"started": job}),
        json!({"enter": {"job": job, "token": "a"}}),
        json!({"list": {"all": true, "after": job, "group": "g"}}),
        json!({"members": {"group": "g", "all": true}}),
        json!({"amend": {"jobs": [job], "change": {"priority": 1}, "strict": false}}),
        json!({"amend": {"jobs": [job], "change": "rerun", "strict": false}}),
        json!({"show": job}),
        json!({"watch": [job]}),
        json!({"cancel": [job]}),
        json!({"move": {"job": job, "wish": {"move": [1]}, "ticket": 1}}),
        json!({"drain": {"gpus": [1], "undo": true}}),
        json!({"close": null}),
        json!({"gpus": viewpoint}),
        json!({"usage": {"since": 0, "until": 1000}}),
        json!({"audit": {"since": 0, "after": 0}}),
    ];
    vec![submit; others.len()].into_iter().chain(others).collect()
}

#[test]
fn socket_requests() {
    let rig = Rig::new(2);
    rig.ok("run -- true");
    let (daemon, mut last_job) = (rig.daemon_pid(), 1);
    let connect = || UnixStream::connect(rig.path("home/gpuyard.sock"));
    let ask = |line: &[u8], patience| {
        let (mut stream, mut reply) = (connect().ok()?, String::new());
        stream.set_read_timeout(Some(Duration::from_millis(patience))).ok()?;
        stream.write_all(&[line, b"\n"].concat()).ok()?;
        BufReader::new(stream).read_line(&mut reply).ok()?;
        serde_json::from_str::<Value>(&reply).ok()
    };
    assert_both_sides(rounds(1000).map(|mut random| {
        let mut request = random.choice(requests(&rig, last_job)).unwrap();
        for _ in 0..random.u8(..4) {
            mutate_json(&mut request, &mut random);
        }
        let line = json!({"version": 4, "again": false, "request": request}).to_string().into_bytes();
        let line = if random.u8(..8) == 0 { mutate_text(&line, &mut random) } else { line };
        // Some requests rightly wait for their answer.
        let reply = ask(&line, 50).unwrap_or_default();
        last_job = reply["submitted"].as_u64().unwrap_or(last_job);
        let is_alive = ask(br#"{"version": 4, "request": "overview"}"#, 60_000).is_some();
        assert!(
            is_alive,
            "{}\n{}",
            text(&line),
            text(&std::fs::read(rig.state_dir().join("daemon.log")).unwrap())
        );
        reply["submitted"].is_u64()
    }));
    assert_eq!(rig.daemon_pid(), daemon);
    // What it stored can be read again.
    rig.kill_daemon();
    assert!(rig.json("ps --all").as_array().unwrap().len() as u64 >= last_job);
}
