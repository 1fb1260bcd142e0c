//! Chrome's trace event format, which Perfetto reads too.

use gpuyard_core::phases::ring::Ring;
use gpuyard_core::phases::timeline::Lane;
use serde_json::{Value, json};

/// Times are on the machine's monotonic clock, so that they line up with the job's own.
pub fn events(rings: &[Ring], lanes: &[Lane]) -> Value {
    let origin = rings.iter().map(Ring::started).fold(f64::MAX, f64::min);
    let of_lane = |lane: &Lane| {
        let name = json!({"ph": "M", "name": "process_name", "pid": lane.rank, "args": {"name": format!("rank {}", lane.rank)}});
        let spans = lane.spans.iter().map(|span| {
            json!({
                "ph": "X", "name": span.phase, "cat": "host", "pid": lane.rank, "tid": 0,
                "ts": (origin + span.start) * 1e6, "dur": (span.end - span.start) * 1e6,
                "args": {"waits_for_gpu": span.waits_for_gpu},
            })
        });
        [name].into_iter().chain(spans).collect::<Vec<_>>()
    };
    json!({"displayTimeUnit": "ms", "traceEvents": lanes.iter().flat_map(of_lane).collect::<Vec<_>>()})
}
