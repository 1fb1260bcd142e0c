//! Commands for other servers. Each server's daemon stays the only authority over its jobs.

pub mod ask;
mod call;
pub mod feed;
mod forward;
mod parcel;
mod receiver;
mod runs;
pub mod ssh;
pub mod submission;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{bail, ensure};
use gpuyard_agent::formats::config::{Config, ServerName, Servers};
use gpuyard_agent::formats::home::Home;
use gpuyard_api::view::{GpuView, JobView};
use gpuyard_core::rejection::{ErrorCode, Rejection};
use serde::de::DeserializeOwned;

use self::ask::{Failure, PATIENCE, Question};
pub use self::call::{Call, Target};
pub use self::forward::follow_link;
pub use self::receiver::Remote;
use self::ssh::Server;
use self::submission::Destination;
use super::{Verb, output};

/// The servers that the user's config names, or else the service's.
pub struct Lab(Servers);

impl Lab {
    pub fn load() -> anyhow::Result<Self> {
        let mut servers = Config::load(&Home::own()?.config)?.servers;
        if servers.names.is_empty() {
            servers.names = Config::load(&Home::locate()?.config).unwrap_or_default().servers.names;
        }
        Ok(Self(servers))
    }

    pub fn server(&self, name: &ServerName) -> Arc<Server> {
        Arc::new(Server::new(name.clone(), &self.0.ssh))
    }

    pub fn named(&self) -> Vec<Arc<Server>> {
        self.0.names.iter().map(|name| self.server(name)).collect()
    }

    fn all(&self) -> anyhow::Result<Vec<Arc<Server>>> {
        ensure!(
            !self.0.names.is_empty(),
            "no servers are named; in {}, under [servers], write names = [\"gpu1\", \"gpu2\"]",
            Home::own()?.config.display()
        );
        Ok(self.named())
    }
}

/// `parse` reads the call as this program would, for the verbs that are carried out here.
pub(super) fn execute(call: &Call, parse: impl FnOnce() -> anyhow::Result<Verb>) -> anyhow::Result<ExitCode> {
    let lab = Lab::load()?;
    let named: Vec<_> = call.servers().into_iter().flatten().collect();
    match (call.verb(), &call.target) {
        ("", _) => bail!("--server needs a command, as in `gpuyard --server NAME ps`"),

        ("submit" | "run" | "shell", _) => {
            let destination = destination(call, &lab, &named)?;
            match parse()? {
                Verb::Submit(verb) => verb.execute(Some(&destination)),
                Verb::Run(verb) => verb.execute(Some(&destination)),
                Verb::Shell(verb) => verb.execute(Some(&destination)),
                _ => bail!("that starts no job"),
            }
        }
        (verb, Some(Target::Any)) => bail!("--server any is for submit, run and shell, and not for `{verb}`"),
        ("web", target) => {
            let Verb::Web(verb) = parse()? else { bail!("that is not `web`") };
            verb.serve(if let Some(Target::Named(name)) = target {
                vec![lab.server(name)]
            } else {
                lab.all()?
            })
        }
        ("ps" | "gpus" | "top" | "usage", Some(Target::All)) => merge(call, parse()?, &lab.all()?),
        ("usage", Some(Target::Named(name))) if call.value("--html").is_some() => {
            merge(call, parse()?, &[lab.server(name)])
        }
        ("wait" | "cancel" | "hold" | "release" | "priority" | "rerun" | "update", Some(Target::All))
            if call.servers().is_empty() =>
        {
            parse()?;
            forward::to_all(call, &lab.all()?)
        }
        (verb, Some(Target::All)) if named.is_empty() || call.servers().contains(&None) => {
            parse()?;
            bail!("`{verb}` needs one server; give --server NAME, or ids such as NAME:12")
        }
        (_, target) => {
            let default = if let Some(Target::Named(name)) = target { Some(name) } else { None };
            forward::by_ids(call, &lab, default)
        }
    }
}

fn destination<'a>(call: &'a Call, lab: &Lab, awaited_on: &[ServerName]) -> anyhow::Result<Destination<'a>> {
    let servers = match (&call.target, awaited_on) {
        (Some(Target::All), _) => bail!("a job runs on one server; `--server any` chooses it"),
        (Some(Target::Named(name)), others) if others.iter().all(|other| other == name) => {
            vec![lab.server(name)]
        }
        (Some(Target::Any), [name]) if call.servers().len() == 1 => vec![lab.server(name)],
        (Some(Target::Any), []) => lab.all()?,
        _ => bail!(
            "a job can wait only for jobs of its own server; give that as --server, or `gpuyard wait` for them first"
        ),
    };
    Ok(Destination { call, servers })
}

/// What the servers have answered. The others are named on standard error, and it fails only if none has.
pub fn known<T>(
    servers: &[Arc<Server>],
    answers: Vec<Result<T, Failure>>,
) -> anyhow::Result<Vec<(Arc<Server>, T)>> {
    let mut known = Vec::new();
    for (server, answer) in servers.iter().zip(answers) {
        match answer {
            Ok(answer) => known.push((server.clone(), answer)),
            Err(failure) => output::notice(&format!("{} is unknown: {failure}", server.label())),
        }
    }
    if known.is_empty() {
        return Err(gpuyard_agent::Error::Refused(Rejection::new(
            ErrorCode::Unavailable,
            "no server has answered",
        ))
        .into());
    }
    Ok(known)
}

/// Each server's array, with its name put in by `stamp`.
fn gather<T: DeserializeOwned + Send + 'static>(
    servers: &[Arc<Server>],
    words: Vec<String>,
    stamp: fn(&mut T, String),
) -> anyhow::Result<Vec<T>> {
    let ask = move |server: &Server| match server.json::<Vec<T>>(&words, Question::unattended(PATIENCE)) {
        Err(failure) if forward::lacks_group(&failure) => Ok(Vec::new()),
        answer => answer,
    };
    let mut all = Vec::new();
    for (server, mut items) in known(servers, ask::on_each(servers, ask, |_| false))? {
        for item in &mut items {
            stamp(item, server.label());
        }
        all.extend(items);
    }
    Ok(all)
}

fn merge(call: &Call, verb: Verb, servers: &[Arc<Server>]) -> anyhow::Result<ExitCode> {
    match verb {
        Verb::Ps(ps) => {
            ps.print_merged(gather(servers, ps.query(), |job: &mut JobView, name| job.server = Some(name))?)?
        }
        Verb::Gpus(gpus) => {
            let words = vec!["gpus".to_owned(), "--json".to_owned()];
            gpus.print(&gather(servers, words, |gpu: &mut GpuView, name| gpu.server = Some(name))?)?;
        }
        Verb::Usage(usage) => return usage.execute(servers),
        Verb::Top(_) => return super::top::lab::show(servers),
        _ => bail!("`{}` can't be merged", call.verb()),
    }
    Ok(ExitCode::SUCCESS)
}
