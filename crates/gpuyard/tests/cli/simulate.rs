use std::collections::BTreeMap;

use crate::rig::{Rig, assert_has};

const NODES: &str =
    "sn,cpu_milli,memory_mib,gpu,model\nbig,32000,131072,2,V100M16\nsmall,8000,32768,1,V100\n";
const PODS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n\
                    \"a,1\",1000,16384,1,600,V100\nb,12000,1024,2,1000,\nc,1000,1024,1,500,\nd,1000,1024,0,0,\n";
const PACK: &str = "simulate pack --nodes nodes.csv --pods pods.csv";

fn with_example() -> Rig {
    let rig = Rig::without_gpus();
    for name in ["nodes.csv", "pods.csv", "jobs.csv"] {
        std::fs::copy(
            format!("{}/../../examples/workload/{name}", env!("CARGO_MANIFEST_DIR")),
            rig.path(name),
        )
        .unwrap();
    }
    rig
}

fn with_pods(pods: impl AsRef<[u8]>) -> Rig {
    let rig = Rig::without_gpus();
    rig.write("nodes.csv", NODES);
    std::fs::write(rig.path("pods.csv"), pods).unwrap();
    rig
}

fn rows(rig: &Rig, name: &str) -> Vec<Vec<String>> {
    rig.read(name).lines().skip(1).map(|line| line.split(',').map(str::to_owned).collect()).collect()
}

#[test]
fn a_packing_names_each_pods_node_and_gpus() {
    let rig = with_pods(PODS);
    let summary = &rig.json(&format!("{PACK} --out out.csv"))[0];
    assert!(rig.read("out.csv").starts_with("name,node,gpus\n\"a,1\",small,0\nb,big,0|1\nc,,\nd,"));
    assert_eq!((&summary["placed"], summary["allocated_at_100"].is_null()), (&3.into(), true));
    assert_eq!(summary["allocated_at_end"].as_f64().unwrap().round(), 87.0);
}

/// Replays the two output files against the inputs.
fn check_packing(rig: &Rig) {
    let number = |text: &String| text.parse::<i64>().unwrap();
    let nodes = rows(rig, "nodes.csv");
    let mut free: BTreeMap<_, Vec<i64>> = BTreeMap::new();
    for node in &nodes {
        free.insert(
            &node[0],
            [vec![number(&node[1]), number(&node[2])], vec![1000; number(&node[3]) as usize]].concat(),
        );
    }
    let allows = |pod: &[String], node: &[String]| {
        pod[5].is_empty() || pod[5].split('|').any(|model| model == node[4])
    };
    let book = |free: &mut BTreeMap<&String, Vec<i64>>, pod: &[String], at: &[String], sign: i64| {
        let (left, gpus) = (free.get_mut(&at[0]).unwrap(), at[1].split_terminator('|'));
        assert_eq!(gpus.clone().count() as i64, number(&pod[3]));
        for resource in 0..2 {
            left[resource] -= sign * number(&pod[1 + resource]);
        }
        for gpu in gpus {
            left[2 + gpu.parse::<usize>().unwrap()] -= sign * number(&pod[4]);
        }
        assert!(left.iter().all(|left| *left >= 0), "{pod:?} overbooks {at:?}");
        assert!(allows(pod, nodes.iter().find(|node| node[0] == at[0]).unwrap()));
    };
    let (pods, places, moves) = (rows(rig, "pods.csv"), rows(rig, "out.csv"), rows(rig, "moves.csv"));
    let mut running: BTreeMap<&String, (&[String], &[String])> = BTreeMap::new();
    assert_eq!(pods.len(), places.len());
    for (pod, place) in pods.iter().zip(&places) {
        for moved in moves.iter().filter(|moved| moved[0] == pod[0]) {
            let (mover, at) = running.get_mut(&moved[1]).unwrap();
            book(&mut free, mover, std::mem::replace(at, &moved[2..]), -1);
            book(&mut free, mover, at, 1);
        }
        if place[1].is_empty() {
            let fits = |left: &[i64]| {
                let gpus = left[2..].iter().filter(|left| **left >= number(&pod[4])).count() as i64;
                left[0] >= number(&pod[1]) && left[1] >= number(&pod[2]) && gpus >= number(&pod[3])
            };
            assert!(
                !nodes.iter().any(|node| allows(pod, node) && fits(&free[&node[0]])),
                "{pod:?} was declined"
            );
        } else {
            book(&mut free, pod, &place[1..], 1);
            running.insert(&pod[0], (pod, &place[1..]));
        }
    }
}

#[test]
fn every_policy_packs_the_example_soundly_and_moves_keep_to_their_budget() {
    let rig = with_example();
    let mut allocated = BTreeMap::new();
    for policy in
        ["default", "best-fit", "fgd", "round-robin", "least-loaded", "best-score", "weighted", "affinity"]
    {
        for rate in ["0", "0.05"] {
            let summary = &rig.json(&format!(
                "{PACK} --policy {policy} --moves-per-pod {rate} --out out.csv --moves-out moves.csv"
            ))[0];
            check_packing(&rig);
            let (moves, budget) = (
                rows(&rig, "moves.csv").len(),
                rate.parse::<f64>().unwrap() * summary["pods"].as_f64().unwrap(),
            );
            assert!(moves as f64 <= budget && (moves > 0) == (rate != "0"), "{policy}: {moves}");
            allocated.insert((policy, rate), summary["allocated_at_100"].as_f64().unwrap());
        }
    }
    assert!(allocated[&("default", "0")] > allocated[&("best-fit", "0")], "{allocated:?}");
    assert!(allocated[&("least-loaded", "0.05")] > allocated[&("least-loaded", "0")], "{allocated:?}");
}

#[test]
fn a_spreadsheets_file_reads_like_a_clean_one() {
    let outcome = |pods: Vec<u8>| {
        let rig = with_pods(pods);
        rig.ok(&format!("{PACK} --out out.csv"));
        rig.read("out.csv")
    };
    let saved = "\u{feff}Pods in May;;\r\n\r\nGPU Spec; Name ;CPU milli;Memory-MiB;NUM_GPU;gpu_milli;\r\nV100;a,1;1000;16.384;1;600,0\r\n;;;;\r\n\
                 ;b;12 000;1024;2;1,0E+03\r\n;c;1.000;1024;1;500;\r\n;d;1000;1024;0;0";
    let utf16 = saved.replace(';', "\t").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!([outcome(saved.into()), outcome(utf16)], [(); 2].map(|()| outcome(PODS.into())));
}

#[test]
fn bad_input_is_named_and_costs_no_file() {
    for (from, to, problem) in [
        ("num_gpu", "gpus", "pods.csv:1: the column num_gpu is missing"),
        ("b,12000", "\n\nb,-12000", "pods.csv:5: cpu_milli `-12000` is negative"),
        ("b,12000", "b,12 cores", "pods.csv:3: cpu_milli `12 cores` isn't a number"),
        ("b,12000", "b,", "pods.csv:3: cpu_milli is empty"),
        ("b,12000", "b,12.000", "pods.csv:3: cpu_milli `12.000` could have decimals or thousands"),
        ("2,1000", "2.5,1000", "pods.csv:3: num_gpu `2.5` must be a whole number"),
        ("1,500", "1,1500", "pods.csv:4: gpu_milli `1500` is above the limit of 1000"),
        ("\nd,", "\nTotal:,", "pods.csv:5: name `Total:` looks like a row of totals"),
        ("\nd,", "\nb,", "pods.csv:5: name `b` is on line 3 too"),
        ("\"a,1\"", "a,1", "pods.csv:2: it has more cells than the header"),
    ] {
        let rig = with_pods(PODS.replace(from, to));
        rig.write("out.csv", "kept");
        assert_has(rig.fails(&format!("{PACK} --out out.csv"), 1), problem);
        assert_eq!(rig.read("out.csv"), "kept");
    }
    let rig = with_pods(PODS);
    assert_has(rig.fails(&format!("{PACK} --out ./pods.csv"), 1), "is an input");
    assert_has(rig.fails(&format!("{PACK} --moves-per-pod -1"), 2), "negative");
    assert_has(rig.fails("simulate queue --jobs pods.csv --cluster 8", 2), "such as 120x8");
}

#[test]
fn a_move_makes_room_at_its_cost_and_fifo_just_waits() {
    let rig = Rig::without_gpus();
    // Each node is left with one long job, so the pair fits only once one of those has moved.
    let jobs = "job_id,num_gpu,submit_time,duration\na,1,0,100\nb,1,0,1\nc,1,0,100\nd,1,0,1\npair,2,2,10\nlate,1,3,1\nhuge,3,0,1\n";
    rig.write("jobs.csv", jobs);
    let run = |options: &str| {
        let output =
            rig.output(&format!("simulate queue --jobs jobs.csv --cluster 2x2 --out out.csv {options}"));
        assert_has(crate::rig::text(&output.stderr), "left out 1 job");
        rows(&rig, "out.csv").iter().map(|row| row[1..].join("-")).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(run(""), "0-100 0-1 0-100 0-1 2-12 12-13");
    assert_eq!(run("--move-cost 0.5"), "0-100 0-1 0-100.5 0-1 3.5-13.5 13.5-14.5");
    assert_eq!(run("--move-cost 60"), run("--no-moves"), "the room comes by itself sooner");
    assert_eq!(run("--no-moves"), "0-100 0-1 0-100 0-1 100-110 3-4");
    assert_eq!(run("--policy fifo"), "0-100 0-1 0-100 0-1 100-110 100-101");
}

#[test]
fn a_plot_compares_policies() {
    let rig = with_example();
    for (command, other) in [(PACK, "best-fit"), ("simulate queue --jobs jobs.csv --cluster 4x8", "fifo")] {
        assert_has(rig.ok(&format!("{command} --plot plot.svg")), other);
        for part in ["<svg", "<polyline", "default", other] {
            assert_has(rig.read("plot.svg"), part);
        }
    }
}

#[test]
fn slurms_accounting_is_replayed_in_seconds() {
    let rig = Rig::without_gpus();
    rig.write(
        "sacct.txt",
        "JobID|Submit|Start|End|AllocTRES|\n\
         7|2026-06-01T09:00:00|2026-06-01T09:00:00|2026-06-01T09:20:00|cpu=8,gres/gpu=8|\n\
         7.0|2026-06-01T09:00:00|2026-06-01T09:00:00|2026-06-01T09:20:00|cpu=8,gres/gpu=8|\n\
         8_1|2026-06-01T09:05:00|2026-06-01T11:00:00|2026-06-01T11:01:00|gres/gpu:h100=1|\n\
         9|2026-06-01T09:06:00|Unknown|Unknown||\n",
    );
    let output = rig.output("simulate queue --jobs sacct.txt --cluster 1x8 --out out.csv");
    assert_eq!(
        crate::rig::text(&output.stderr).trim(),
        "gpuyard: left out 1 job: 1 never started\ngpuyard: skipped 1 job step"
    );
    assert_eq!(rig.read("out.csv"), "job_id,start,end\n7,0,1200\n8_1,1200,1260\n");
}

#[test]
fn columns_that_are_unknown_can_be_named() {
    let rig = Rig::without_gpus();
    rig.write("log.csv", "queued,runtime,cards\n0,00:02:00,2\n30,00:00:10,1\n");
    let command = "simulate queue --jobs log.csv --cluster 1x2";
    assert_has(rig.fails(command, 1), "the columns are queued, runtime, cards. Say which with --columns");
    let summary = &rig.json(&format!("{command} --columns submit=queued,duration=runtime,gpus=cards"))[0];
    assert_eq!((&summary["jobs"], &summary["longest_wait"]), (&2.into(), &90.0.into()));
}

#[test]
fn a_model_that_is_not_utf8_is_refused_and_a_name_is_mentioned() {
    let header = b"name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n";
    let rig = with_pods([&header[..], b"a,1,1,1,500,V100\xae\n"].concat());
    assert_has(rig.fails(PACK, 1), "pods.csv:2: gpu_spec `V100\u{fffd}` can't be told from others");
    let output = with_pods([&header[..], b"caf\xe9,1,1,1,500,\n"].concat()).output(PACK);
    assert!(output.status.success());
    assert_has(crate::rig::text(&output.stderr), "save the file as UTF-8");
}
