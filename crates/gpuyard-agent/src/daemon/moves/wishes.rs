//! What users ask for: `move`, `suspend`, `resume`, `drain` and `rebalance`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpuyard_api::lines;
use gpuyard_api::protocol::Reply;
use gpuyard_core::inventory::{Device, DeviceKey};
use gpuyard_core::job::{JobId, JobState, MoveCommand, MoveMethod};
use gpuyard_core::live::SelfTest;
use gpuyard_core::moves::{Movable, Purpose};
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::{Grant, Wait};
use gpuyard_core::text::{count, list};
use gpuyard_core::units::Millis;

use crate::daemon::connections::{Connection, Pending};
use crate::daemon::{Daemon, log};

/// A job that has only just been started gets this long to be ready for a move.
const START_WITHIN: Duration = Duration::from_secs(6);
const MOST_GPUS_NAMED: usize = 256;

/// A client's request, by how far it has got. The first three wait for a reading from after `since`.
pub enum Petition {
    Move {
        job: JobId,
        wish: MoveCommand,
        ticket: u64,
        since: Instant,
    },
    Drain {
        gpus: Vec<u32>,
        undo: bool,
        since: Instant,
    },
    /// With `false`, only the plan.
    Rebalance {
        for_real: bool,
        since: Instant,
    },
    Flying {
        job: JobId,
        ticket: u64,
    },
    Resuming {
        job: JobId,
        since: Instant,
        at: Millis,
    },
    /// Until no more can be moved.
    Settling {
        since: Instant,
    },
}

impl Daemon {
    pub(in crate::daemon) fn load_drained(&mut self) {
        let Ok(bytes) = std::fs::read(self.home.drained()) else { return };
        match serde_json::from_slice(&bytes) {
            Ok(drained) => self.moves.drained = drained,
            Err(error) => log(format_args!(
                "{} is damaged, so no GPU counts as drained: {error}",
                self.home.drained().display()
            )),
        }
    }

    /// The drained GPUs, with the MIG instances that they have now.
    pub(in crate::daemon) fn drained(&self) -> BTreeSet<DeviceKey> {
        match &self.sensor.inventory {
            Some(inventory) if !self.moves.drained.is_empty() => {
                inventory.with_instances(&self.moves.drained)
            }
            _ => BTreeSet::new(),
        }
    }

    /// What needs no reading is decided at once.
    pub(in crate::daemon) fn receive_wish(
        &mut self,
        job: JobId,
        wish: MoveCommand,
        ticket: u64,
        again: bool,
    ) -> Result<Petition, String> {
        let found = self.find(job)?;
        let tickets = found
            .moves
            .iter()
            .map(|(ticket, _)| *ticket)
            .chain(found.flight.iter().map(|flight| flight.ticket));
        if tickets.into_iter().any(|known| known == ticket) {
            return Ok(Petition::Flying { job, ticket });
        }
        if wish != MoveCommand::Resume {
            return Ok(Petition::Move { job, wish, ticket, since: Instant::now() });
        }
        let (state, resumption) =
            (found.state, Petition::Resuming { job, since: Instant::now(), at: crate::now() });
        match self.jobs.get_mut(&job).and_then(|job| job.suspension.as_mut()) {
            Some(suspension) => (suspension.wakes, suspension.reason) = (true, "it was suspended".to_owned()),
            None if again || state == JobState::Running => return Ok(resumption),
            None => return Err(format!("job {job} is {state}, and only a suspended job can be resumed")),
        }
        self.journal.changed(job);
        // Where it can go isn't known before the first reading.
        if self.sensor.inventory.is_some() {
            self.moves.naps.remove(&job);
        }
        self.queue_suspended(job);
        Ok(resumption)
    }

    /// In a round: acts on those for which the reading is new enough.
    pub(super) fn grant_petitions(&mut self) {
        let mut connections = std::mem::take(&mut self.connections.open);
        for connection in connections.values_mut() {
            let Some(Pending::Petition(petition)) = &connection.pending else { continue };
            let next = match petition {
                Petition::Move { since, .. }
                | Petition::Drain { since, .. }
                | Petition::Rebalance { since, .. }
                    if !self.sensor.has_answered_since(*since) =>
                {
                    continue;
                }
                Petition::Move { job, since, .. }
                    if self.is_starting(*job) && since.elapsed() < START_WITHIN =>
                {
                    continue;
                }
                Petition::Move { job, wish, ticket, .. } => {
                    let (job, wish, ticket) = (*job, wish.clone(), *ticket);
                    let verb = if wish == MoveCommand::Suspend { "suspended" } else { "moved" };
                    self.grant_wish(connection, job, &wish, ticket)
                        .map_err(|reason| format!("job {job} can't be {verb}: {reason}"))
                }
                Petition::Drain { gpus, undo, since } => {
                    self.drain(gpus, *undo).map(|()| Some(Petition::Settling { since: *since }))
                }
                Petition::Rebalance { for_real: true, since } => {
                    self.moves.asked.get_or_insert_with(crate::now);
                    Ok(Some(Petition::Settling { since: *since }))
                }
                Petition::Rebalance { for_real: false, .. } => {
                    connection.send(&Reply::Plans(self.plan_views()));
                    Ok(None)
                }
                Petition::Flying { .. } | Petition::Resuming { .. } | Petition::Settling { .. } => continue,
            };
            self.audit_decision(connection, next.as_ref().err());
            connection.pending = next
                .map_err(|reason| connection.send(&Reply::Refused(reason)))
                .ok()
                .flatten()
                .map(Pending::Petition);
        }
        self.connections.open = connections;
    }

    fn is_starting(&mut self, id: JobId) -> bool {
        self.watches
            .get_mut(&id)
            .is_some_and(|watch| !watch.locate().is_complete || watch.link.is_unsettled())
    }

    /// `None` if things are as wished already.
    fn grant_wish(
        &mut self,
        connection: &mut Connection,
        id: JobId,
        wish: &MoveCommand,
        ticket: u64,
    ) -> Result<Option<Petition>, String> {
        let asked = self.wish_of(connection.caller.as_ref(), id);
        let mut needless = |notice: String| {
            connection.send(&Reply::Notice(notice));
            connection.send(&Reply::Moves(Vec::new()));
            Ok(None)
        };
        let suspended = self
            .jobs
            .get_mut(&id)
            .filter(|job| job.state == JobState::Suspended && *wish == MoveCommand::Suspend);
        if let Some(suspension) = suspended.and_then(|job| job.suspension.as_mut()) {
            (suspension.wakes, suspension.reason) = (false, asked);
            self.journal.changed(id);
            self.queue_suspended(id);
            return needless(format!("job {id} was suspended already, and now stays so until it is resumed"));
        }
        let proof = self.proof();
        let job = self.movable(id, &proof)?;
        let target = match wish {
            MoveCommand::Move(indexes) => Some(self.target(&job, indexes, proof.ok())?),
            MoveCommand::Suspend | MoveCommand::Resume => None,
        };
        if let Some(same) = target
            .as_ref()
            .filter(|target| self.scheduler.grant_of(id).is_some_and(|own| own.has_place_of(target)))
        {
            return needless(format!("job {id} is on GPU {} already", list(self.indexes(same), usize::MAX)));
        }
        self.begin_move(&job, target, Purpose::Request, asked, ticket)?;
        Ok(Some(Petition::Flying { job: id, ticket }))
    }

    /// The GPUs with these indexes, and their MIG instances.
    fn named(&self, indexes: &[u32]) -> Result<Vec<&Device>, String> {
        let devices = self.scheduler.accounts().map(|account| &account.device);
        let devices: Vec<_> = devices.filter(|device| indexes.contains(&device.index)).collect();
        match indexes.iter().find(|index| !devices.iter().any(|device| device.index == **index)) {
            _ if indexes.len() > MOST_GPUS_NAMED => {
                Err(format!("at most {MOST_GPUS_NAMED} GPUs can be named"))
            }
            Some(index) => Err(format!("there is no GPU {index}; `gpuyard gpus` lists them")),
            None => Ok(devices),
        }
    }

    pub(super) fn target(
        &mut self,
        job: &Movable,
        indexes: &[u32],
        proof: Option<SelfTest>,
    ) -> Result<Grant, String> {
        let own = self.scheduler.grant_of(job.job).cloned().unwrap_or_default();
        let mut keys: BTreeSet<DeviceKey> = self.named(indexes)?.into_iter().map(Device::key).collect();
        if indexes.is_empty() {
            keys = self
                .scheduler
                .accounts()
                .map(|account| account.key.clone())
                .filter(|key| !own.has(key))
                .collect();
        } else if [indexes.len(), indexes.iter().collect::<BTreeSet<_>>().len()] != [own.bookings.len(); 2] {
            return Err(format!(
                "it has {}, so --to must name as many, each once",
                count(own.bookings.len(), "GPU")
            ));
        } else if own.devices().all(|key| keys.contains(key)) {
            return Ok(own);
        }
        if let Some(limit) = proof.and_then(|proof| proof.limit).filter(|_| job.means == MoveMethod::Live) {
            return Err(format!("a live job can only be suspended here, since {limit}"));
        }
        let allowed = keys
            .iter()
            .filter(|key| job.needs.allowed.as_ref().is_none_or(|allowed| allowed.contains(key)))
            .cloned()
            .collect();
        let needs = Needs { allowed: Some(allowed), ..job.needs.clone() };
        self.scheduler.place_for(job.job, &needs, crate::now()).ok_or_else(|| {
            match self.scheduler.obstacles(job.job, &needs, crate::now()) {
                Some(Wait::Gpus { obstacles, .. })
                    if obstacles.is_empty() && job.means == MoveMethod::Live =>
                {
                    "a live move needs another GPU of the same model and size, which the job may use"
                        .to_owned()
                }
                Some(Wait::Gpus { obstacles, .. }) if obstacles.is_empty() => {
                    format!("it needs {}, which it may use, and those aren't", needs.describe_gpus())
                }
                Some(wait @ (Wait::Gpus { .. } | Wait::Host { .. })) => format!("it {wait}"),
                Some(wait @ Wait::Quota(..)) => wait.to_string(),
                _ => "the room there is kept for a waiting job".to_owned(),
            }
        })
    }

    fn drain(&mut self, indexes: &[u32], undo: bool) -> Result<(), String> {
        let gpus = self.named(indexes)?.into_iter().filter(|device| !device.is_mig_instance());
        let keys: BTreeSet<_> = gpus.map(Device::key).collect();
        let drained = if undo { &self.moves.drained - &keys } else { &self.moves.drained | &keys };
        crate::formats::home::replace(&self.home.drained(), &lines::encode(&drained))
            .map_err(|error| error.to_string())?;
        self.moves.drained = drained;
        self.show_accounts(self.scheduler.accounts().cloned().collect());
        Ok(())
    }

    fn check_not_stuck(&self, job: JobId) -> Result<(), String> {
        let stuck = self.moves.underway.get(&job).and_then(|progress| progress.stuck.as_ref());
        stuck.map_or(Ok(()), |stuck| Err(format!("job {job} is still moving: {stuck}")))
    }

    /// `None` while the client must wait on.
    pub(in crate::daemon) fn answer_petition(
        &mut self,
        petition: &Petition,
        connection: &mut Connection,
    ) -> Result<Option<Reply>, String> {
        let fault = self.sensor.fault.as_ref().map(ToString::to_string);
        match *petition {
            Petition::Flying { job, ticket } => {
                self.check_not_stuck(job)?;
                fault
                    .into_iter()
                    .for_each(|fault| connection.tell_once(format!("the move is held up, because {fault}")));
                let job = self.find(job)?;
                let over = job.moves.iter().find(|(known, _)| *known == ticket);
                Ok(over.map(|(_, view)| Reply::Moves(vec![view.clone()])))
            }
            Petition::Resuming { job, since, at } => self.answer_resumption(job, since, at, connection),
            Petition::Settling { since } if self.moves.calm_at >= Some(since) => Ok(Some(Reply::Moves(
                self.moves
                    .recent
                    .iter()
                    .filter(|(ended, _)| *ended >= since)
                    .map(|(_, view)| view.clone())
                    .collect(),
            ))),
            // A job that was stopped now could not be started again.
            _ if let Some(fault) = fault => Err(format!("no job is moved while {fault}")),
            _ if let Some(cause) = self.placement.stalled_by() => {
                Err(format!("no job is moved while none can be started: {cause}"))
            }
            Petition::Settling { .. } => Ok(None),
            Petition::Move { .. } | Petition::Drain { .. } | Petition::Rebalance { .. } => {
                self.sensor.want();
                Ok(None)
            }
        }
    }

    fn answer_resumption(
        &mut self,
        id: JobId,
        since: Instant,
        at: Millis,
        connection: &mut Connection,
    ) -> Result<Option<Reply>, String> {
        let job = self.find(id)?;
        if let Some((_, view)) =
            job.moves.last().filter(|(_, view)| view.purpose == Purpose::Resumption && view.began_ms >= at)
        {
            return Ok(Some(Reply::Moves(vec![view.clone()])));
        }
        let is_decided = self.sensor.fault.is_some() || self.sensor.has_answered_since(since);
        let wait = self.scheduler.explain(id, crate::now());
        let notice = match (job.state, wait) {
            (JobState::Moving, _) => return self.check_not_stuck(id).map(|()| None),
            (JobState::Suspended, Some(wait))
                if is_decided
                    && !(wait == Wait::Parked
                        && self.moves.naps.contains_key(&id)
                        && self.sensor.fault.is_none())
                    && (wait != Wait::Starting || self.placement.stalled_by().is_some()) =>
            {
                format!("job {id} resumes once there is room: {}", self.describe_wait(id, &wait))
            }
            (JobState::Suspended, _) => {
                self.sensor.want();
                return Ok(None);
            }
            (JobState::Running, _) => format!("job {id} is running already"),
            (state, _) => format!("job {id} is {state}"),
        };
        connection.send(&Reply::Notice(notice));
        Ok(Some(Reply::Moves(Vec::new())))
    }
}
