//! What scripts and coding agents rely on: JSON, dry runs, waits that end early, and filters.

use serde_json::{Value, json};

use crate::rig::{Rig, assert_has, text};

fn ids(jobs: &Value) -> Vec<u64> {
    jobs.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

fn printed(rig: &Rig, words: &str) -> (Option<i32>, Value) {
    let output = rig.output(words);
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn submit_prints_its_jobs_and_a_dry_run_queues_none() {
    let rig = Rig::new(1);
    let sweep = "--each seed=1..3 --output out/{seed}-{id} -- echo {seed}";
    assert_eq!(rig.ok(&format!("submit --dry-run {sweep}")), "echo 1\necho 2\necho 3\n");
    let (_, planned) = printed(&rig, &format!("submit --dry-run --json {sweep}"));
    assert_eq!(planned[2], json!({"name": "echo", "command": ["echo", "3"], "output": "out/3-{id}"}));
    assert_has(rig.fails("submit --dry-run --gpus 2 -- true", 1), "2 whole GPUs");
    assert_eq!(rig.json("ps --all"), json!([]));

    let (_, jobs) = printed(&rig, "submit --json --begin 1h --each seed=1..600 -- echo {seed}");
    assert_eq!((ids(&jobs), &jobs[599]["command"][1]), ((1..=600).collect(), &json!("600")));
    assert_eq!(rig.ok("submit echo --json"), "601\n");
}

#[test]
fn an_error_has_a_code_in_json() {
    let rig = Rig::new(1);
    for (words, status, code) in [
        ("show --json 7", 1, "not_found"),
        ("submit --json --gpus 2 -- true", 1, "unsatisfiable"),
        ("submit --json --mem much -- true", 2, "invalid"),
        ("submit --json --from missing", 1, "invalid"),
        ("wait --json --any", 1, "not_found"),
    ] {
        let (found, error) = printed(&rig, words);
        assert_eq!((found, error["error"]["code"].as_str()), (Some(status), Some(code)), "{words}");
        assert!(error["error"]["message"].as_str().unwrap().len() > 10);
    }
}

#[test]
fn a_wait_can_end_with_the_first_job_or_at_a_timeout() {
    let rig = Rig::new(2);
    let slow = rig.hold("");
    let quick = rig.submit_script("", "until [ -e go ]; do sleep 0.05; done; exit 3");
    for words in ["--all", "--any", "1 2", "--any 1 2"] {
        assert_has(rig.fails(&format!("wait --timeout 100ms {words}"), 124), "timed out");
    }
    rig.write("go", "");
    let first = rig.output(&format!("wait --any {slow} {quick}"));
    assert_eq!((first.status.code(), text(&first.stdout)), (Some(1), format!("{quick}\n")));
    assert_eq!(ids(&printed(&rig, &format!("wait --any --json {slow} {quick}")).1), [quick]);
    let done = rig.submit("-- true");
    assert_eq!(rig.json(&format!("wait {done}"))[0]["state"], "succeeded");
    rig.ok(&format!("wait --timeout 0s {done}"));
    assert_eq!(rig.job(slow)["state"], "running");
}

#[test]
fn filters_narrow_what_is_listed_and_cancelled() {
    let rig = Rig::new(1);
    let failed = rig.submit("-- false");
    rig.ends(failed);
    let running = rig.hold("");
    let [first, second] = ["a", "b"].map(|name| rig.submit(&format!("--name {name} -- true")));
    assert_eq!(ids(&rig.json("ps --state failed,running")), [failed, running]);
    assert_eq!(ids(&rig.json("ps --user nobody-here")), [0; 0]);
    assert_has(rig.fails("ps --state asleep", 2), "queued");
    rig.ok("cancel --name b");
    assert_eq!(ids(&rig.json("ps")), [running, first]);
    rig.ok("cancel --state queued");
    assert_eq!(ids(&rig.json("ps --state cancelled")), [first, second]);
    rig.fails("cancel", 2);
    assert_eq!(rig.job(running)["state"], "running");
}
