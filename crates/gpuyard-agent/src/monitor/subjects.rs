//! Finding each job's and each outside process's counters.

use std::collections::BTreeMap;

use gpuyard_api::metrics::RunningJobs;
use gpuyard_core::ledger::{Account, Owner, Tenant};
use gpuyard_core::metrics::usage::{Consumer, HoldsAs, Origin, Subject};
use gpuyard_core::phases::Training;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::origin;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::rings::Detail;
use gpuyard_probe::tasks::{self, Family};

use crate::helpers::hook;
use crate::sys::role::INDEPENDENT;

const MOST_PIDS: usize = 16;

/// What is remembered from one sample to the next, by [`Subject::key`].
#[derive(Default)]
pub struct Subjects {
    families: BTreeMap<String, (Family, Origin)>,
    origins: BTreeMap<String, Origin>,
}

impl Subjects {
    /// One for each tenant in their order, then one for each outside process.
    pub fn read(
        &mut self,
        tenants: &[Tenant],
        running: Option<&RunningJobs>,
        accounts: &[Account],
    ) -> Vec<Subject> {
        let mut earlier = std::mem::take(self);
        let mut subjects: Vec<_> = tenants
            .iter()
            .enumerate()
            .map(|(position, tenant)| self.job(&mut earlier, position, tenant, running))
            .collect();
        let outside: BTreeMap<u32, &Owner> = accounts
            .iter()
            .flat_map(|account| &account.holders)
            .filter_map(|holder| match holder.owner {
                Owner::Process { pid, .. } | Owner::Unknown { pid } => Some((pid, &holder.owner)),
                Owner::Job(_) | Owner::Claim { .. } => None,
            })
            .collect();
        subjects.extend(outside.into_iter().map(|(pid, owner)| self.process(&mut earlier, pid, owner)));
        subjects
    }

    fn job<'a>(
        &mut self,
        earlier: &mut Self,
        position: usize,
        tenant: &Tenant,
        running: Option<&'a RunningJobs>,
    ) -> Subject {
        let id = if let Owner::Job(id) = tenant.owner { Some(id) } else { None };
        let find = |running: &'a RunningJobs| {
            running.jobs.get(running.jobs.binary_search_by_key(&id?, |job| job.id).ok()?)
        };
        let entry = running.and_then(find);
        let mut known = match (&tenant.owner, entry) {
            (Owner::Claim { user, job, name }, _) => Consumer {
                job: Some(*job),
                name: name.clone(),
                user: Some(user.clone()),
                ..Consumer::default()
            },
            (_, entry) => Consumer {
                job: entry.map(|entry| entry.id),
                own: true,
                name: entry.and_then(|entry| entry.name.clone()),
                user: entry.map(|entry| entry.user.clone()),
                totals: entry.map(|entry| entry.totals.clone()).unwrap_or_default(),
                training: Training::of(&hook::live(
                    &tenant.token,
                    entry.and_then(|entry| entry.uid),
                    Detail::Totals,
                )),
                ..Consumer::default()
            },
        };
        let claimed: Vec<_> = tenant
            .roots
            .iter()
            .flatten()
            .filter(|_| entry.is_none())
            .filter_map(|pid| ProcessId::of(*pid))
            .collect();
        let (shim, guests) = match (entry.map(|entry| &entry.whereabouts), &claimed[..]) {
            (Some(found), _) if found.is_complete => {
                (found.shim.filter(ProcessId::is_visible), &found.guests[..])
            }
            (None, [shim, guests @ ..]) if tasks::is_named(shim.pid, &INDEPENDENT) => (Some(*shim), guests),
            (_, guests) => (None, guests),
        };
        let meet = || {
            let first = shim.or(guests.first().copied())?;
            Some((
                Family::new(shim, entry.and_then(|entry| entry.whereabouts.cgroup.as_ref())),
                origin::of(first.pid),
            ))
        };
        let counters = earlier.families.remove(&tenant.token).or_else(meet).map(|(mut family, origin)| {
            let counters = family.read(guests, &INDEPENDENT);
            known.origin = origin.clone();
            known.pids = family.pids().take(MOST_PIDS).collect();
            known.started_ms =
                family.shim.or(guests.first().copied()).map(|first| tasks::started(first.start));
            self.families.insert(tenant.token.clone(), (family, origin));
            counters
        });
        Subject {
            key: tenant.token.clone(),
            holds_as: HoldsAs::Tenant(position),
            counters: counters.unwrap_or_default(),
            known,
        }
    }

    /// An unknown owner's pid may be a stranger's here, so nothing is read under it.
    fn process(&mut self, earlier: &mut Self, pid: u32, owner: &Owner) -> Subject {
        let mut known = Consumer { pid: Some(pid), ..Consumer::default() };
        let mut read = None;
        if let Owner::Process { name, user, .. } = owner {
            known.name = Some(name.clone());
            known.user = Some(user.clone());
            read = tasks::of_process(pid);
        }
        let (start, counters) = read.unwrap_or_default();
        // No token has a slash.
        let key = format!("{pid}/{start}");
        if read.is_some() {
            known.started_ms = Some(tasks::started(start));
            known.origin = earlier.origins.remove(&key).unwrap_or_else(|| origin::of(pid));
            self.origins.insert(key.clone(), known.origin.clone());
        }
        Subject { key, holds_as: HoldsAs::Pid(pid), counters, known }
    }
}
