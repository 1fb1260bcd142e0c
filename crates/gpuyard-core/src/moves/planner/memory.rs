//! Moving a job off a GPU whose memory is about to run out.

use std::collections::BTreeSet;

use super::{Gpu, Planner};
use crate::moves::Purpose;
use crate::request::Needs;
use crate::units::{Bytes, Millis};

/// Memory that would run out within this many seconds, plus twice a move's, is acted on.
const WARNING: f64 = 60.0;

impl Planner<'_> {
    pub(super) fn avert_shortages(&mut self) {
        let patience = self.rebalancer.settings.patience;
        if !self.rebalancer.growth.values().any(|growth| growth.rate(patience, |_| true) > 0.0) {
            return;
        }
        let gpus = self.gpus();
        for gpu in &gpus {
            self.avert_shortage(gpu, &gpus);
        }
    }

    /// The seconds until its memory is full, if it fills at all.
    fn time_left(&self, gpu: &Gpu) -> Option<f64> {
        let rate = self.rebalancer.growth.get(&gpu.key)?.rate(self.rebalancer.settings.patience, |_| true);
        (rate > 0.0).then_some(gpu.free?.0 as f64 / rate)
    }

    fn avert_shortage(&mut self, gpu: &Gpu, gpus: &[Gpu]) {
        let (Some(left), Some(growth)) = (self.time_left(gpu), self.rebalancer.growth.get(&gpu.key)) else {
            return;
        };
        let settings = self.rebalancer.settings;
        let calm: BTreeSet<_> = gpus
            .iter()
            .filter(|other| self.time_left(other).is_none_or(|left| left > 4.0 * WARNING))
            .map(|other| &other.key)
            .collect();
        let mut plans = Vec::new();
        for job in self.jobs_on(&gpu.key) {
            let cost = self.rebalancer.cost(job);
            let warning = WARNING + 2.0 * cost;
            if left > warning || job.bytes == Bytes::ZERO || !self.candidates.has_rested(job, cost) {
                continue;
            }
            // Where it goes, it must have longer than it has here.
            let own_rate = growth.rate(settings.patience, |user| user == Some(job.job));
            let grown = job.bytes + Bytes((own_rate * warning) as u64);
            let needs = Needs { mem: job.needs.mem.map(|mem| mem.max(grown)), ..job.needs.clone() };
            if let Some(target) = self.place(job.job, &needs, |key| *key != gpu.key && calm.contains(key)) {
                let at_risk = (self.context.now - job.started + settings.horizon).as_duration().as_secs_f64();
                let reason =
                    format!("GPU {} would run out of memory in {}", gpu.label, Millis::seconds(left as u64));
                plans.push((
                    job.priority,
                    self.plan_of_one(job, target, Purpose::Memory, reason, Some(at_risk)),
                ));
            }
        }
        self.accept_best(plans);
    }
}
