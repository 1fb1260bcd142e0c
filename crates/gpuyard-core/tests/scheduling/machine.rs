use std::collections::BTreeMap;

use gpuyard_core::inventory::{Device, GpuProcess, Inventory, LocalProcess, Memory};
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::{Ledger, Owner, Tenant, Tolerance};
use gpuyard_core::placement::Policy;
use gpuyard_core::request::{Host, Needs};
use gpuyard_core::scheduler::{Grant, OwnerId, Scheduler, Settings, Start, Submission, Trust};
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

pub const CAPACITY: Bytes = Bytes::gib(80);
pub const CORES: u64 = 16;

const HOST: Host = Host {
    under_pressure: false,
    cpus: MilliCpus::cores(CORES),
    ram: CAPACITY,
    ram_available: None,
    max_running: 99,
    max_unbooked: 2,
};

/// GPUs of 80G. Job N's process has pid N; outside processes have pids from 1000.
pub struct Machine {
    pub scheduler: Scheduler,
    pub inventory: Inventory,
    pub running: BTreeMap<u64, Grant>,
    pub reasons: BTreeMap<u64, String>,
    pub claims: Vec<Tenant>,
    pub now: Millis,
    pub ledger: Ledger,
    last_id: u64,
}

pub fn whole(gpus: u32) -> Needs {
    Needs { gpus, ..Needs::default() }
}

pub fn share(gib: u64) -> Needs {
    Needs { mem: Some(Bytes::gib(gib)), ..whole(1) }
}

pub fn cores(count: u64) -> Needs {
    Needs { cpus: MilliCpus::cores(count), ..Needs::default() }
}

pub fn limited(needs: Needs, seconds: u64) -> Needs {
    Needs { duration: Some(Millis::seconds(seconds)), ..needs }
}

impl Machine {
    pub fn new(gpus: u32) -> Self {
        let gpu = |index| Device {
            index,
            uuid: Some(format!("GPU-{index}")),
            memory: Some(Memory::own(CAPACITY, None, CAPACITY)),
            processes: Some(Vec::new()),
            ..Device::default()
        };
        let mut scheduler = Scheduler::default();
        scheduler.observe_host(0, HOST);
        Self {
            scheduler,
            inventory: Inventory {
                cuda_version: None,
                vendor: Default::default(),
                devices: (0..gpus).map(gpu).collect(),
                driver_version: None,
                host_pids: true,
            },
            running: BTreeMap::new(),
            reasons: BTreeMap::new(),
            claims: Vec::new(),
            now: Millis::seconds(1),
            ledger: Ledger::default(),
            last_id: 0,
        }
    }

    pub fn with(mut self, placement: Policy) -> Self {
        self.scheduler.configure(Settings { placement, ..Settings::default() });
        self
    }

    pub fn in_container(gpus: u32) -> Self {
        let mut machine = Self::new(gpus);
        machine.inventory.host_pids = false;
        machine
    }

    /// Sets what a process uses of a GPU; zero ends it.
    pub fn uses(&mut self, gpu: usize, pid: u32, gib: u64) {
        let local =
            self.inventory.host_pids.then(|| LocalProcess::new("python".into(), "u".into(), vec![pid]));
        let device = &mut self.inventory.devices[gpu];
        let processes = device.processes.as_mut().unwrap();
        processes.retain(|process| process.pid != pid);
        if gib > 0 {
            processes.push(GpuProcess::new(pid, Some(Bytes::gib(gib)), false, None, local));
        }
        device.memory.as_mut().unwrap().free =
            CAPACITY - processes.iter().filter_map(|process| process.memory).sum();
    }

    pub fn set_pressure(&mut self, under_pressure: bool) {
        self.scheduler.observe_host(0, Host { under_pressure, ..HOST });
    }

    pub fn ram_available(&mut self, gib: u64) {
        self.scheduler.observe_host(0, Host { ram_available: Some(Bytes::gib(gib)), ..HOST });
    }

    pub fn enqueue(&mut self, needs: Needs, priority: i32, after: &[u64]) -> u64 {
        self.last_id += 1;
        let after: Vec<_> = after.iter().copied().map(JobId).collect();
        self.scheduler.submit(Submission {
            priority,
            after: &after,
            ..Submission::new(JobId(self.last_id), needs)
        });
        self.last_id
    }

    pub fn enqueue_as(&mut self, owner: OwnerId, needs: Needs) -> u64 {
        self.last_id += 1;
        self.scheduler.submit(Submission { owner, ..Submission::new(JobId(self.last_id), needs) });
        self.last_id
    }

    pub fn submit(&mut self, needs: Needs) -> u64 {
        let job = self.enqueue(needs, 0, &[]);
        self.step();
        job
    }

    pub fn finish(&mut self, job: u64) -> Vec<u64> {
        self.running.remove(&job);
        for gpu in 0..self.inventory.devices.len() {
            self.uses(gpu, job as u32, 0);
        }
        self.scheduler.finish(JobId(job), true);
        self.scheduler.release_job(JobId(job));
        self.step()
    }

    /// Takes a reading and plans; returns the jobs that started.
    pub fn step(&mut self) -> Vec<u64> {
        let tenant = |(job, grant): (&u64, &Grant)| Tenant {
            token: job.to_string(),
            owner: Owner::Job(JobId(*job)),
            bookings: grant.bookings.clone(),
            roots: Some(vec![*job as u32]),
        };
        let tenants: Vec<_> = self.running.iter().map(tenant).chain(self.claims.clone()).collect();
        let tolerance = Tolerance { memory: Bytes::gib(2), utilization_percent: 10 };
        self.scheduler.observe(0, self.ledger.settle(self.now, &self.inventory, &tenants, tolerance));
        self.plan(Trust::Current)
    }

    pub fn plan(&mut self, trust: Trust) -> Vec<u64> {
        let start = |Start { job, grant, reason }| {
            self.running.insert(job.0, grant);
            self.reasons.insert(job.0, reason.to_string());
            job.0
        };
        self.scheduler.plan(self.now, trust).into_iter().map(start).collect()
    }

    pub fn runs(&self, job: u64) -> bool {
        self.running.contains_key(&job)
    }

    pub fn gpus_of(&self, job: u64) -> Vec<u32> {
        self.running[&job]
            .bookings
            .iter()
            .map(|booking| self.inventory.device(&booking.device).unwrap().index)
            .collect()
    }

    pub fn why(&self, job: u64) -> String {
        self.scheduler.explain(JobId(job), self.now).unwrap().to_string()
    }

    pub fn available(&mut self, gpu: usize) -> u64 {
        self.step();
        self.scheduler.accounts().nth(gpu).unwrap().available().unwrap().0 >> 30
    }
}
