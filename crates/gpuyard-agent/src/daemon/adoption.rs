//! Making a job of a process that runs already. It has no shim, so the daemon watches it as it does an orphan.

use gpuyard_core::identity::Identity;
use gpuyard_core::inventory::{Device, GpuProcess};
use gpuyard_core::job::{JobId, JobState, NotifyEvent};
use gpuyard_core::ledger::{Account, Booking, Holder, Owner};
use gpuyard_core::process::ProcessId;
use gpuyard_core::request::{Needs, Portion, Request};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::selector::{self, Selector};
use gpuyard_core::text::list;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::process::{ProcessIdExt, Tree};
use gpuyard_probe::{host, inspect, tasks};

use super::Daemon;
use super::placement::NODE;
use super::watch::{Link, Watch};
use crate::formats::attempt::WhereaboutsExt;
use crate::job::Attempt;

/// Those of a GPU's processes that are `root` or its descendants.
fn family_on(device: &Device, root: u32) -> impl Iterator<Item = &GpuProcess> {
    let descends = move |process: &&GpuProcess| {
        process.local.as_ref().is_some_and(|local| local.lineage.contains(&root))
    };
    device.processes.iter().flatten().filter(descends)
}

fn book(account: &Account, pid: u32, needs: &Needs) -> Result<Booking, String> {
    let (device, gpu) = (&account.device, account.device.label());
    let own: Vec<_> = family_on(device, pid).collect();
    let used: Bytes = own.iter().filter_map(|process| process.memory).sum();
    let is_other = |holder: &&Holder| !matches!(holder.owner, Owner::Process { pid, .. } if own.iter().any(|own| own.pid == pid));
    let others: Vec<_> = account.holders.iter().filter(is_other).collect();
    let has_whole = others.iter().any(|holder| holder.whole);
    let room = if has_whole { Bytes::ZERO } else { account.available().unwrap_or_default() + used };
    let booking = |bytes, whole| Booking {
        device: account.key.clone(),
        bytes,
        whole,
        baseline: account.outside - used,
    };
    match needs.portion(device, &account.key) {
        _ if account.withheld => {
            Err(format!("GPU {gpu} is kept out of the pool (gpus.exclude), so nothing is booked there"))
        }
        Some(Portion::Share(mem)) if mem < used => {
            Err(format!("it uses {used} of GPU {gpu} already; give a larger --mem"))
        }
        Some(Portion::Share(mem)) if mem <= room => Ok(booking(mem, false)),
        Some(Portion::Whole) if others.iter().all(|holder| holder.booked.is_none()) => {
            Ok(booking(device.memory.map(|memory| memory.capacity()).unwrap_or_default(), true))
        }
        _ if others.is_empty() || has_whole => Err(format!(
            "GPU {gpu} has no room for that{}",
            others.first().map(|_| format!(", beside {}", list(&others, 3))).unwrap_or_default()
        )),
        _ => Err(format!("GPU {gpu} has {room} for it beside {}; give a --mem up to that", list(&others, 3))),
    }
}

impl Daemon {
    /// Makes `request` name the GPUs that the process is on, and gives what it would hold. Needs a new reading.
    pub(super) fn plan_adoption(
        &mut self,
        process: ProcessId,
        caller: Option<&Identity>,
        request: &mut Request,
        grace: Millis,
    ) -> Result<(Needs, Grant), String> {
        self.check_adoptable(
            process,
            caller.map_or(rustix::process::geteuid().as_raw(), |caller| caller.uid),
        )?;
        let claims = self.open_claims();
        self.settle_accounts(claims.as_ref());
        let (pid, inventory) =
            (process.pid, self.sensor.inventory.as_ref().ok_or(crate::helpers::driver::SLOW)?);
        let mut keys = selector::selected(&request.pin, inventory);
        keys.extend(
            inventory
                .devices
                .iter()
                .filter(|device| family_on(device, pid).next().is_some())
                .map(Device::key),
        );
        let accounts: Vec<_> = self
            .scheduler
            .accounts()
            .filter(|account| keys.contains(&account.key) && account.device.takes_jobs())
            .collect();
        if accounts.is_empty() && request.pin.is_empty() {
            return Err(format!(
                "process {pid} isn't seen on any GPU; if it is yet to use one, say which with --pin"
            ));
        }
        let is_named =
            |account: &&&Account| selector::selected(&request.pin, inventory).contains(&account.key);
        let found: Vec<_> = accounts
            .iter()
            .filter(|account| !is_named(account))
            .map(|account| Selector::Index(account.device.index))
            .collect();
        request.pin.extend(found);
        (request.gpus, request.viewpoint) = (Some(accounts.len().max(1) as u32), Viewpoint::default());
        let needs = request
            .admit(&self.host, Some(inventory), grace)
            .map_err(|refusal| refusal.to_string())?
            .unwrap_or_default();
        let bookings = accounts.iter().map(|account| book(account, pid, &needs)).collect::<Result<_, _>>()?;
        let until = needs.duration.map(|duration| crate::now() + duration);
        Ok((needs, Grant { node: NODE, bookings, until, ..Grant::default() }))
    }

    fn check_adoptable(&mut self, process: ProcessId, uid: u32) -> Result<(), String> {
        let pid = process.pid;
        if !process.is_alive() {
            return Err(format!(
                "process {pid} has ended, or is in a pid namespace that the daemon can't see"
            ));
        }
        if let Some(owner) = inspect::owner(pid).filter(|owner| *owner != uid) {
            return Err(format!(
                "process {pid} is {}'s, and only its owner may adopt it",
                host::user_name(owner)
            ));
        }
        let tree = Tree::scan();
        let is_within = |inner: u32, outer: u32| {
            inner == outer || tree.descendants(outer, &[]).iter().any(|below| below.pid == inner)
        };
        if pid == 1 || is_within(std::process::id(), pid) {
            return Err(format!(
                "process {pid} can't be adopted, since a cancel would end the daemon with it"
            ));
        }
        let overlaps = |root: &u32| {
            is_within(pid, *root)
                || tree
                    .descendants(pid, &crate::sys::role::INDEPENDENT)
                    .iter()
                    .any(|below| below.pid == *root)
        };
        let holder = self
            .watches
            .iter_mut()
            .find_map(|(id, watch)| watch.locate().roots()?.iter().any(overlaps).then_some(id));
        holder.map_or(Ok(()), |id| {
            Err(format!("process {pid}, or one that it started, is part of job {id} already"))
        })
    }

    /// For a job that has just been enlisted.
    pub(super) fn adopt(&mut self, id: JobId, process: ProcessId, grant: Grant) {
        let (token, devices) = (crate::formats::attempt::new_token(id), self.placed(&grant));
        let charge = (self.gpus_in(&grant), crate::now());
        let Some(job) = self.jobs.get_mut(&id) else { return };
        // It has counted its GPUs already, so it gets no fence.
        let confinement = job
            .owner
            .as_ref()
            .and_then(|_| self.warden.confine(job, &token, None, None, &self.config.current).0);
        let family = std::iter::once(process.pid)
            .chain(tasks::descendants(process.pid, &crate::sys::role::INDEPENDENT));
        let cgroup = confinement.map(|made| made.cgroup).inspect(|cgroup| {
            family
                .filter(|pid| inspect::owner(*pid) == job.uid())
                .for_each(|pid| _ = crate::sys::cgroup::admit(cgroup, pid));
        });
        let watch = Watch::new(&self.home, job, &token, &grant, cgroup.clone(), Link::Polled);
        self.watches.insert(id, watch.over(process));
        (job.adopted, job.state, job.started, job.devices) =
            (Some(process), JobState::Running, Some(crate::now()), devices);
        job.attempt = Some(Box::new(Attempt {
            token,
            boot_id: self.boot_id.clone(),
            grant: grant.clone(),
            mask: None,
            cgroup,
            charge,
            clock_offset: Some(crate::sys::clock::offset()),
        }));
        self.scheduler.adopt(id, grant);
        let claims = self.open_claims();
        self.keep_claim(id, claims.as_ref());
        self.settle_accounts(claims.as_ref());
        self.announce(id, NotifyEvent::Start, None);
    }
}
