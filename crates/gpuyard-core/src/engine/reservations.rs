//! Making reservations, and having their GPUs free on time.

use std::collections::BTreeSet;

use super::{Answer, Effect, Engine, NewReservation, Reply, RequestId, Setting};
use crate::identity::Identity;
use crate::inventory::DeviceKey;
use crate::job::{Job, JobId};
use crate::ledger::Account;
use crate::policy::enforcement;
use crate::policy::reserving::{self, Candidate, Hindrance};
use crate::rejection::{ErrorCode, Rejection};
use crate::request::Needs;
use crate::reservation::{Beneficiary, Reservation, Reservations, Stay};
use crate::scheduler::{Grant, SetAside};
use crate::text::count;
use crate::units::Millis;

const MOST_RESERVATIONS: usize = 256;
const FURTHEST_END: Millis = Millis::days(730);

fn stay_on(job: &Job, grant: &Grant) -> Stay {
    Stay { until: grant.until, notice: enforcement::notice(job) }
}

impl Engine {
    /// Those that are not over.
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.placement.reservations.all.iter().filter(|reservation| reservation.until > self.now.wall())
    }

    /// Those that are over are left out: their GPUs may have gone to another, so a clock that is set back must not
    /// revive them.
    fn reservations_to_save(&self) -> Reservations {
        Reservations {
            last_id: self.placement.reservations.last_id,
            all: self.reservations().cloned().collect(),
        }
    }

    /// Others' jobs that may still be on its GPUs when it begins, and can't be made to give way.
    pub fn jobs_in_the_way(&self, reservation: &Reservation) -> Vec<JobId> {
        let others = self.jobs_staying_on(&self.with_instances(&reservation.gpus), reservation);
        let others =
            others.into_iter().filter(|job| !self.is_for(&reservation.beneficiary, job.owner.as_ref()));
        others.filter(|job| enforcement::notice(job).is_none()).map(|job| job.id).collect()
    }

    /// A process that went around the queue must not gain a GPU by adoption that no job could have had.
    pub(super) fn check_unreserved(&self, grant: &Grant, owner: Option<&Identity>) -> Result<(), Rejection> {
        let stay = Stay { until: grant.until, notice: None };
        for reservation in
            self.reservations().filter(|reservation| !reservation.tolerates(stay, self.now.wall()))
        {
            let gpus = self.with_instances(&reservation.gpus);
            if !self.is_for(&reservation.beneficiary, owner) && grant.devices().any(|key| gpus.contains(key))
            {
                let message = format!(
                    "it can't be adopted, since reservation {} keeps its GPU for {}; give a --time that ends before that, or submit it afresh",
                    reservation.id, reservation.beneficiary
                );
                return Err(Rejection::new(ErrorCode::Unsatisfiable, message));
            }
        }
        Ok(())
    }

    /// With no identity, it is the daemon's own user.
    fn is_for(&self, beneficiary: &Beneficiary, who: Option<&Identity>) -> bool {
        match who {
            Some(who) => beneficiary.includes(who),
            None => matches!(beneficiary, Beneficiary::User { name, .. } if *name == self.instance.user),
        }
    }

    fn with_instances(&self, gpus: &BTreeSet<DeviceKey>) -> BTreeSet<DeviceKey> {
        self.driver.inventory().map_or_else(|| gpus.clone(), |inventory| inventory.with_instances(gpus))
    }

    fn jobs_staying_on(&self, gpus: &BTreeSet<DeviceKey>, reservation: &Reservation) -> Vec<&Job> {
        let stays = |job: &&Job| {
            let Some(attempt) = job.attempt().filter(|attempt| attempt.cancelling.is_none()) else {
                return false;
            };
            attempt.grant.devices().any(|key| gpus.contains(key))
                && reservation.is_reached_by(stay_on(job, &attempt.grant), self.now.wall())
        };
        self.started_jobs().map(|job| &**job).filter(stays).collect()
    }

    fn hindrance(&self, account: &Account, reservation: &Reservation) -> Hindrance {
        let of_job = |job: &Job| match enforcement::notice(job) {
            _ if self.is_for(&reservation.beneficiary, job.owner.as_ref()) => Hindrance::OwnJobs,
            Some(_) => Hindrance::MovableJob,
            None => Hindrance::ImmovableJob,
        };
        let jobs = self.jobs_staying_on(&self.with_instances(&[account.key.clone()].into()), reservation);
        // Once it has begun, what runs there outside the queue is probably its own.
        let is_used_outside = reservation.from > self.now.wall()
            && (account.taken
                || account.holders.iter().any(|holder| holder.booked.is_some() && holder.job().is_none()));
        let hindrances = [
            jobs.into_iter().map(of_job).max(),
            is_used_outside.then_some(Hindrance::OutsideUse),
            account.problem().map(|_| Hindrance::Closed),
        ];
        hindrances.into_iter().flatten().max().unwrap_or(Hindrance::None)
    }

    fn candidates(&self, reservation: &Reservation) -> Vec<Candidate<'_>> {
        let rivals = self.reservations().filter(|other| {
            other.id != reservation.id && other.overlaps(reservation.from, reservation.until)
        });
        let taken: BTreeSet<_> = rivals.flat_map(|other| &other.gpus).collect();
        let gpus = self
            .scheduler
            .accounts()
            .filter(|gpu| !gpu.device.is_mig_instance() && !taken.contains(&gpu.key));
        gpus.map(|gpu| Candidate {
            device: &gpu.device,
            key: &gpu.key,
            hindrance: self.hindrance(gpu, reservation),
        })
        .collect()
    }

    /// In a round.
    pub(super) fn reserve(&mut self, request: RequestId, new: NewReservation) -> Result<(), Rejection> {
        let made = self.reservations().find(|made| made.ticket == new.ticket).map(|made| made.id);
        if let Some(id) = made {
            self.grant(request, Answer::Reserved(id));
            return Ok(());
        }
        let now = self.now.wall();
        let mut reservation = Reservation {
            id: self.placement.reservations.last_id + 1,
            ticket: new.ticket,
            beneficiary: new.beneficiary,
            gpus: BTreeSet::new(),
            from: new.from.max(now),
            until: new.until,
        };
        let invalid = |message: String| Err(Rejection::new(ErrorCode::Invalid, message));
        if new.gpus == 0 {
            return invalid("a reservation needs at least one GPU".to_owned());
        } else if reservation.until <= reservation.from {
            return invalid("--until must be after --from, and after now".to_owned());
        } else if reservation.until > now + FURTHEST_END {
            return invalid(format!("a reservation must end within {FURTHEST_END}"));
        } else if self.reservations().count() >= MOST_RESERVATIONS {
            let message = format!("there can be {MOST_RESERVATIONS} reservations; cancel one first");
            return Err(Rejection::new(ErrorCode::LimitReached, message));
        }

        let withheld = self.withheld();
        let wanted = Needs { gpus: new.gpus, models: new.models, ..Needs::default() };
        let mut candidates = self.candidates(&reservation);
        candidates
            .retain(|gpu| !withheld.contains(gpu.key) && wanted.takes_model(gpu.device.name.as_deref()));
        reservation.gpus = reserving::choose(&candidates, new.gpus as usize).ok_or_else(|| {
            let message = format!(
                "{} can't be reserved, since {} could be had then; `gpuyard reserve` lists the other reservations",
                wanted.describe_gpus(),
                if candidates.is_empty() { "none".to_owned() } else { format!("only {}", count(candidates.len(), "such GPU")) }
            );
            Rejection::new(ErrorCode::Unsatisfiable, message)
        })?;
        let mut reservations = self.reservations_to_save();
        reservations.last_id = reservation.id;
        reservations.all.push(reservation);
        self.emit(Effect::Save(Some(request), Setting::Reservations(reservations)));
        Ok(())
    }

    pub(super) fn unreserve(&mut self, request: RequestId, id: u64, again: bool) -> Result<(), Rejection> {
        if !again && self.reservations().all(|reservation| reservation.id != id) {
            let message = format!("there is no reservation {id}; `gpuyard reserve` lists them");
            return Err(Rejection::new(ErrorCode::NotFound, message));
        }
        let mut reservations = self.reservations_to_save();
        reservations.all.retain(|reservation| reservation.id != id);
        self.emit(Effect::Save(Some(request), Setting::Reservations(reservations)));
        Ok(())
    }

    /// For those that are on disk.
    pub(super) fn take_reservations(&mut self, request: Option<RequestId>, reservations: Reservations) {
        let is_new = reservations.last_id > self.placement.reservations.last_id;
        self.placement.reservations = reservations;
        self.show_reservations();
        let Some(request) = request else { return };
        if let Some(notice) =
            self.placement.reservations.all.last().filter(|_| is_new).and_then(|new| self.notice_on(new))
        {
            self.reply(request, Reply::Notice(notice));
        }
        self.grant(request, Answer::Reserved(self.placement.reservations.last_id));
    }

    /// Why it may give less than it seems to.
    fn notice_on(&self, reservation: &Reservation) -> Option<String> {
        if !self.instance.is_service {
            return Some("this daemon is your own, so the reservation binds only your jobs; the system service binds everybody's".to_owned());
        }
        let team = &self.settings.team;
        let caps = match reservation.beneficiary {
            Beneficiary::User { uid, .. } => team.limits(uid).at_once,
            Beneficiary::Group { gid, .. } => team.groups.iter().find(|group| group.gid == gid)?.caps,
        };
        let most = caps.milli_gpus.filter(|most| *most < reservation.gpus.len() as u64 * 1000)?;
        Some(format!(
            "{} still has max_gpus = {}; raise that in the config",
            reservation.beneficiary,
            most as f64 / 1000.0
        ))
    }

    /// Whenever they, the users or the GPUs may have changed.
    pub(super) fn show_reservations(&mut self) {
        let set_aside = |reservation: &Reservation| {
            let users = self.users.all().map(|user| &user.identity).filter(|_| self.instance.is_service);
            let mut owners: BTreeSet<_> =
                users.filter(|who| reservation.beneficiary.includes(who)).map(|who| who.uid).collect();
            if !self.instance.is_service && self.is_for(&reservation.beneficiary, None) {
                owners.insert(0);
            }
            let gpus = self.with_instances(&reservation.gpus);
            SetAside { reservation: Reservation { gpus, ..reservation.clone() }, owners }
        };
        self.scheduler.set_reservations(self.reservations().map(set_aside).collect());
    }

    /// Before GPUs are given out, so that one that has just come free goes to a reservation that is hindered.
    pub(super) fn improve_reservations(&mut self) {
        let mut has_changed = false;
        for position in 0..self.placement.reservations.all.len() {
            let mut reservation = self.placement.reservations.all[position].clone();
            while reservation.until > self.now.wall() && {
                let candidates = self.candidates(&reservation);
                reserving::improve(&mut reservation, &candidates)
            } {
                self.placement.reservations.all[position] = reservation.clone();
                has_changed = true;
            }
        }
        if has_changed {
            self.placement.reservations = self.reservations_to_save();
            self.emit(Effect::Save(None, Setting::Reservations(self.placement.reservations.clone())));
        }
        self.show_reservations();
    }

    /// The reservation that a job may not be on any longer, if it holds `grant`.
    pub(super) fn reservation_against(&self, job: &Job, grant: &Grant, now: Millis) -> Option<&Reservation> {
        let mut against = self.scheduler.reservations_against(job.id, stay_on(job, grant), now);
        against.find(|reservation| grant.devices().any(|key| reservation.gpus.contains(key)))
    }

    /// In a round: moves or suspends the jobs whose time on reserved GPUs is up.
    pub(super) fn empty_reserved_gpus(&mut self) {
        let now = self.now.wall();
        let reason = |job: &Job| {
            let reservation = self.reservation_against(job, &job.attempt()?.grant, now)?;
            Some((
                job.id,
                format!("reservation {} keeps its GPU for {}", reservation.id, reservation.beneficiary),
            ))
        };
        let movable =
            self.started_jobs().filter(|job| job.runs_undisturbed() && enforcement::notice(job).is_some());
        let movable =
            movable.filter(|job| !enforcement::has_just_refused(job, enforcement::RETRY_AFTER, now));
        for (id, reason) in movable.filter_map(|job| reason(job)).collect::<Vec<_>>() {
            if let Ok(action) = self.move_or_suspend(id, &reason) {
                self.report_act(id, action, &reason);
            }
        }
    }
}
