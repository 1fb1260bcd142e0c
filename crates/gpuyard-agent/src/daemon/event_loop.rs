//! The loop: waiting for I/O, telling the engine, and handing its effects to the parts.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use gpuyard_api::protocol::Request;
use gpuyard_core::engine::{self, AttemptAction, AttemptNews, Command, Effect, Engine, Event, Level, Reply};
use gpuyard_core::job::{Job, MoveMethod};
use gpuyard_probe::host;

use super::attempts::{Attempts, guards};
use super::claims::Claims;
use super::database::Database;
use super::housekeeper::Housekeeper;
use super::instance::Instance;
use super::machine::Machine;
use super::notifier::Notifier;
use super::poller::{Poller, Source};
use super::sampler::Sampler;
use super::server::{Handled, Incoming, Server};
use super::shared::Shared;
use super::site::{self, Site};
use super::views::Views;
use super::{intake, settings};
use crate::formats::store::Store;
use crate::helpers::hook;
use crate::sys::error::Result;
use crate::sys::{clock, logging, os};

pub struct Daemon {
    engine: Engine,
    site: Site,
    database: Database,
    poller: Poller,

    instance: Instance,
    server: Server,
    attempts: Attempts,
    claims: Claims,
    machine: Machine,
    sampler: Sampler,
    notifier: Notifier,
    housekeeper: Housekeeper,
}

/// A method would borrow the whole daemon, and then no part could be changed beside it.
macro_rules! shared {
    ($daemon:ident) => {
        Shared {
            engine: &$daemon.engine,
            site: &$daemon.site,
            database: &$daemon.database,
            poller: &$daemon.poller,
        }
    };
}

impl Daemon {
    /// `jobs` are those that the last daemon left.
    pub fn new(
        mut site: Site,
        store: Store,
        poller: Poller,
        instance: Instance,
        jobs: Vec<Job>,
    ) -> Result<Self> {
        let identity = engine::Instance {
            is_service: site.home().is_service,
            user: host::user_name(rustix::process::geteuid().as_raw()),
            boot_id: site.boot_id().to_owned(),
        };
        let engine =
            Engine::new(clock::both(), identity, site.settings(), store.last_id()?, Box::new(os::random));
        let mut daemon = Self {
            sampler: Sampler::start(site.home())?,
            machine: Machine::new(&site),
            notifier: Notifier::load(&store),
            housekeeper: Housekeeper::new(site.home(), &store),
            server: Server::default(),
            attempts: Attempts::default(),
            claims: Claims::default(),
            database: Database::new(store),
            engine,
            site,
            poller,
            instance,
        };
        for job in jobs {
            let owner = job.owner.as_ref().and_then(|owner| site::introduce(&daemon.engine, owner));
            daemon.dispatch(owner.into_iter().chain([Event::Restore(Rc::new(job))]));
        }
        Ok(daemon)
    }

    pub fn run(mut self) {
        const VERSION: &str = concat!("gpuyard ", env!("CARGO_PKG_VERSION"));
        tracing::info!("{VERSION} serves {} as pid {}", self.site.home().state.display(), std::process::id());
        for problem in self.site.problems() {
            tracing::warn!("{problem}");
        }
        self.housekeeper.sweep(shared!(self), self.instance.is_in_allocation());
        let found = settings::load(self.site.home());
        self.dispatch(found.into_iter().map(|setting| Event::Saved { request: None, setting }));
        self.meet_users();
        self.dispatch([Event::Audit {
            caller: None,
            action: "start",
            detail: VERSION.to_owned(),
            refusal: None,
        }]);

        loop {
            self.turn();
            if self.instance.is_stopping() {
                break;
            }
            self.wait();
        }

        self.notifier.hand_over(shared!(self));
        _ = self.database.store().save_clock();
        self.machine.release_driver();
        self.instance.leave(self.site.home());
        tracing::info!("stopped; running jobs carry on");
    }

    /// Takes in what has happened since the last turn.
    fn wait(&mut self) {
        let is_idle = self.engine.jobs().is_empty()
            && !self.housekeeper.has_work(shared!(self))
            && !self.notifier.has_waiting()
            && !self.sampler.has_audience();
        let timers = [
            self.engine.next_wake().map(clock::instant_of),
            self.machine.next_wake(),
            self.server.next_wake(&self.engine),
            self.claims.next_wake(),
        ];
        let sources = self
            .poller
            .wait(timers.into_iter().flatten().fold(self.instance.next_tick(is_idle), Instant::min));
        clock::follow();
        // A job's last totals come before its end.
        self.take_sample();
        for source in sources {
            match source {
                Source::Listener => {
                    self.server.accept(shared!(self), self.instance.listener(), self.machine.capacity())
                }
                Source::Connection(id) => self.serve_connection(id),
                Source::Shim(job) => self.dispatch([Event::AttemptStirred(job)]),
                Source::Driver => {
                    let answers = self.machine.receive();
                    self.dispatch(answers);
                    self.take_reading();
                }
                Source::Signals => {
                    if self.instance.take_signals() && !self.refresh_config() {
                        self.configure();
                    }
                }
                Source::Claims => self.claims.note_deletions(),
                Source::Notifier(id) => {
                    let warning = self.notifier.finish(shared!(self), id);
                    self.dispatch(warning);
                }
                Source::Packer(job) => {
                    let notes = self.housekeeper.finish_packing(shared!(self), job);
                    self.dispatch(notes);
                }
            }
        }
    }

    fn turn(&mut self) {
        let ticked = self.instance.take_tick();
        if ticked {
            self.tick();
        }
        self.take_reading();
        self.server.wake_rested(&self.poller);
        self.claims.restore(shared!(self), &self.attempts);
        self.take_submissions();
        if self.instance.is_stopping() {
            self.dispatch([Event::Stopping]);
        }
        self.dispatch([Event::Schedule]);
        self.sampler.post_if_read(shared!(self), &self.machine, &self.attempts);
        // The driver is read while the disk is written.
        self.machine.ask_driver(shared!(self));
        self.dispatch([Event::Flush { has_witness: self.server.has_calls() }]);

        let has_duties = !self.engine.jobs().is_empty() || self.notifier.has_waiting();
        self.instance.keep_watchdog(has_duties && !self.site.home().is_service, ticked);
        let mut notes = self.notifier.start_waiting(shared!(self));
        if !self.instance.is_stopping() {
            notes.extend(self.housekeeper.tend_logs(shared!(self), ticked));
        }
        self.dispatch(notes);
        self.answer(ticked);
        self.machine.ask_driver(shared!(self));
    }

    fn tick(&mut self) {
        self.refresh_config();
        self.read_host();
        for job in self.attempts.poll_guests(&self.engine) {
            self.claims.amend(&self.attempts, &job);
        }
        self.attempts.tidy();
        self.machine.keep_logins_off(&self.site);
        self.dispatch([Event::Tick]);
        if self.instance.has_lost_allocation() {
            self.dispatch([Event::AllocationEnded]);
            if self.engine.started_jobs().next().is_none() {
                tracing::info!("its Slurm allocation has ended");
                self.instance.stop();
            }
        }
        self.instance.keep_in_place(self.site.home(), &self.poller);
        if !self.instance.is_stopping() {
            self.housekeeper
                .prune(shared!(self), || self.server.awaited_jobs().chain(self.notifier.subscribers()).min());
        }
        logging::rotate_if_large();
        self.machine.retry_storing_faults(&self.site);
        self.sampler.begin_sample(shared!(self), &mut self.machine, &self.attempts);
    }

    /// Tells the engine, and carries out its effects until it is at rest.
    fn dispatch(&mut self, events: impl IntoIterator<Item = Event>) {
        let mut events: VecDeque<Event> = events.into_iter().collect();
        while let Some(event) = events.pop_front() {
            for effect in self.engine.handle(clock::both(), event) {
                self.perform(effect, &mut events);
            }
        }
        self.claims.unlock();
    }

    fn perform(&mut self, effect: Effect, answers: &mut VecDeque<Event>) {
        match effect {
            Effect::Log(Level::Debug, message) => tracing::debug!("{message}"),
            Effect::Log(Level::Info, message) => tracing::info!("{message}"),
            Effect::Log(Level::Warn, message) => tracing::warn!("{message}"),
            Effect::Log(Level::Error, message) => tracing::error!("{message}"),
            Effect::ReadDriver => self.machine.want_reading(),
            Effect::LimitInDriver(limit) => self.machine.limit(limit),
            Effect::Survey { lock } => {
                let survey = self.claims.survey(shared!(self), &self.attempts, lock);
                if self.site.home().is_service {
                    answers.extend(self.site.introduce_outsiders(self.machine.users_on_gpus(&survey.claims)));
                }

                answers.push_back(Event::Surveyed(survey));
            }
            Effect::Attempt { token, action } => self.act_on_attempt(token, action, answers),
            Effect::FindClient(job, client) => answers.extend(self.machine.find_client(job, client)),
            Effect::Commit(changes) => {
                self.housekeeper.note_changes(changes.jobs.len());
                answers.push_back(Event::Committed(
                    self.database.commit(&changes).map_err(|error| error.to_string()),
                ));
            }
            Effect::Save(request, setting) => match (settings::save(self.site.home(), &setting), request) {
                (Ok(()), _) => answers.push_back(Event::Saved { request, setting }),
                (Err(error), Some(request)) => answers.extend(self.server.take_reply(
                    shared!(self),
                    request,
                    Reply::Refused(error.into()),
                )),
                (Err(error), None) => tracing::warn!("{error}"),
            },
            Effect::Annotate(job, annotation) => answers.extend(shared!(self).annotate(job, annotation)),
            Effect::Reply(request, reply) => {
                if let Reply::Numbered(first) = reply {
                    self.database.number(first);
                }
                answers.extend(self.server.take_reply(shared!(self), request, reply));
            }
            Effect::Notify(notification) => answers.extend(self.notifier.post(shared!(self), &notification)),
            Effect::StatesChanged(changes) => self.server.publish(&changes),
            Effect::Archived(jobs) => self.housekeeper.note_ended(&jobs),
            Effect::ReopenLog(job) => self.housekeeper.let_go_of_log(job),
            Effect::LackOfSpace(user) => self.housekeeper.note_lack_of_space(user),
        }
    }

    fn act_on_attempt(&mut self, token: String, action: AttemptAction, answers: &mut VecDeque<Event>) {
        let shared = shared!(self);
        let job = self.engine.jobs().with_attempt(&token);
        let news = match (action, job) {
            (AttemptAction::Prepare { job, grant, near_cpus }, _) => {
                let news =
                    self.attempts.prepare(shared, &job, &grant, near_cpus, self.machine.library_path());
                self.claims.publish(shared, &self.attempts, &job);
                news
            }
            (AttemptAction::Launch, Some(job)) => self.attempts.launch(shared, job, self.claims.path(&token)),
            (AttemptAction::AmendClaim, Some(job)) => {
                self.claims.publish(shared, &self.attempts, job);
                self.claims.amend(&self.attempts, job);
                Vec::new()
            }
            (AttemptAction::Inspect, Some(job)) => {
                let inspected =
                    self.attempts.perform(shared, &token, Some(job), AttemptAction::Inspect, || {
                        self.machine.library_path()
                    });
                // The counts are read second, so that they are final if the job has ended.
                let counts = guards::counts(job).map(AttemptNews::Counted);
                let code = self.attempts.found_code(job).map(AttemptNews::FoundCode);
                [counts, code, inspected].into_iter().flatten().collect()
            }
            (action, job) => {
                if let AttemptAction::Release { .. } = action {
                    self.claims.withdraw(&token);
                }
                let library_path = || self.machine.library_path();
                self.attempts.perform(shared, &token, job, action, library_path).into_iter().collect()
            }
        };
        answers.extend(news.into_iter().map(|news| Event::Attempt { token: token.clone(), news }));
    }

    fn take_reading(&mut self) {
        let Some(reading) = self.machine.take_reading(&self.site) else { return };
        // Jobs that wait to be admitted are judged on this reading.
        self.dispatch(self.machine.read_self_test(&self.site).into_iter().chain([reading]));
        self.recount_processes_if_short();
    }

    /// The last tick's count may be from before the driver's reader had started its threads.
    fn recount_processes_if_short(&mut self) {
        if self.machine.capacity().is_short_of_processes() && self.engine.scheduler().order().next().is_some()
        {
            self.read_host();
        }
    }

    fn read_host(&mut self) {
        let reading = self.machine.read_host(&self.engine, || self.attempts.shims());
        self.dispatch([Event::Host(reading)]);
    }

    fn take_sample(&mut self) {
        if let Some(sample) = self.sampler.take_sample() {
            let warnings = self.attempts.read_shim_warnings();
            self.dispatch([sample].into_iter().chain(warnings));
        }
    }

    /// Returns whether the file had changed.
    fn refresh_config(&mut self) -> bool {
        if !self.site.refresh_config() {
            return false;
        }
        let refusal = self.site.config_problem().cloned();
        match &refusal {
            Some(problem) => tracing::warn!("{problem}"),
            None => tracing::info!("the config has changed"),
        }
        self.dispatch([Event::Audit {
            caller: None,
            action: "reload",
            detail: "the config".to_owned(),
            refusal,
        }]);
        self.configure();
        true
    }

    fn configure(&mut self) {
        let settings = Box::new(self.site.settings());
        self.dispatch([Event::Configure(settings)]);
        self.meet_users();
        self.machine.keep_logins_off(&self.site);
        self.housekeeper.check_limits_soon(self.site.home());
        self.sampler.configure_exporter(&self.site.config().exporter);
    }

    /// At the start, and when the admins or the half-life may have changed.
    fn meet_users(&mut self) {
        let mut events = Vec::new();
        for uid in self.site.home().users() {
            events.extend(site::introduce_by_uid(&self.engine, uid));
            if let Err(error) =
                hook::set_up_user(self.site.home(), uid, self.engine.settings().team.admin_group)
            {
                tracing::warn!("{error}");
            }
        }
        match self.database.store().recent_usage(self.engine.settings().half_life) {
            Ok(history) => events.push(Event::UsageHistory(history)),
            Err(error) => tracing::error!("{error}"),
        }
        self.dispatch(events);
    }

    fn serve_connection(&mut self, id: u64) {
        let Some(reading) = self.server.begin_reading(id, &self.poller) else { return };
        while let Some(incoming) = self.server.next_request(&reading, self.machine.capacity()) {
            self.serve(incoming);
        }
        let departures = self.server.end_reading(reading);
        self.dispatch(departures);
    }

    fn serve(&mut self, incoming: Incoming) {
        self.refresh_config();
        let Incoming { caller, envelope, .. } = &incoming;
        let mut events =
            Vec::from_iter(caller.as_ref().and_then(|caller| site::introduce(&self.engine, caller)));
        events.extend(self.machine.offer_library_path(&self.site, envelope.library_path.as_ref()));
        match &envelope.request {
            Request::LackOfSpace => {
                self.housekeeper.note_lack_of_space(caller.as_ref().map(|caller| caller.uid))
            }
            Request::Amend { .. } | Request::Move { .. } => {
                events.extend(self.machine.read_self_test(&self.site))
            }
            Request::TopSnapshot if !self.sampler.has_audience() && self.engine.jobs().is_empty() => {
                self.instance.tick_now()
            }
            _ => {}
        }
        self.sampler.note_request(&envelope.request);
        self.dispatch(events);
        let Handled { events, stops } =
            self.server.handle(shared!(self), &self.attempts, self.instance.is_replaceable(), incoming);
        if stops {
            self.instance.stop();
        }
        self.dispatch(events);
    }

    fn take_submissions(&mut self) {
        while let Some((request, received)) = self.server.take_due_submission(&self.engine) {
            let began = clock::thread_time();
            let caller = received.caller.clone();
            if received.submission.request.ram.is_some() {
                self.read_host();
            }
            if received.submission.options.means == MoveMethod::Live {
                self.dispatch(self.machine.read_self_test(&self.site));
            }
            let needed = || self.server.awaited_jobs().chain(self.notifier.subscribers()).min();
            let event =
                match intake::examine(shared!(self), &self.attempts, &mut self.housekeeper, needed, received)
                {
                    Ok((jobs, commands)) => {
                        self.database.offer(Some(commands));
                        Some(Event::Command {
                            request,
                            caller: caller.clone(),
                            command: Command::Submit(Box::new(jobs)),
                        })
                    }
                    Err(rejection) => {
                        self.server.take_reply(shared!(self), request, Reply::Refused(rejection))
                    }
                };
            self.dispatch(event);
            self.database.offer(None);
            self.recount_processes_if_short();
            self.server.bill(caller.as_ref(), began);
        }
    }

    fn answer(&mut self, ticked: bool) {
        let parts_problems = || {
            let problems = [
                self.machine.problem(),
                self.machine.logins_problem(),
                self.attempts.problem(),
                self.claims.problem(),
            ];
            problems.into_iter().flatten().map(str::to_owned).chain(self.sampler.problems()).collect()
        };
        let forecast = self.server.forecast.clone();
        let views = Views::new(
            shared!(self),
            &forecast,
            &self.attempts,
            &self.sampler,
            self.machine.is_reading(),
            &parts_problems,
        );
        if self.server.answer(&views, ticked) {
            self.machine.want_reading();
        }
    }
}
