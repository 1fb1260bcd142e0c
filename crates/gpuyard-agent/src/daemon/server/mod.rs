//! The local API: reading clients' requests, and answering each when its wait is over.

mod access;
mod connections;
mod follower;
mod pending;
mod routing;
mod throttle;
mod waits;

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::time::{Duration, Instant};

use gpuyard_api::envelope::{Envelope, Responder};
use gpuyard_api::event::JobEvent;
use gpuyard_api::protocol::{Mode, Reply, Request, Submission};
use gpuyard_core::engine::{self, Engine, Event, RequestId, StateChange};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::JobId;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::time::Moment;

use self::access::AuditAction;
use self::connections::{Client, Connections};
use self::pending::Pending;
use self::routing::{Route, Router};
use self::throttle::Throttle;
use super::attempts::Attempts;
use super::intake::Received;
use super::machine::Capacity;
use super::poller::Poller;
use super::shared::Shared;
use super::views::{Forecast, Views};
use crate::sys::clock;

/// How many requests one connection may have open.
const MOST_CALLS: usize = 64;
/// How many a user may have on average, for each connection that they are allowed. A `run` can have two.
const CALLS_PER_CONNECTION: usize = 2;

#[derive(Default)]
pub struct Server {
    connections: Connections,
    /// The requests that are yet to get their last reply.
    calls: BTreeMap<RequestId, Call>,
    last_request: u64,
    throttle: Throttle,
    /// The views use it while the server answers.
    pub forecast: Rc<Forecast>,
}

struct Call {
    from: Sender,
    uid: Option<u32>,
    pending: Pending,
    /// What the audit trail is to say of it, once it has been granted or refused.
    undecided: Option<AuditAction>,
}

#[derive(Clone, Copy)]
struct Sender {
    connection: u64,
    responder: Responder,
}

/// A request that has been read, and is yet to be handled.
pub struct Incoming {
    from: Sender,
    pub caller: Option<Identity>,
    pub envelope: Envelope,
}

/// A connection that has just been read.
pub struct Reading {
    connection: u64,
    is_open: bool,
    began: Duration,
}

#[derive(Default)]
pub struct Handled {
    pub events: Vec<Event>,
    /// The daemon has been told to stop.
    pub stops: bool,
}

fn audit(caller: Option<u32>, action: Option<AuditAction>, refusal: Option<&Rejection>) -> Option<Event> {
    let AuditAction { action, detail } = action?;
    Some(Event::Audit { caller, action, detail, refusal: refusal.map(Rejection::to_string) })
}

impl Sender {
    fn client(self, connections: &mut Connections) -> Option<Client<'_>> {
        Some(Client { connection: connections.get_mut(self.connection)?, responder: self.responder })
    }
}

impl Server {
    pub fn accept(&mut self, shared: Shared, listener: &UnixListener, capacity: &Capacity) {
        self.connections.accept(shared, listener, capacity.most_clients());
    }

    pub fn has_calls(&self) -> bool {
        self.calls.values().any(|call| !matches!(call.pending, Pending::Events))
    }

    pub fn awaited_jobs(&self) -> impl Iterator<Item = JobId> {
        let waits = self
            .calls
            .values()
            .filter_map(|call| if let Pending::Ends(wait) = &call.pending { Some(wait) } else { None });
        waits.flat_map(|wait| wait.jobs()).copied()
    }

    pub fn next_wake(&self, engine: &Engine) -> Option<Instant> {
        let deadlines = self.calls.values().filter_map(|call| match &call.pending {
            Pending::Submission { submission, asked, .. } if can_be_judged(engine, submission, *asked) => {
                Some(*asked)
            }
            Pending::Submission { until, .. } | Pending::Gpus { until, .. } => Some(*until),
            _ => None,
        });
        deadlines.map(clock::instant_of).chain(self.connections.next_wake()).min()
    }

    pub fn wake_rested(&mut self, poller: &Poller) {
        self.connections.wake_rested(poller);
    }

    pub fn bill(&mut self, caller: Option<&Identity>, since: Duration) {
        self.throttle.bill(caller, since);
    }

    /// `None` if its user has had too much of the daemon's time for now.
    pub fn begin_reading(&mut self, id: u64, poller: &Poller) -> Option<Reading> {
        let connection = self.connections.get_mut(id)?;
        if let Some(until) = self.throttle.rests_until(connection.caller.as_ref()) {
            self.connections.rest(id, until, poller);
            return None;
        }
        let began = clock::thread_time();
        Some(Reading { connection: id, is_open: connection.read(), began })
    }

    /// The next that has come in full, and that there is room for.
    pub fn next_request(&mut self, reading: &Reading, capacity: &Capacity) -> Option<Incoming> {
        let is_crowded = self.connections.count() > capacity.most_lasting_clients();
        let connection = self.connections.get_mut(reading.connection)?;
        loop {
            let (responder, rejection) = match Envelope::parse(&connection.inbox.next_line()?) {
                Ok((responder, envelope)) if is_crowded && envelope.request.is_lasting() => {
                    (responder, connections::busy())
                }
                Ok((responder, envelope)) => {
                    let from = Sender { connection: reading.connection, responder };
                    return Some(Incoming { from, caller: connection.caller.clone(), envelope });
                }
                Err(refused) => refused,
            };
            Client { connection, responder }.send(&Reply::Error(rejection));
        }
    }

    /// Closes the connection if that is due, and gives what the engine must know of it.
    pub fn end_reading(&mut self, Reading { connection: id, is_open, began }: Reading) -> Vec<Event> {
        let Some(connection) = self.connections.get(id) else { return Vec::new() };
        self.throttle.bill(connection.caller.as_ref(), began);
        // A client that gave up before we got to its submission has been told that it failed.
        let is_submitting =
            self.calls_of(id).any(|(_, call)| matches!(call.pending, Pending::Submission { .. }));
        let has_left = !is_open || (is_submitting && connection.has_hung_up());
        let excess = self.connections.excess_of(id);
        if !has_left && excess.is_none() {
            return Vec::new();
        }
        let mut events = self.drop_calls(id, |_| true);
        events.extend(self.connections.close(id, excess).into_iter().map(Event::ClientLeft));
        events
    }

    fn calls_of(&self, connection: u64) -> impl Iterator<Item = (&RequestId, &Call)> {
        self.calls.iter().filter(move |(_, call)| call.from.connection == connection)
    }

    /// An open request holds memory and takes time at each turn, so the service also counts each user's together.
    fn check_room_for_call(
        &self,
        shared: Shared,
        connection: u64,
        uid: Option<u32>,
    ) -> Result<(), Rejection> {
        let refuse = |limit: String| {
            Err(Rejection::new(ErrorCode::LimitReached, format!("{limit}; wait for a reply")))
        };
        if self.calls_of(connection).count() >= MOST_CALLS {
            return refuse(format!("a connection may have {MOST_CALLS} requests open"));
        }
        let Some(uid) = uid.filter(|uid| *uid != 0) else { return Ok(()) };
        let most = shared.team().limits(uid).connections.saturating_mul(CALLS_PER_CONNECTION).max(MOST_CALLS);
        if self.calls.values().filter(|call| call.uid == Some(uid)).count() >= most {
            return refuse(format!("you may have {most} requests open"));
        }
        Ok(())
    }

    fn drop_calls(&mut self, connection: u64, is_over: impl Fn(&Call) -> bool) -> Vec<Event> {
        let dropped =
            self.calls.extract_if(.., |_, call| call.from.connection == connection && is_over(call));
        dropped
            .filter(|(_, call)| matches!(call.pending, Pending::Engine))
            .map(|(id, _)| Event::Withdraw(id))
            .collect()
    }

    pub fn handle(
        &mut self,
        shared: Shared,
        attempts: &Attempts,
        is_replaceable: bool,
        incoming: Incoming,
    ) -> Handled {
        let Incoming { from, caller, envelope: Envelope { request, again, .. } } = incoming;
        let uid = caller.as_ref().map(|caller| caller.uid);
        let room = self.check_room_for_call(shared, from.connection, uid);
        let Some(mut client) = from.client(&mut self.connections) else { return Handled::default() };
        self.last_request += 1;
        let id = RequestId(self.last_request);
        let action = access::audit_action(&request);
        let stops = matches!(request, Request::Stop);
        if let Some(problem) = shared.site.config_problem()
            && !matches!(
                request,
                Request::Status | Request::Stop | Request::Started(_) | Request::RunningJobs
            )
        {
            client.tell(problem.clone());
        }

        let mut router = Router { shared, attempts, client, id, again, is_replaceable };
        let permitted = room.and_then(|()| access::permit(shared, caller.as_ref(), &request));
        let Route { event, pending } = match permitted.and_then(|()| router.route(request)) {
            Ok(route) => route,
            Err(rejection) => {
                let events = audit(uid, action, Some(&rejection)).into_iter().collect();
                router.client.send(&Reply::Error(rejection));
                return Handled { events, stops: false };
            }
        };
        let mut events = Vec::new();
        if let Some(pending) = pending {
            events = self.drop_calls(from.connection, |earlier| replaces(from, &pending, earlier));
            let mut call = Call { from, uid, pending, undecided: action };
            if stops {
                events.extend(audit(uid, call.undecided.take(), None));
            }
            self.calls.insert(id, call);
        }
        events.extend(event);
        Handled { events, stops }
    }

    /// The next that can be judged now.
    pub fn take_due_submission(&mut self, engine: &Engine) -> Option<(RequestId, Received)> {
        let now = clock::both();
        let is_due = |pending: &Pending| match pending {
            Pending::Submission { submission, asked, until } => {
                now.has_reached(*until) || can_be_judged(engine, submission, *asked)
            }
            _ => false,
        };
        let (id, call) = self.calls.iter_mut().find(|(_, call)| is_due(&call.pending))?;
        let Pending::Submission { submission, .. } = std::mem::replace(&mut call.pending, Pending::Engine)
        else {
            return None;
        };
        let is_foreground = matches!(submission.mode, Mode::Foreground(..));
        call.pending = Pending::Jobs { count: submission.more.len() as u64 + 1, is_foreground };
        let connection = self.connections.get(call.from.connection)?;
        Some((
            *id,
            Received { submission: *submission, caller: connection.caller.clone(), pid: connection.pid },
        ))
    }

    /// Passes on what the engine says to a request. Gives the audit trail's entry, if that decides it.
    pub fn take_reply(&mut self, shared: Shared, id: RequestId, reply: engine::Reply) -> Option<Event> {
        let call = self.calls.get_mut(&id)?;
        let mut client = call.from.client(&mut self.connections)?;
        let uid = client.uid();
        match reply {
            engine::Reply::Notice(notice) => {
                client.tell(notice);
                None
            }
            engine::Reply::Accepted => audit(uid, call.undecided.take(), None),
            engine::Reply::Numbered(first) => {
                let Pending::Jobs { count, is_foreground } = call.pending else { return None };
                if is_foreground {
                    client.connection.foreground_jobs.insert(first);
                }
                let detail = if count == 1 {
                    format!("job {first}")
                } else {
                    format!("jobs {first}-{}", first.0 + count - 1)
                };
                audit(uid, call.undecided.take().map(|action| AuditAction { detail, ..action }), None)
            }
            engine::Reply::Refused(rejection) => {
                let entry = audit(uid, self.calls.remove(&id)?.undecided, Some(&rejection));
                client.send(&Reply::Error(rejection));
                entry
            }
            // The client of a cancel waits on until the jobs have ended.
            engine::Reply::Done(_) if matches!(call.pending, Pending::Ends(_)) => None,
            engine::Reply::Done(answer) => {
                if let Some(problem) = shared.engine.commit_problem() {
                    client.tell(problem);
                }
                client.send(&pending::reply_for(answer));
                // The commit is over, and a submitter needn't wait for shims to start.
                client.connection.flush(shared.poller);
                audit(uid, self.calls.remove(&id)?.undecided, None)
            }
        }
    }

    /// Tells those who have subscribed. Every user may know every job's state.
    pub fn publish(&mut self, changes: &[StateChange]) {
        let time_ms = crate::now();
        let mut backlogs = None;
        self.calls.retain(|_, call| {
            if !matches!(call.pending, Pending::Events) {
                return true;
            }
            let backlogs = backlogs.get_or_insert_with(|| self.connections.backlogs());
            let Some(mut client) = call.from.client(&mut self.connections) else { return false };
            changes.iter().all(|&StateChange { job, uid, state }| {
                backlogs.send(&mut client, &Reply::Event(JobEvent { job, uid, state, time_ms }))
            })
        });
    }

    /// After each turn's commit. Returns whether a client waits for the driver.
    pub fn answer(&mut self, views: &Views, ticked: bool) -> bool {
        let mut backlogs = self.connections.backlogs();
        self.calls.retain(|_, Call { from, pending, .. }| {
            let Some(mut client) = from.client(&mut self.connections) else { return false };
            // Looking in on one that waits costs next to nothing, and less than reading the clock.
            let is_billed = client.caller().is_some()
                && (ticked || matches!(pending, Pending::Query(_) | Pending::Gpus { .. }));
            let began = is_billed.then(clock::thread_time);
            let reply = pending
                .answer(views, &mut client, ticked)
                .unwrap_or_else(|rejection| Some(Reply::Error(rejection)));
            let is_open = reply.is_none();
            if let Some(mut reply) = reply {
                access::censor(views.shared, client.caller(), &mut reply);
                backlogs.send(&mut client, &reply);
            }
            if let Some(began) = began {
                self.throttle.bill(client.caller(), began);
            }
            is_open
        });
        self.connections.flush(views.shared.poller);
        self.calls
            .values()
            .any(|call| matches!(call.pending, Pending::Gpus { .. } | Pending::Submission { .. }))
    }
}

/// Without ids a client can't tell replies apart, so it waits for one at a time. A `run` attaches again for each attempt.
fn replaces(from: Sender, pending: &Pending, earlier: &Call) -> bool {
    match (pending, &earlier.pending) {
        (Pending::Follow(new), Pending::Follow(old)) if new.job() == old.job() => true,
        _ => from.responder.id.is_none() && earlier.from.responder.id.is_none(),
    }
}

/// A process is adopted on accounts that show it, and any other job needs only to know what the machine has.
fn can_be_judged(engine: &Engine, submission: &Submission, asked: Moment) -> bool {
    let driver = engine.driver();
    match submission.mode {
        Mode::Adopted(..) => driver.has_answered_since(asked) && !driver.has_news(),
        _ => submission.request.gpus == Some(0) || driver.knows_the_machine(clock::both()),
    }
}
