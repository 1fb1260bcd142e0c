//! Carrying out what users ask for.

use std::rc::Rc;

use super::moves::MoveRequest;
use super::updates::UpdateRequest;
use super::{Answer, Command, Effect, Engine, Reply, RequestId, Setting};
use crate::identity::Identity;
use crate::job::{Change, Job, JobId, Transition};
use crate::policy::{access, enforcement};
use crate::rejection::{ErrorCode, Rejection};
use crate::units::Millis;

const FURTHEST_CLOSING: Millis = Millis::days(365);

impl Engine {
    pub(super) fn obey(&mut self, request: RequestId, caller: Option<Identity>, command: Command) {
        let result = match command {
            Command::Submit(new) => self.submit(request, caller, *new),
            Command::Cancel { jobs, reason } => {
                let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                // Later jobs go first, so that one that depends on another is cancelled in its own right.
                for id in jobs.iter().rev() {
                    self.cancel(*id, &(self.on_whose_word(caller.as_ref(), *id) + &reason));
                }
                self.grant(request, Answer::Jobs(jobs));
                Ok(())
            }
            Command::Amend { jobs, change } => self.amend(request, caller.as_ref(), jobs, change),
            Command::Update { jobs, update } => {
                self.request_update(request, UpdateRequest { caller, jobs, update: *update });
                Ok(())
            }
            Command::Move { job, command, ticket, again } => {
                self.receive_move_command(request, caller.as_ref(), job, command, ticket, again)
            }
            Command::Drain { gpus, undo } => self.await_reading(request, MoveRequest::Drain { gpus, undo }),
            Command::Rebalance => self.await_reading(request, MoveRequest::Rebalance),
            Command::Plan => self.await_reading(request, MoveRequest::Plan),
            Command::Grow { token, gpu, bytes } => {
                self.request_growth(request, token, gpu, bytes);
                Ok(())
            }
            Command::Reserve(new) => self.await_reading(request, MoveRequest::Reserve(new)),
            Command::Unreserve { id, again } => self.unreserve(request, id, again),
            Command::Close(within) => self.close(request, within),
        };
        if let Err(rejection) = result {
            self.reply(request, Reply::Refused(rejection));
        }
    }

    pub(super) fn reply(&mut self, request: RequestId, reply: Reply) {
        self.emit(Effect::Reply(request, reply));
    }

    /// The answer waits for the commit.
    pub(super) fn grant(&mut self, request: RequestId, answer: Answer) {
        self.reply(request, Reply::Accepted);
        self.pending.answers.push((request, answer));
    }

    /// Why something is done to a job that this caller has asked for.
    pub(super) fn on_whose_word(&self, caller: Option<&Identity>, id: JobId) -> String {
        match caller.filter(|caller| self.jobs.get(id).is_some_and(|job| job.uid() != Some(caller.uid))) {
            Some(admin) => format!("{}, an admin, asked for that", self.users.name(admin.uid)),
            None => "its owner asked for that".to_owned(),
        }
    }

    fn amend(
        &mut self,
        request: RequestId,
        caller: Option<&Identity>,
        jobs: Vec<Rc<Job>>,
        change: Change,
    ) -> Result<(), Rejection> {
        let ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
        // The engine's own copies are then changed in place.
        let ended: Vec<_> = jobs.into_iter().filter(|job| job.has_ended()).collect();
        match change {
            Change::Rerun => self.rerun(caller, ended)?,
            // One with anything to change is a `Command::Update`.
            Change::Update => {}
            Change::Hold => self.transition_all(&ids, || Transition::Hold),
            Change::Release => self.transition_all(&ids, || Transition::Release),
            Change::Priority(priority) => {
                if let Some(caller) = caller {
                    access::check_priority(&self.settings.team, caller, priority)?;
                }
                for id in &ids {
                    if let Some(job) = self.jobs.edit(*id) {
                        job.options.priority = priority;
                    }
                    self.scheduler.set_priority(*id, priority);
                }
            }
        }
        self.grant(request, Answer::Jobs(ids));
        Ok(())
    }

    fn transition_all(&mut self, ids: &[JobId], transition: impl Fn() -> Transition) {
        for id in ids {
            self.transition(*id, transition());
        }
    }

    fn close(&mut self, request: RequestId, within: Option<Millis>) -> Result<(), Rejection> {
        if within > Some(FURTHEST_CLOSING) {
            let message = format!("a drain can be set at most {FURTHEST_CLOSING} ahead");
            return Err(Rejection::new(ErrorCode::Invalid, message));
        }
        self.emit(Effect::Save(
            Some(request),
            Setting::Closing(within.map(|within| self.now.wall() + within)),
        ));
        Ok(())
    }

    pub(super) fn apply_setting(&mut self, request: Option<RequestId>, setting: Setting) {
        match setting {
            Setting::Drained(gpus) => {
                self.placement.drained = gpus;
                self.show_accounts(self.scheduler.accounts().cloned().collect());
                if let Some(request) = request {
                    self.await_calm(request);
                }
            }
            Setting::Reservations(reservations) => self.take_reservations(request, reservations),
            Setting::Closing(moment) => {
                self.placement.closes_at = moment;
                self.scheduler.close_at(moment);
                if let Some(request) = request {
                    self.grant(request, Answer::Jobs(self.overstayers()));
                }
            }
        }
    }

    /// The jobs that nothing will have ended when the server is to be empty.
    fn overstayers(&self) -> Vec<JobId> {
        let Some(closing) = self.placement.closes_at else { return Vec::new() };
        let overstays =
            |job: &&Rc<Job>| enforcement::may_overstay(job, closing) && !enforcement::saves_for_closing(job);
        self.started_jobs().filter(overstays).map(|job| job.id).collect()
    }
}
