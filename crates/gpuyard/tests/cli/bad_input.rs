use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use crate::rig::{Rig, assert_has, succeed, text};

#[test]
fn a_bad_flag_names_itself_and_the_cause() {
    let rig = Rig::new(1);
    for (flag, cause) in [
        ("--mem 20", "needs a unit"),
        ("--mem 0G", "more than zero"),
        ("--mem -1G", "a number and a unit"),
        ("--ram lots", "a number and a unit"),
        ("--time 90", "like 90s"),
        ("--gpus -1", "whole number"),
        ("--cpus nan", "number of cores"),
        ("--max-running some", "whole number"),
        ("--signal NOPE", "such as TERM"),
        ("--after first", "whole number"),
        ("--after 77", "no job 77"),
        ("--retries 1001", "limited to 1000"),
        ("--gpus 0 --mem 1G", "can't go with"),
        ("--memory 1G", "'--mem'"),
    ] {
        let said = rig.fails(&format!("run {flag} -- true"), 125);
        assert_has(&said, cause);
        assert_has(&said, flag.split(' ').next().unwrap());
    }
    rig.fails("run", 125);
    rig.fails("submit --mem 20 -- true", 2);
    assert_eq!(rig.ok("ps --all --json").trim(), "[]");
}

#[test]
fn a_likely_slip_is_pointed_out() {
    let rig = Rig::without_gpus();
    let said = |words| text(&rig.output(words).stderr);
    assert_has(said("run true --mem=2G"), "--mem comes after the command");
    assert!(!said("run -- true --mem 2G").contains("--mem"));
    assert_has(rig.fails("drain GPU-8d1f", 2), "a GPU's index");
    assert_has(rig.fails("drain", 2), "drain --by <WHEN>");
    assert_has(rig.fails("metrics --since 2999-01-01", 1), "before now");
    rig.ok("metrics --since 2020-01-01");
    rig.ok("run --group lr -- true");
    assert_has(said("ps --group lr"), "no job of group lr is running");
}

#[test]
fn the_help_of_every_command_has_an_example_of_it() {
    let rig = Rig::without_gpus();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let help = rig.ok(format!("{command}--help").trim());
        let section = |heading| help.split("\n\n").find_map(|part| part.strip_prefix(heading));
        let examples = section("Examples:\n").unwrap_or_else(|| panic!("`{command}` has no examples"));
        assert_has(examples, format!("gpuyard {command}").trim());
        let names = section("Commands:\n").unwrap_or_default().lines();
        let names = names.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        commands.extend(
            names.filter(|name| !["", "help"].contains(name)).map(|name| format!("{command}{name} ")),
        );
    }
}

#[test]
fn an_impossible_request_is_refused_at_once_naming_what_there_is() {
    let mut rig = Rig::new(2);
    for flags in ["--gpus 3", "--mem 87G", "--model a100"] {
        assert_has(
            rig.fails(&format!("submit {flags} -- true"), 1),
            "this machine has 2 × Stand-in H100 (80G)",
        );
    }
    rig.ok("run --mem 85GB -- true");
    rig.variables.push(("CUDA_VISIBLE_DEVICES", "7".into()));
    assert_has(rig.fails("submit -- true", 1), "names no GPU here");
}

#[test]
fn an_unknown_id_changes_nothing() {
    let rig = Rig::without_gpus();
    let job = rig.hold("");
    for words in ["show 99", "logs 99", "wait 1 99", "cancel 1 99"] {
        assert_has(rig.fails(words, 1), "there is no job 99");
    }
    assert_has(rig.fails("show 18446744073709551615", 2), "whole number");
    assert_eq!(rig.job(job)["state"], "running");
}

#[test]
fn a_bad_config_never_replaces_a_good_one() {
    let rig = Rig::without_gpus();
    rig.configure("[queue]\nmax_jobs = 1");
    rig.hold("");
    rig.configure("[queue]\nmax_jobs = many");
    let said = rig.fails("submit -- true", 1);
    assert_has(&said, "config.toml:4: `max_jobs = many`");
    assert_has(&said, "the queue is full");
    rig.ok("daemon stop");
    assert_has(rig.fails("ps", 1), "config.toml:4");
    assert_has(text(&rig.output("doctor").stdout), "config.toml:4");
    rig.configure("");
    assert_eq!(rig.submit("-- true"), 2);
}

#[test]
fn malformed_and_oversized_requests_are_refused() {
    let rig = Rig::without_gpus();
    rig.ok("ps");
    let pid = rig.daemon_pid();
    let answer = |request: &[u8]| {
        let mut socket = UnixStream::connect(rig.path("home/gpuyard.sock")).unwrap();
        _ = socket.write_all(request);
        BufReader::new(socket).lines().next().unwrap().unwrap()
    };
    assert_has(answer(b"\xff\0hello\n"), "malformed");
    assert_has(answer(b"{\"version\":999,\"request\":{\"show\":1}}\n"), "daemon stop");
    assert_has(answer(b"{\"version\":4,\"request\":{\"show\":18446744073709551615}}\n"), "refused");
    assert_has(answer(&vec![b'['; 33 << 20]), "limited to 32M");
    assert_eq!(rig.daemon_pid(), pid);
}

#[test]
fn names_stay_text_in_a_terminal() {
    let rig = Rig::new(1);
    let name = "a\x1b[2J\x07\nb";
    succeed(rig.command("submit --name").args([name, "--", name]));
    let said = rig.fails("wait 1", 1) + &rig.ok("ps --all") + &rig.ok("show 1");
    assert!(!said.contains(['\x1b', '\x07']), "{said:?}");
    assert_eq!(rig.job(1)["name"], name);
}
