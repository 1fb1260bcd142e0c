//! Jobs that train on the stand-in and can be moved, and what tests ask about them.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::rig::{Process, Rig, assert_has, until};

pub const RESTART: &str = "--move restart --signal USR1";
pub const LIVE: &str = "--move live";

impl Rig {
    /// With live moves allowed.
    pub fn proven(gpus: u32) -> Self {
        let rig = Self::new(gpus);
        assert_has(rig.ok("doctor"), "a test process was");
        rig
    }

    /// Returns once it has taken a step. `flags` are `testjob`'s.
    pub fn train(&self, options: &str, flags: &str) -> u64 {
        let id = self.submit_script(options, format!("exec testjob --train steps-$GPUYARD_JOB_ID {flags}"));
        self.progresses(id);
        id
    }

    pub fn steps(&self, id: u64) -> u64 {
        self.read(&format!("steps-{id}")).trim().parse().unwrap_or(0)
    }

    /// Each step checks its GPU memory, so this also shows that to be whole.
    #[track_caller]
    pub fn progresses(&self, id: u64) {
        let before = self.steps(id);
        until(&format!("job {id} takes steps"), || self.steps(id) > before + 1);
    }

    /// The jobs that have a booking on each GPU.
    pub fn bookings(&self) -> Vec<Vec<u64>> {
        let booked = |gpu: &Value| {
            let owners =
                gpu["owners"].as_array().unwrap().iter().filter(|owner| !owner["booked_bytes"].is_null());
            let mut jobs: Vec<_> = owners.map(|owner| owner["job"].as_u64().unwrap()).collect();
            jobs.sort();
            jobs
        };
        self.json("gpus").as_array().unwrap().iter().map(booked).collect()
    }

    /// Waits until both the daemon and a colleague's have just these jobs booked on each GPU.
    #[track_caller]
    pub fn has_booked(&self, expected: &[&[u64]]) {
        let colleague = self.colleague();
        until(&format!("the bookings are {expected:?}"), || {
            self.bookings() == expected && colleague.bookings() == expected
        });
    }

    pub fn inject(&self, call: &str, fault: &str) {
        self.edit_node(|node| node["checkpoint"]["faults"][call] = json!(fault));
    }

    pub fn heal(&self) {
        self.edit_node(|node| node["checkpoint"]["faults"] = json!({}));
    }

    /// Runs a command, and returns once the driver hangs in `call` on its account.
    pub fn hang_in(&self, call: &str, words: &str) -> Process {
        self.write("node/calls.log", "");
        self.inject(call, "HANG");
        let client = Process::start(self.command(words).stdout(Stdio::null()).stderr(Stdio::null()));
        until(&format!("the driver is in {call}"), || {
            self.read("node/calls.log").ends_with(&format!("{call}\n"))
        });
        client
    }

    /// Each attempt must have begun at the step where the one before saved.
    #[track_caller]
    pub fn has_lost_no_work(&self, id: u64) {
        let log = self.log(id);
        let figures = |label| log.lines().filter_map(|line| line.strip_prefix(label)).collect::<Vec<_>>();
        assert_eq!(figures("from step ")[1..], figures("saved step "), "{log}");
    }
}
