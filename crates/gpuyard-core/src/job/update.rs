//! Second thoughts about a job's request.

use serde::{Deserialize, Serialize};

use super::Job;
use crate::policy::sizing::{Estimate, Guess, Signature};
use crate::request::Auto;
use crate::selector::Selector;
use crate::units::{Bytes, MilliCpus, Millis};

/// What `update` or `rerun` changes. The rest stays.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Update {
    pub gpus: Option<u32>,
    pub mem: Option<Mem>,
    pub models: Option<Vec<String>>,
    pub pin: Option<Vec<Selector>>,
    pub exclude: Option<Vec<Selector>>,
    pub cpus: Option<MilliCpus>,
    pub ram: Option<Bytes>,
    pub time: Option<Millis>,
    pub retries: Option<u32>,
    pub priority: Option<i32>,
    pub begin: Option<Millis>,
}

/// A value of `--mem`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mem {
    Size(Bytes),
    Auto,
    Whole,
}

/// What a job's command is known by after an update, and what that has needed before.
#[derive(Debug, Clone, Default)]
pub struct Precedent {
    pub signature: Signature,
    pub history: Option<Estimate>,
}

impl Update {
    /// Whether a job that has started can take it.
    pub fn suits_a_started_job(&self) -> bool {
        let mem = self.mem.filter(|mem| matches!(mem, Mem::Size(_)));
        *self
            == Self {
                mem,
                time: self.time,
                priority: self.priority,
                retries: self.retries,
                ..Self::default()
            }
    }

    /// The job then has to pass the gate again.
    pub fn apply(&self, job: &mut Job, Precedent { signature, history }: Precedent) {
        let request = &mut job.request;
        request.gpus = self.gpus.or(request.gpus);
        request.cpus = self.cpus.or(request.cpus);
        request.ram = self.ram.or(request.ram);
        request.time = self.time.or(request.time);
        // What described its GPUs goes with them.
        if self.gpus == Some(0) {
            request.mem = None;
            request.auto = None;
            request.models.clear();
            request.pin.clear();
        }
        if let Some(mem) = self.mem {
            request.mem = if let Mem::Size(size) = mem { Some(size) } else { None };
            request.auto = (mem == Mem::Auto).then_some(Auto::ByUser);
        }
        if let Some(models) = &self.models {
            request.models.clone_from(models);
        }
        if let Some(pin) = &self.pin {
            request.pin.clone_from(pin);
        }
        if let Some(exclude) = &self.exclude {
            request.exclude.clone_from(exclude);
        }
        job.options.retries = self.retries.unwrap_or(job.options.retries);
        job.options.priority = self.priority.unwrap_or(job.options.priority);
        job.options.begin = self.begin.or(job.options.begin);

        if self.gpus.is_some() || self.mem.is_some() {
            job.command_digest = job.adopted().is_none().then_some(signature.command);
            job.guess = job
                .request
                .auto
                .map(|_| Box::new(Guess::new(signature, job.options.group.as_deref(), history)));
        }
    }
}
