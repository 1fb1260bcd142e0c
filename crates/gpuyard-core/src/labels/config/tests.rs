use std::time::Duration;

use super::*;
use crate::labels::{MigStrategy, SharingMethod};

const SHARED: &str = "version: v1\nflags:\n  migStrategy: mixed\n  gfd: {sleepInterval: 1m30s}\nsharing:\n  timeSlicing:\n    \
    resources:\n    - {name: gpu, replicas: 4}\n    - {name: nvidia.com/gpu, replicas: 9}\n";

fn parse(text: &str) -> ConfigFile {
    ConfigFile::parse(text.as_bytes()).unwrap()
}

#[test]
fn it_reads_the_same_however_it_was_saved() {
    let clean = parse(SHARED);
    assert_eq!(clean.sharing, Sharing::of_gpus(SharingMethod::TimeSlicing, 4));
    assert_eq!((clean.sleep_interval, clean.warnings.len()), (Some(Some(Duration::from_secs(90))), 0));
    assert_eq!(LabelConfig::from_yaml(SHARED).unwrap().mig_strategy, MigStrategy::Mixed);
    let utf16: Vec<u8> = format!("\u{feff}{SHARED}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(ConfigFile::parse(&utf16).unwrap(), clean);
    for variant in [
        format!("\u{feff}{}", SHARED.replace('\n', "\r\n")),
        format!("# note\n---\n{SHARED}---\nversion: v2\n"),
        SHARED.replace("flags", "FLAGS").replace("migS", "MIGs").replace("timeSlicing", "timeslicing"),
    ] {
        assert_eq!(parse(&variant), clean, "{variant}");
    }
    assert_eq!(parse(""), ConfigFile::default());
    assert_eq!(parse("{\"flags\":\t{\"gfd\": {\"oneshot\": true}}}").oneshot, Some(true));
    assert_eq!(parse("flags: {failOnInitError: no}").fail_on_init_error, Some(false));
}

#[test]
fn an_error_names_the_place_and_the_cause() {
    let entry = |fields: &str| format!("sharing: {{mps: {{resources: [{{{fields}}}]}}}}");
    for (text, expected) in [
        ("version: v2".to_owned(), "version is \"v2\", and it must be v1"),
        ("a: 1\nflags: [}".to_owned(), "line 2"),
        ("just words".to_owned(), "the whole file is \"just words\""),
        (
            "flags: {gfd: {oneshot: 'true'}}".to_owned(),
            "flags.gfd.oneshot is \"true\", and it must be true or false",
        ),
        ("flags: {gfd: {sleepInterval: '60'}}".to_owned(), "sleepInterval is \"60\", and it must be a time"),
        ("flags: {plugin: {passDeviceSpecs: 3}}".to_owned(), "flags.plugin.passDeviceSpecs is 3"),
        ("flags: {gfd: {outputFile: 1}}".to_owned(), "flags.gfd.outputFile is 1, and it must be text"),
        ("sharing: {timeSlicing: {}}".to_owned(), "sharing.timeSlicing.resources is missing"),
        (entry("name: gpu, replicas: 1"), "sharing.mps.resources[0].replicas is 1, and it must be 2 or more"),
        (entry("name: GPU, replicas: 2"), "resources[0].name is \"GPU\""),
        (entry("name: gpu, replicas: 2, devices: [GPU-1]"), "resources[0].devices is a list"),
        ("resources: {gpus: [{name: a}]}".to_owned(), "resources.gpus[0].pattern is missing"),
    ] {
        let error = ConfigFile::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn size_nesting_and_aliases_are_limited() {
    let level = |n| format!("a{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(9));
    let laughs = format!("a0: &a0 x\n{}", (0..12).map(level).collect::<String>());
    for (text, expected) in [
        ("#".repeat(LARGEST + 1), "1 MiB"),
        (format!("a: {}{}", "[".repeat(40), "]".repeat(40)), "32 levels"),
        (format!("a: {}", "[".repeat(100_000)), "32 levels"),
        (laughs, "aliases"),
    ] {
        let error = ConfigFile::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(parse("a: &on {oneshot: true}\nflags: {gfd: {<<: *on}}").oneshot, Some(true));
}

#[test]
fn what_is_ignored_is_pointed_out() {
    let file = parse(&format!("{SHARED}    renamebydefault: true\nflag: 1"));
    assert!(!file.sharing.renamed);
    assert!(file.warnings[0].contains("sharing.timeSlicing.renamebydefault; letter case matters"));
    assert!(file.warnings[1].ends_with("ignored: flag"));
}
