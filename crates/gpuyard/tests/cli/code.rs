//! Which code a job ran, and `--snapshot` with shell scripts. `suites/test_snapshots.py` has Python's ways to import.

use std::fs;

use serde_json::json;

use crate::rig::{Rig, assert_has, succeed, text, until};

fn shell(rig: &Rig, script: &str) -> String {
    succeed(rig.program("sh").args(["-ec", script]).current_dir(rig.path("repo")))
}

const COMMIT: &str = "git add -A; git -c user.name=a -c user.email=a@example.org commit -qm x";

/// It has one GPU, which the job with id 1 holds.
fn checkout() -> Rig {
    let rig = Rig::new(1);
    fs::create_dir(rig.path("repo")).unwrap();
    shell(
        &rig,
        &format!("git init -q; echo data > .gitignore; mkdir data; echo 'echo one' > t.sh; {COMMIT}"),
    );
    rig.hold("");
    rig
}

fn submit(rig: &Rig, words: &str) -> u64 {
    shell(rig, &format!("gpuyard submit {words}")).lines().last().unwrap().parse().unwrap()
}

#[test]
fn a_job_says_if_its_code_had_changed_and_neither_a_commit_nor_an_output_is_a_change() {
    for (meanwhile, has_changed) in [
        ("echo 'echo three' > t.sh", true),
        ("echo pass > new.py", true),
        ("mkdir -p a/b; echo pass > a/b/new.py", true),
        ("git checkout -q t.sh", true),
        (&format!("echo 'echo three' > t.sh; {COMMIT}"), true),
        (COMMIT, false),
        ("touch t.sh; mkdir runs; echo 1 > runs/loss.csv; echo 1 > data/x.py", false),
    ] {
        let rig = checkout();
        let commit = shell(&rig, "echo 'echo two' > t.sh; git rev-parse HEAD");
        let id = submit(&rig, "-- sh t.sh");
        assert_eq!(rig.job(id)["code"]["changed"], json!(null));
        shell(&rig, &format!("{meanwhile}; gpuyard cancel 1"));
        let said = text(&rig.output(&format!("wait {id}")).stderr);
        let code = &rig.job(id)["code"];
        assert_eq!(
            (&code["commit"], &code["dirty"], &code["changed"]),
            (&json!(commit.trim()), &json!(true), &json!(has_changed)),
            "{meanwhile}"
        );
        assert_eq!(said.contains("the code had changed"), has_changed);
        assert_eq!(rig.ok(&format!("show {id}")).contains("it had changed"), has_changed);
        assert_eq!(rig.job(1)["code"], json!(null));
    }
}

#[test]
fn a_rerun_records_the_mended_code() {
    let rig = checkout();
    let id = submit(&rig, "--gpus 0 -- sh mended.sh");
    assert_eq!(rig.ends(id)["state"], "failed");
    let commit = shell(&rig, &format!("touch mended.sh; {COMMIT}; git rev-parse HEAD"));
    rig.ok(&format!("rerun {id}"));
    let code = &rig.ends(id)["code"];
    assert_eq!((&code["commit"], &code["changed"]), (&json!(commit.trim()), &json!(false)));
}

#[test]
fn a_snapshot_runs_what_was_submitted_on_real_data_and_leaves_the_repository_alone() {
    let rig = checkout();
    shell(
        &rig,
        r#"echo 'echo edited; sh inner.sh; ./tool; cat "$(dirname "$0")/data/x"; echo $1 > out-$1' > t.sh
        echo 'echo inner' > inner.sh; printf '#!/bin/sh\necho tool' > tool; chmod +x tool; echo old > data/x"#,
    );
    let repository = || shell(&rig, "find .git -type f -printf '%p %s %T@\n' | sort");
    let before = repository();
    let last = submit(&rig, "--snapshot --each n=1..3 -- sh t.sh {n}");
    let direct = submit(&rig, "--snapshot -- ./tool");
    assert_eq!(repository(), before);
    shell(
        &rig,
        "for script in t.sh tool; do printf '#!/bin/sh\necho later' > $script; done; rm inner.sh; echo new > data/x",
    );
    rig.ok("cancel 1");
    rig.ok("wait --group sweep-2");
    rig.ends(direct);
    assert_eq!(
        [rig.log(last), rig.log(direct), rig.read("repo/out-3")],
        ["edited\ninner\ntool\nnew\n", "tool\n", "3\n"]
    );
    assert_eq!(shell(&rig, "find $GPUYARD_HOME -path '*/code/*/*' -type f -printf '%f\n'"), "snapshot.tar\n");
}

#[test]
fn what_a_job_writes_beside_its_code_comes_to_the_real_folder() {
    let rig = checkout();
    shell(
        &rig,
        r#"echo a > notes; echo a > table; echo 'cd "$(dirname "$0")"; mkdir -p runs/1; echo w > runs/1/model
        ln -s runs/1 latest; cp -p t.sh runs/1; echo job >> notes; echo job >> table; echo up > ../beside' > t.sh"#,
    );
    let id = submit(&rig, "--snapshot -- sh t.sh");
    shell(&rig, "echo mine >> notes; gpuyard cancel 1");
    assert_has(rig.ends(id)["warnings"].to_string(), &format!("notes.job-{id}-"));
    assert_eq!(
        shell(&rig, "cat latest/model table notes notes.job-* ../beside; cmp t.sh runs/1/t.sh"),
        "w\na\njob\na\nmine\na\njob\nup\n"
    );
}

#[test]
fn what_a_job_had_written_when_its_shim_was_killed_comes_back_with_its_next_attempt() {
    let rig = checkout();
    shell(&rig, r#"echo 'cd "$(dirname "$0")"; cat saved && exit; echo step > saved; kill -9 $PPID' > t.sh"#);
    let id = submit(&rig, "--snapshot --gpus 0 --retries 1 -- sh t.sh");
    assert_eq!((&rig.ends(id)["state"], rig.read("repo/saved")), (&json!("succeeded"), "step\n".to_owned()));
}

#[test]
fn no_job_replaces_a_real_file_that_it_has_not_seen() {
    let rig = checkout();
    rig.write("old", "old\n");
    shell(
        &rig,
        r#"echo 'cd "$(dirname "$0")"; echo $1 >> results; echo $1 >> ../old; 
        until [ -e "$OLDPWD/../go" ]; do echo > "$OLDPWD/../up-$1"; sleep 0.05; done' > t.sh"#,
    );
    submit(&rig, "--snapshot --gpus 0 --each n=1..2 -- sh t.sh {n}");
    until("both have written", || rig.path("up-1").exists() && rig.path("up-2").exists());
    shell(&rig, "echo mine > results; touch ../go; gpuyard wait --group sweep-2");
    assert_eq!(shell(&rig, "cat results; sort results.job-*; sort ../old"), "mine\n1\n2\n1\n2\nold\n");
}

#[test]
fn a_retry_goes_on_from_what_it_wrote_and_a_recorded_path_outlasts_the_copy() {
    let rig = checkout();
    shell(
        &rig,
        r#"echo 0 > step; chmod 600 step; echo a > a; echo b > b; mkdir ../far; ln -s ../far near
        echo 'cd "$(dirname "$0")"; cp -p a b; mkdir -p empty; step=$(cat step); echo $((step + 1)) > step
        echo $PWD/step > near/path; gpuyard submit --gpus 0 --begin 1h -- true; [ $step = 2 ]' > t.sh"#,
    );
    let job = rig.ends(submit(&rig, "--snapshot --gpus 0 --retries 2 -- sh t.sh"));
    assert_eq!(job["state"], "succeeded");
    assert_eq!(shell(&rig, "cat b $(cat near/path); stat -c %a step; rmdir empty"), "a\n3\n600\n");
    assert_eq!(rig.job(3)["cwd"], job["cwd"]);
}

#[test]
fn a_folder_that_has_become_a_link_and_a_new_json_file_stay_real() {
    let rig = checkout();
    shell(
        &rig,
        &format!(
            r#"mkdir d; echo old > d/x; {COMMIT}; mv d ../d; ln -s ../d d; echo old > stats.json
        echo 'cat "$(dirname "$0")/d/x" "$1"' > t.sh"#
        ),
    );
    let id = submit(&rig, "--snapshot -- sh t.sh stats.json");
    shell(&rig, "echo new > d/x; echo new > stats.json; gpuyard cancel 1");
    rig.ends(id);
    assert_eq!(rig.log(id), "new\nnew\n");
}

#[test]
fn what_a_snapshot_cannot_hold_is_refused_at_once() {
    let rig = checkout();
    assert_has(rig.fails("submit --snapshot -- true", 1), "needs a git checkout");
    for (script, problem) in [
        ("gpuyard submit --snapshot -- docker run image train", "container"),
        ("GPUYARD_HOOK=0 gpuyard submit --snapshot -- true", "needs the hook"),
        ("truncate -s 600M model.pt; gpuyard submit --snapshot -- true", "such as model.pt (600M)"),
    ] {
        assert_has(shell(&rig, &format!("! ({script}) 2>&1")), problem);
    }
    assert_eq!(rig.json("ps").as_array().unwrap().len(), 1);
}
