//! Reading clients' requests. Whatever they change is changed here; the answers wait for the commit.

use std::time::{Duration, Instant};

use gpuyard_api::envelope::Envelope;
use gpuyard_api::protocol::{LARGEST_REQUEST, Reply, Request};
use gpuyard_core::visibility::Viewpoint;

use super::access::deed;
use super::connections::{BUSY, Connection, Follower, MOST_BUFFERED, Pending};
use super::moves::Petition;
use super::users::work_clock;
use super::waits::{Purpose, Scope};
use super::watch::{Link, Watch};
use super::{Daemon, Stop};

/// How long `gpus` waits for a new reading when there is an old one to show, and when there is none.
const READING_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_READING_PATIENCE: Duration = Duration::from_secs(8);

impl Daemon {
    pub(super) fn serve_connection(&mut self, id: u64) {
        let caller = self.connections.open.get(&id).and_then(|connection| connection.caller.as_ref());
        if let Some(until) = self.users.rests_until(caller) {
            return self.connections.rest(id, until, &self.poller);
        }
        let Some(mut connection) = self.connections.open.remove(&id) else { return };
        let began = work_clock();
        let open = connection.read();
        while let Some(line) = connection.inbox.next_line() {
            match Envelope::parse(&line) {
                Ok((responder, envelope)) => {
                    connection.responder = responder;
                    if let Err(reason) = self.vet(&mut connection, envelope) {
                        connection.send(&Reply::Refused(reason));
                    }
                }
                Err((responder, rejection)) => {
                    connection.responder = responder;
                    connection.send(&Reply::Error(rejection));
                }
            }
        }
        self.users.bill(connection.caller.as_ref(), began);
        // A client that gave up before we got to its submission has been told that it failed.
        let open = open
            && !(matches!(connection.pending, Some(Pending::Submission { .. })) && connection.has_hung_up());
        let is_greedy = self.connections.buffers_too_much(&connection);
        if open && !is_greedy && connection.inbox.len() as u64 <= LARGEST_REQUEST.0 {
            self.connections.open.insert(id, connection);
            return;
        }
        connection.owns.into_iter().for_each(|job| self.client_left(job));
        if is_greedy {
            connection.close_with(format!(
                "your requests and their unread answers are limited to {MOST_BUFFERED} together"
            ));
        } else if open {
            connection.close_with(format!("a request is limited to {LARGEST_REQUEST}"));
        }
    }

    fn vet(&mut self, connection: &mut Connection, envelope: Envelope<Request>) -> Result<(), String> {
        if envelope.request.is_lasting()
            && self.connections.open.len() >= self.capacity.most_lasting_clients()
        {
            connection.send(&Reply::Busy(BUSY.to_owned()));
            return Ok(());
        }
        self.refresh_config();
        // The service's driver is root's to choose.
        if !self.home.is_service
            && !self.sensor.has_seen_gpus()
            && let Some(path) = &envelope.library_path
        {
            self.sensor.offer_library_path(path.clone().if_it_has_the_driver());
        }
        connection.undecided = deed(&envelope.request);
        let result = self
            .permit(connection.caller.as_ref(), &envelope.request)
            .and_then(|()| self.handle(connection, envelope));
        let awaits_reading = matches!(
            connection.pending,
            Some(Pending::Petition(
                Petition::Move { .. } | Petition::Drain { .. } | Petition::Rebalance { .. }
            ))
        );
        if result.is_err() || !awaits_reading {
            self.audit_decision(connection, result.as_ref().err());
        }
        result
    }

    fn handle(&mut self, connection: &mut Connection, envelope: Envelope<Request>) -> Result<(), String> {
        if !matches!(envelope.request, Request::RunningJobs | Request::Status) {
            self.note_client();
        }
        if !matches!(
            envelope.request,
            Request::Status | Request::Stop | Request::Started(_) | Request::RunningJobs
        ) {
            self.config.problem.iter().for_each(|problem| connection.send(&Reply::Notice(problem.clone())));
        }
        connection.pending = Some(match envelope.request {
            Request::Submit(submission) => {
                return self.receive_submission(connection, submission, envelope.again);
            }
            Request::Started(job) => {
                if let Some(Watch { link: Link::Offered { .. }, .. }) = self.watches.get(&job) {
                    self.check_attempt(job);
                }
                return Ok(());
            }
            Request::Attach(job) => {
                self.find(job)?
                    .client
                    .as_ref()
                    .ok_or_else(|| format!("job {job} was not started by `gpuyard run`"))?;
                connection.owns = Some(job);
                self.unattended.remove(&job);
                self.unpark(job);
                let move_told = self.find(job)?.moves.last().map(|(ticket, _)| *ticket);
                Pending::Follow(Follower { job, ready: true, told: None, warnings_told: 0, move_told })
            }
            Request::Enter { job, token } => {
                let is_in = self.admit_shim(job, &token, connection.pid)?;
                Pending::Amended(is_in.then_some(job).into_iter().collect())
            }
            Request::Overview => Pending::Overview,
            Request::Usage { since, until } => {
                self.charge_running();
                Pending::Usage { since, until }
            }
            Request::Audit { since, after } => {
                self.journal.hurry_books();
                Pending::Audit { since, after }
            }
            Request::Close(within) => Pending::Amended(self.close(within)?),
            Request::List { all, after, group } => Pending::List { all, after, group },
            Request::Members { group, all } => Pending::Members { group, all },
            Request::Amend { jobs, change, strict } => Pending::Amended(self.amend(
                connection.caller.as_ref(),
                jobs,
                change,
                strict,
                envelope.again,
            )?),
            Request::Show(job) => Pending::Show(job),
            Request::Wait(jobs) => Pending::Ends(self.await_named(jobs, Purpose::End)?),
            Request::Watch(jobs) => Pending::Ends(self.await_named(jobs, Purpose::Results(Scope::Named))?),
            Request::WatchGroup(name) => Pending::Ends(self.await_group(connection.caller.as_ref(), &name)?),
            Request::WatchAll { attempt, began } => Pending::Ends(self.await_all(attempt.as_deref(), began)),
            Request::Cancel(jobs) => Pending::Ends(self.cancel_all(connection, jobs, envelope.again)?),
            Request::CancelGroup(name) => Pending::Ends(self.cancel_group(connection, &name)?),
            Request::LackOfSpace => {
                self.log_keeper.note_lack_of_space(connection.caller.as_ref().map(|caller| caller.uid));
                return Ok(());
            }
            Request::Move { job, command: wish, ticket } => {
                Pending::Petition(self.receive_wish(job, wish, ticket, envelope.again)?)
            }
            Request::Drain { gpus, undo } => {
                Pending::Petition(Petition::Drain { gpus, undo, since: Instant::now() })
            }
            Request::Rebalance => {
                Pending::Petition(Petition::Rebalance { for_real: true, since: Instant::now() })
            }
            Request::Plan => {
                Pending::Petition(Petition::Rebalance { for_real: false, since: Instant::now() })
            }
            Request::Gpus(viewpoint) => {
                let patience =
                    if self.sensor.inventory.is_some() { READING_PATIENCE } else { FIRST_READING_PATIENCE };
                let asked = Instant::now();
                Pending::Gpus {
                    viewpoint: self.relative_viewpoint(viewpoint),
                    asked,
                    until: asked + patience,
                }
            }
            Request::TopSnapshot => {
                self.note_look();
                Pending::TopSnapshot
            }
            Request::RunningJobs => Pending::RunningJobs,
            Request::Subscribe => return Err("this daemon sends no events".to_owned()),
            Request::Status => Pending::Status,
            Request::Stop => {
                self.stopping = Some(Stop::Deliberate);
                Pending::Status
            }
        });
        Ok(())
    }

    /// Drops what a client says of its device access when that is the same as ours.
    pub(super) fn relative_viewpoint(&self, viewpoint: Viewpoint) -> Viewpoint {
        let minors = viewpoint
            .minors
            .filter(|theirs| Some(theirs) != gpuyard_probe::host::openable_gpu_minors().as_ref());
        Viewpoint { minors, ..viewpoint }
    }
}
