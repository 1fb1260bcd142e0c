//! The figures that are kept, and how neighbouring ones are merged as they age.

use serde::{Deserialize, Serialize};

use super::gpus::megabytes_in_use;
use super::{Metrics, SystemMetrics};
use crate::units::Millis;

/// MoveMethod over `span_ms`, which ended at `system.timestamp_ms`. It is stored, so fields are only added.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub span_ms: Millis,
    pub system: SystemMetrics,
    pub memory_peak_mb: Option<u64>,
    pub memory_total_mb: Option<u64>,
    /// Those that answered.
    pub gpus: Vec<GpuPoint>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuPoint {
    pub index: u32,
    pub utilization_percent: Option<f32>,
    pub memory_mb: Option<u64>,
    pub memory_peak_mb: Option<u64>,
    pub memory_total_mb: Option<u64>,
    pub power_watts: Option<f32>,
    pub temperature_celsius: Option<f32>,
}

/// The mean of the values that are there, each weighted by its span.
fn weighted<T>(items: &[(Millis, T)], value: impl Fn(&T) -> Option<f32>) -> Option<f32> {
    let present =
        items.iter().filter_map(|(span, item)| Some((f64::from(value(item)?), span.0.max(1) as f64)));
    let (sum, time) =
        present.fold((0.0, 0.0), |(sum, time), (value, span)| (sum + value * span, time + span));
    (time > 0.0).then(|| ((sum / time * 100.0).round() / 100.0) as f32)
}

fn weighted_size<T>(items: &[(Millis, T)], value: impl Fn(&T) -> Option<u64>) -> Option<u64> {
    weighted(items, |item| Some(value(item)? as f32)).map(|mean| mean.round() as u64)
}

impl Point {
    pub fn of(metrics: &Metrics, span: Millis) -> Self {
        let gpus = metrics.gpus.iter().filter(|gpu| !gpu.stale).map(|gpu| GpuPoint {
            index: gpu.index,
            utilization_percent: gpu.utilization_percent,
            memory_mb: megabytes_in_use(gpu),
            memory_peak_mb: megabytes_in_use(gpu),
            memory_total_mb: gpu.memory.as_ref().map(|memory| memory.total_memory_mb),
            power_watts: gpu.sensors.power_watts,
            temperature_celsius: gpu.sensors.temperature_celsius,
        });
        let system = metrics.system.clone();
        Self {
            span_ms: span,
            memory_peak_mb: system.memory_usage_mb,
            memory_total_mb: metrics.memory.as_ref().map(|memory| memory.total_memory_mb),
            system,
            gpus: gpus.collect(),
        }
    }

    pub fn end(&self) -> Millis {
        Millis(self.system.timestamp_ms)
    }

    pub fn start(&self) -> Millis {
        self.end() - self.span_ms
    }

    pub fn gpu(&self, index: u32) -> Option<&GpuPoint> {
        self.gpus.iter().find(|gpu| gpu.index == index)
    }

    /// One point for several. Peaks stay peaks.
    pub fn merge(points: &[Self]) -> Self {
        let systems: Vec<_> = points.iter().map(|point| (point.span_ms, &point.system)).collect();
        let mut indexes: Vec<u32> =
            points.iter().flat_map(|point| &point.gpus).map(|gpu| gpu.index).collect();
        indexes.sort_unstable();
        indexes.dedup();
        let gpu = |index| {
            let seen: Vec<_> =
                points.iter().filter_map(|point| Some((point.span_ms, point.gpu(index)?))).collect();
            GpuPoint {
                index,
                utilization_percent: weighted(&seen, |gpu| gpu.utilization_percent),
                memory_mb: weighted_size(&seen, |gpu| gpu.memory_mb),
                memory_peak_mb: seen.iter().filter_map(|(_, gpu)| gpu.memory_peak_mb).max(),
                memory_total_mb: seen.iter().filter_map(|(_, gpu)| gpu.memory_total_mb).max(),
                power_watts: weighted(&seen, |gpu| gpu.power_watts),
                temperature_celsius: weighted(&seen, |gpu| gpu.temperature_celsius),
            }
        };
        Self {
            span_ms: points.iter().map(|point| point.span_ms).sum(),
            system: SystemMetrics {
                cpu_utilization: weighted(&systems, |system| system.cpu_utilization),
                memory_usage_mb: weighted_size(&systems, |system| system.memory_usage_mb),
                gpu_utilization: weighted(&systems, |system| system.gpu_utilization),
                gpu_memory_mb: weighted_size(&systems, |system| system.gpu_memory_mb),
                network_bandwidth_mbps: weighted(&systems, |system| system.network_bandwidth_mbps),
                disk_io_mbps: weighted(&systems, |system| system.disk_io_mbps),
                temperature_celsius: weighted(&systems, |system| system.temperature_celsius),
                power_watts: weighted(&systems, |system| system.power_watts),
                timestamp_ms: points.last().map_or(0, |point| point.system.timestamp_ms),
            },
            memory_peak_mb: points.iter().filter_map(|point| point.memory_peak_mb).max(),
            memory_total_mb: points.iter().filter_map(|point| point.memory_total_mb).max(),
            gpus: indexes.into_iter().map(gpu).collect(),
        }
    }
}

/// `count` equal stretches from `from` to `to`, each with the mean of the points that overlap it. The points are in order.
pub fn resample(
    points: &[Point],
    from: Millis,
    to: Millis,
    count: usize,
    value: impl Fn(&Point) -> Option<f32>,
) -> Vec<Option<f32>> {
    let edge = |step: usize| from + Millis((to - from).0 * step as u64 / count as u64);
    let stretch = |step: usize| {
        let (start, end) = (edge(step), edge(step + 1));
        let later = &points[points.partition_point(|point| point.end() <= start)..];
        let overlap = |point: &Point| point.end().min(end) - point.start().max(start);
        let within: Vec<_> = later
            .iter()
            .take_while(|point| point.start() < end)
            .map(|point| (overlap(point), point))
            .collect();
        weighted(&within, |point| value(point))
    };
    (0..count).map(stretch).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(end: u64, span: u64, percent: Option<f32>, megabytes: u64) -> Point {
        let memory = Some(megabytes);
        let gpu = GpuPoint {
            utilization_percent: percent,
            memory_mb: memory,
            memory_peak_mb: memory,
            ..GpuPoint::default()
        };
        let system = SystemMetrics { timestamp_ms: end * 1000, ..SystemMetrics::default() };
        Point { span_ms: Millis::seconds(span), system, gpus: vec![gpu], ..Point::default() }
    }

    #[test]
    fn a_merge_weighs_by_time_keeps_the_peak_and_invents_nothing() {
        let merged = Point::merge(&[
            point(1, 1, Some(100.0), 900),
            point(4, 3, Some(0.0), 100),
            point(8, 4, None, 100),
        ]);
        let gpu = &merged.gpus[0];
        assert_eq!(
            (gpu.utilization_percent, gpu.memory_mb, gpu.memory_peak_mb),
            (Some(25.0), Some(200), Some(900))
        );
        assert_eq!((gpu.power_watts, merged.start(), merged.end()), (None, Millis::ZERO, Millis::seconds(8)));
    }

    #[test]
    fn a_gap_stays_a_gap() {
        let points = [point(4, 4, Some(50.0), 0), point(7, 1, Some(10.0), 0), point(8, 1, Some(30.0), 0)];
        let busy =
            resample(&points, Millis::ZERO, Millis::seconds(8), 4, |point| point.gpus[0].utilization_percent);
        assert_eq!(busy, [Some(50.0), Some(50.0), None, Some(20.0)]);
    }
}
