//! The first release stored a label and flags. Each combination that it wrote is a state, and is written back the same.

use gpuyard_core::job::{Job, State};
use serde_json::{Value, json};

type Test = fn(&State) -> bool;

fn record(fields: &Value) -> Value {
    let mut record = json!({
        "id": 1, "request": {}, "options": {}, "client": null, "needs": null, "grace": 10_000, "attempt": null, "devices": [],
        "restarts": 0, "cancelling": null, "exit_code": null, "reason": null, "warnings": [], "submitted": 5, "started": null,
        "ended": null, "log_bytes": null,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    record
}

#[test]
fn every_stored_state_is_read_and_written_unchanged() {
    let grant = json!({"node": 0, "bookings": [], "cpus": 0, "ram": 0, "ram_baseline": 0, "until": null});
    let attempt = json!({"token": "1-0", "boot_id": "b", "grant": grant, "mask": null, "charge": [0.5, 7], "clock_offset": null});
    let view = json!({
        "job": 1, "means": "live", "purpose": "request", "reason": "r", "from": [0], "to": [], "began_ms": 6, "took_ms": null,
        "outcome": null, "problem": null, "warning": null, "exit_code": null,
    });
    let flight =
        json!({"ticket": 9, "view": view, "source": grant, "target": null, "bytes": 0, "stage": "leaving"});
    let image = json!({"process": {"pid": 2, "start": 3, "namespace": 4}, "source": "GPU-0", "bytes": 1, "room": 2, "is_pinned": false});
    let saved = json!({"reason": "r", "wakes": true, "image": null});
    let frozen = json!({"reason": "r", "wakes": false, "image": image});
    let cases: [(Value, Test); 7] = [
        (json!({"state": "queued", "is_held": true}), |state| matches!(state, State::Queued { held: true })),
        (json!({"state": "running", "attempt": attempt, "cancelling": "why"}), |state| {
            matches!(state, State::Running(_))
        }),
        (json!({"state": "moving", "attempt": attempt, "flight": flight}), |state| {
            matches!(state, State::Moving { .. })
        }),
        (json!({"state": "suspended", "suspension": saved}), |state| matches!(state, State::Suspended(_))),
        (json!({"state": "suspended", "attempt": attempt, "suspension": frozen}), |state| {
            matches!(state, State::Checkpointed { .. })
        }),
        (json!({"state": "moving", "attempt": attempt, "suspension": frozen, "flight": flight}), |state| {
            matches!(state, State::Resuming { .. })
        }),
        (json!({"state": "lost", "exit_code": 3, "reason": "r", "ended": 8, "blocked_by": 0}), |state| {
            matches!(state, State::Ended(_))
        }),
    ];
    for (fields, is_expected) in cases {
        let job: Job = serde_json::from_value(record(&fields)).unwrap();
        assert!(is_expected(job.state()), "{fields} gives {:?}", job.state());
        let written = serde_json::to_value(&job).unwrap();
        for (name, value) in fields.as_object().unwrap() {
            assert_eq!(&written[name], value, "{name} of {fields}");
        }
    }
}
