//! `gpuyard labels`, which is also what the program is when it is called `gpu-feature-discovery`.

#[cfg(feature = "kube")]
mod api;
mod flags;
mod plan;
mod signals;
mod sink;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::bail;
use gpuyard::Labels;
use gpuyard_agent::formats::home::Home;
use gpuyard_agent::helpers::driver::Surveyor;
use gpuyard_agent::helpers::mover::self_test;
use gpuyard_core::labels::{self, Draft, resources};

use self::flags::Given;
use self::plan::{Plan, USUAL_INTERVAL};
use self::signals::{Order, Signals};
use self::sink::{Delivery, Sink};
use super::output;

pub const ABOUT: &str = "Label this node for Kubernetes, in place of NVIDIA's gpu-feature-discovery";
const GFD: &str = "gpu-feature-discovery";
/// Without persistence mode the driver starts every GPU anew for each pass.
const DRIVER_PATIENCE: Duration = Duration::from_secs(60);
/// How long `--oneshot` waits for the API server.
const ONESHOT_PATIENCE: Duration = Duration::from_secs(30);

/// Runs it, if that is what the command line asks for.
pub fn execute() -> Option<anyhow::Result<ExitCode>> {
    let mut words = std::env::args_os();
    if Path::new(&words.next()?).ends_with(GFD) {
        return Some(run(GFD, words));
    }
    match words.next()?.to_str()? {
        "labels" => Some(run("gpuyard labels", words)),
        "help" if words.next()? == "labels" => {
            Some(run("gpuyard labels", [OsString::from("--help")].into_iter()))
        }
        _ => None,
    }
}

fn run(program: &str, arguments: impl Iterator<Item = OsString>) -> anyhow::Result<ExitCode> {
    let given = Given::read(arguments)?;
    if given.switch(&flags::HELP) == Some(true) {
        return output::line(flags::help(program)).map(|()| ExitCode::SUCCESS);
    }
    if given.switch(&flags::VERSION) == Some(true) {
        let version = concat!(
            "gpuyard ",
            env!("CARGO_PKG_VERSION"),
            ", in place of GPU Feature Discovery version v0.20.0"
        );
        return output::line(version).map(|()| ExitCode::SUCCESS);
    }
    let (signals, mut surveyor, mut sink) = (Signals::listen()?, Surveyor::default(), None);
    loop {
        let mut service = Service::new(&given, &signals, &mut surveyor, sink)?;
        if service.serve()? == Order::Stop {
            return Ok(signals.at_stop().tidy_up().into());
        }
        output::notice("reloading, on SIGHUP");
        sink = Some(service.sink);
    }
}

/// The passes under one reading of the config.
struct Service<'a> {
    plan: Plan,
    sink: Sink,
    signals: &'a Signals,
    surveyor: &'a mut Surveyor,

    timestamp: u64,
    awaits_driver: bool,
    /// Labels that have yet to be delivered, and when they were made.
    pending: Option<(Draft, Instant)>,
    first_try: Option<Instant>,
    /// What the last pass delivered and said, so that the log has only changes.
    delivered: Option<Labels>,
    warned: Vec<String>,
}

impl<'a> Service<'a> {
    fn new(
        given: &Given,
        signals: &'a Signals,
        surveyor: &'a mut Surveyor,
        before: Option<Sink>,
    ) -> anyhow::Result<Self> {
        let mut plan = Plan::new(given)?;
        let sink = Sink::open(&plan.destination, given, before)?;
        let mut at_stop = signals.at_stop();
        if let plan::Destination::File(path) = &plan.destination {
            at_stop.files.remove(path);
        }
        let old = at_stop
            .files
            .iter()
            .map(|file| format!("{} is no longer written, and goes only when this stops", file.display()));
        plan.warnings.extend(old);
        at_stop.files.extend(plan.file_to_remove().map(Path::to_owned));
        at_stop.is_unfinished = plan.oneshot;

        Ok(Self {
            plan,
            sink,
            signals,
            surveyor,
            timestamp: gpuyard_agent::now().0 / 1000,
            pending: None,
            first_try: None,
            awaits_driver: false,
            delivered: None,
            warned: Vec::new(),
        })
    }

    fn serve(&mut self) -> anyhow::Result<Order> {
        loop {
            let pause = match self.pass() {
                Ok(Some(retry)) => retry,
                Ok(None) if self.plan.oneshot => {
                    self.signals.at_stop().is_unfinished = false;
                    return Ok(Order::Stop);
                }
                Ok(None) => self
                    .plan
                    .interval
                    .or(self.awaits_driver.then_some(USUAL_INTERVAL))
                    .unwrap_or(Duration::MAX),
                // A signal to the whole process group ends the driver's reader too.
                Err(error) => return self.signals.wait(Duration::from_millis(20)).ok_or(error),
            };
            if let Some(order) = self.signals.wait(pause) {
                return Ok(order);
            }
        }
    }

    /// Gives the time until the next try, if the labels couldn't be delivered yet.
    fn pass(&mut self) -> anyhow::Result<Option<Duration>> {
        let lifetime = self.plan.interval.unwrap_or(USUAL_INTERVAL);
        let (draft, made) = match self.pending.take().filter(|(_, made)| made.elapsed() < lifetime) {
            Some(pending) => pending,
            None => (self.make_labels()?, Instant::now()),
        };
        let first_try = *self.first_try.get_or_insert(made);
        let labels: Labels = draft.labels.iter().collect();
        let mut warnings = [&self.plan.warnings[..], &draft.warnings].concat();
        let is_new = self.delivered.as_ref() != Some(&labels);
        let delivery = self.sink.deliver(&labels, is_new, self.signals, &mut warnings);
        if let Ok(Delivery::Retry(_, cause)) = &delivery {
            warnings.push(format!("{cause}; trying again"));
        }
        for warning in warnings.iter().filter(|warning| !self.warned.contains(warning)) {
            output::notice(&format!("warning: {warning}"));
        }
        self.warned = warnings;
        self.delivered = None;
        match delivery? {
            Delivery::Done(news) => {
                news.inspect(|news| output::notice(news));
                self.delivered = Some(labels);
                Ok(None)
            }
            Delivery::Retry(pause, cause)
                if self.plan.oneshot && first_try.elapsed() + pause > ONESHOT_PATIENCE =>
            {
                bail!("{cause}; gave up after {}s", first_try.elapsed().as_secs())
            }
            Delivery::Retry(pause, _) => {
                self.pending = Some((draft, made));
                Ok(Some(pause))
            }
        }
    }

    fn make_labels(&mut self) -> anyhow::Result<Draft> {
        let mut survey = self.surveyor.survey(&self.plan.config, DRIVER_PATIENCE)?;
        let passed = |inventory| self_test::load(&Home::locate().ok()?, inventory);
        survey.moves_live = self.plan.config.extra_labels
            && survey.nvidia.as_ref().ok().and_then(passed).is_some_and(|passed| passed.can_move());
        self.awaits_driver = survey.nvidia.is_err();
        let mut draft = labels::all(&survey, &self.plan.config, self.timestamp)?;
        if let Some(complaint) = &self.plan.bad_strategy {
            if survey.nvidia.is_ok_and(|found| !resources::usable(&found.devices).0.is_empty()) {
                bail!("{complaint}");
            }
            draft.warnings.push(format!("{complaint}; that will be an error once there is a GPU"));
        }
        Ok(draft)
    }
}
