//! The local API as another program would use it: lines of JSON on the daemon's socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::Rig;

struct Socket(BufReader<UnixStream>);

impl Socket {
    fn to(rig: &Rig) -> Self {
        rig.ok("ps");
        let stream = UnixStream::connect(rig.path("home/gpuyard.sock")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(BufReader::new(stream))
    }

    fn send(&mut self, id: u64, request: Value) {
        self.send_line(json!({"version": 4, "newest": 99, "id": id, "request": request}));
    }

    fn send_line(&mut self, line: Value) {
        writeln!(self.0.get_mut(), "{line}").unwrap();
    }

    fn receive(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }
}

#[test]
fn requests_on_one_connection_are_answered_each_under_its_id() {
    let rig = Rig::without_gpus();
    let job = rig.submit("-- sleep 600");
    let mut socket = Socket::to(&rig);
    socket.send(1, json!({"wait": [job]}));
    socket.send(2, json!({"show": 999}));
    let refusal = socket.receive();
    assert_eq!((&refusal["id"], &refusal["reply"]["error"]["code"]), (&json!(2), &json!("not_found")));
    rig.ok(&format!("cancel {job}"));
    assert_eq!(socket.receive(), json!({"id": 1, "reply": {"jobs": {"jobs": [], "more": false}}}));
}

#[test]
fn a_connection_has_only_so_many_requests_open() {
    let rig = Rig::without_gpus();
    let job = rig.submit("-- sleep 600");
    let mut socket = Socket::to(&rig);
    for id in 1..=65 {
        socket.send(id, json!({"wait": [job]}));
    }
    let refusal = socket.receive();
    assert_eq!((&refusal["id"], &refusal["reply"]["error"]["code"]), (&json!(65), &json!("limit_reached")));
}

#[test]
fn the_first_releases_clients_get_its_replies_and_newer_ones_a_code() {
    let rig = Rig::without_gpus();
    let mut socket = Socket::to(&rig);
    socket.send_line(json!({"version": 4, "request": {"show": 999}}));
    assert_eq!(
        socket.receive(),
        json!({"refused": "there is no job 999; `gpuyard ps --all` lists the jobs"})
    );
    socket.send_line(json!({"version": 99, "id": 1, "request": "overview"}));
    assert_eq!(socket.receive()["reply"]["error"]["code"], "unsupported_version");
}

#[test]
fn a_subscriber_is_told_of_each_state_that_a_job_enters() {
    let rig = Rig::new(1);
    let first = rig.hold("");
    let mut socket = Socket::to(&rig);
    socket.send(5, json!("subscribe"));
    assert_eq!(socket.receive(), json!({"id": 5, "reply": "subscribed"}));
    let second = rig.submit("-- false");
    rig.ok(&format!("cancel {first}"));
    for (job, state) in [(second, "queued"), (first, "cancelled"), (second, "running"), (second, "failed")] {
        let line = socket.receive();
        let event = &line["reply"]["event"];
        assert_eq!((&line["id"], &event["job"], &event["state"]), (&json!(5), &json!(job), &json!(state)));
    }
}
