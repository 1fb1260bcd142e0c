//! What can be said of a memory from the amount in use alone.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{NodeMemoryStats, rate};
use crate::units::{Bytes, Millis};

const PRESSURE_FROM: f32 = 0.8;

/// From 0 at 80% in use to 1 when full.
pub fn pressure(used: Bytes, total: Bytes) -> f32 {
    ((used.0 as f32 / total.0.max(1) as f32 - PRESSURE_FROM) / (1.0 - PRESSURE_FROM)).clamp(0.0, 1.0)
}

/// By `node_id`.
#[derive(Debug, Default)]
pub struct Levels(BTreeMap<String, Level>);

#[derive(Debug, Clone, Copy)]
struct Level {
    at: Duration,
    used: Bytes,
    peak: Bytes,
}

impl Levels {
    pub fn raise_peak(&mut self, node_id: &str, used: Bytes) {
        if let Some(level) = self.0.get_mut(node_id) {
            level.peak = level.peak.max(used);
        }
    }

    pub fn measure(
        &mut self,
        at: Duration,
        timestamp: Millis,
        node_id: String,
        total: Bytes,
        used: Bytes,
    ) -> NodeMemoryStats {
        let used = used.min(total);
        let before = self.0.get(&node_id).copied().unwrap_or(Level { at, used, peak: used });
        let (peak, time) = (before.peak.max(used), at.saturating_sub(before.at));
        self.0.insert(node_id.clone(), Level { at, used, peak });
        NodeMemoryStats {
            node_id,
            total_memory_mb: total.0 >> 20,
            allocated_memory_mb: used.0 >> 20,
            peak_memory_mb: peak.0 >> 20,
            free_memory_mb: (total.0 >> 20) - (used.0 >> 20),
            utilization_percent: 100.0 * (used.0 as f32 / total.0.max(1) as f32),
            pressure_score: pressure(used, total),
            fragmentation: None,
            allocation_failures: None,
            allocation_rate_mbps: rate((used - before.used).0, time),
            deallocation_rate_mbps: rate((before.used - used).0, time),
            timestamp_ms: timestamp.0,
        }
    }
}
