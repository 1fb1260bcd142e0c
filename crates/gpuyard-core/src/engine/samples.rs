//! What each sample says of the jobs that run.

use super::watch::Link;
use super::{AttemptAction, Engine, ShimOrder};
use crate::job::JobState;
use crate::metrics::usage::Consumer;
use crate::units::Bytes;

impl Engine {
    pub(super) fn take_sample(&mut self, jobs: Vec<(String, Consumer)>, processes: &[Consumer]) {
        self.account_for_sample(jobs.iter().map(|(_, usage)| usage).chain(processes));
        for (token, usage) in jobs {
            if usage.own {
                self.take_usage(&token, usage);
            }
        }
    }

    fn take_usage(&mut self, token: &str, usage: Consumer) {
        let Some(job) = self.jobs.with_attempt(token) else { return };
        let id = job.id;
        let Some(watch) = self.watches.get_mut(&id) else { return };
        watch.host_work.record(&job.totals, &usage.totals, self.now);
        // One that is moving or suspended is meant to stand still.
        let news = if job.label() == JobState::Running {
            watch.stall.observe(&usage, self.settings.stall_after, self.now)
        } else {
            watch.stall = Default::default();
            Vec::new()
        };
        // The shim can't see that for itself without asking the driver all the time.
        let tells_of_gpu_use = watch.link == Link::Connected
            && !watch.has_told_of_gpu_use
            && usage.totals.gpu_memory_peak_bytes > Some(Bytes::ZERO);
        watch.has_told_of_gpu_use |= tells_of_gpu_use;
        self.jobs.set_totals(id, &usage.totals);
        self.scout(id, &usage);
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.usage = Some(Box::new(usage));
        }
        if tells_of_gpu_use {
            self.act(id, AttemptAction::Order(ShimOrder::UsedGpu));
        }
        for (event, reason) in news {
            self.announce(id, event, Some(reason));
        }
    }
}
