//! Answering the clients whose wait is over.

use std::time::Instant;

use gpuyard_api::protocol::Reply;
use gpuyard_core::job::JobId;
use gpuyard_core::scheduler::Wait;
use gpuyard_core::units::Millis;

use super::Daemon;
use super::connections::{Connection, Follower, Pending};
use super::users::work_clock;
use super::views::Positions;
use super::watch::{Link, Watch};
use crate::formats::store::GroupName;
use crate::helpers::driver;

/// A long list is sent in pages, so that other clients are served in between and the daemon stays small.
const PAGE_JOBS: usize = 256;
const PAGE_BYTES: usize = 1 << 20;

impl Daemon {
    /// Sent as soon as the commit returns, so that a submitter doesn't wait for shims to start.
    pub(super) fn acknowledge(&mut self) {
        for connection in self.connections.open.values_mut() {
            if let Some(Pending::Commit(job)) =
                connection.pending.take_if(|pending| matches!(pending, Pending::Commit(_)))
            {
                connection.send(&Reply::Submitted(job));
            }
        }
        self.connections.flush(&self.poller);
    }

    pub(super) fn answer(&mut self, ticked: bool) {
        let mut connections = std::mem::take(&mut self.connections.open);
        let mut wants_reading = false;
        let positions = Positions::default();
        for connection in connections.values_mut() {
            let Some(mut pending) = connection.pending.take() else { continue };
            let is_waiting = matches!(pending, Pending::Follow(_) | Pending::Ends(_)) && !ticked;
            let began = (connection.caller.is_some() && !is_waiting).then(work_clock);
            match self.reply_to(&mut pending, connection, &positions, ticked).transpose() {
                Some(reply) => {
                    self.audit_decision(connection, reply.as_ref().err());
                    let mut reply = reply.unwrap_or_else(Reply::Refused);
                    self.censor(connection.caller.as_ref(), &mut reply);
                    connection.send(&reply);
                }
                None => {
                    wants_reading |= matches!(pending, Pending::Gpus { .. });
                    connection.pending = Some(pending);
                }
            }
            began.into_iter().for_each(|began| self.users.bill(connection.caller.as_ref(), began));
        }
        self.connections.open = connections;
        self.connections.flush(&self.poller);
        if wants_reading {
            self.sensor.want();
        }
    }

    /// `None` while the client must wait on.
    fn reply_to(
        &mut self,
        pending: &mut Pending,
        connection: &mut Connection,
        positions: &Positions,
        ticked: bool,
    ) -> Result<Option<Reply>, String> {
        Ok(match pending {
            Pending::Submission { .. } | Pending::Commit(_) => None,
            // Just after a start, the true reasons are a moment away.
            Pending::Show(_) | Pending::List { .. } | Pending::Overview
                if self.sensor.inventory.is_none()
                    && self.sensor.is_busy()
                    && self.scheduler.has_gpu_jobs_ready()
                    && crate::now() - self.started < Millis::seconds(1) =>
            {
                None
            }
            Pending::TopSnapshot => Some(Reply::TopSnapshot(Box::new(self.look(positions)?))),
            Pending::RunningJobs => Some(Reply::RunningJobs(Box::new(self.roster()))),
            Pending::Status => Some(Reply::Status(self.status_view())),
            Pending::Show(job) => {
                Some(Reply::Jobs { jobs: vec![self.job_view(*job, positions)?], more: false })
            }
            Pending::List { all, after, group } => {
                let group = group
                    .as_ref()
                    .map(|name| self.find_group(connection.caller.as_ref(), name))
                    .transpose()?;
                Some(self.page(*all, *after, group.as_ref(), positions)?)
            }
            Pending::Members { group, all } => {
                let group = self.find_group(connection.caller.as_ref(), group)?;
                Some(Reply::Ids(
                    self.store
                        .members(&group, *all, JobId(0), usize::MAX)
                        .map_err(|error| error.to_string())?,
                ))
            }
            Pending::Overview => {
                let overview = positions.overview.get_or_init(|| self.overview(positions));
                let jobs = overview
                    .shown
                    .iter()
                    .map(|id| self.brief_view(*id, positions))
                    .collect::<Result<_, _>>()?;
                Some(Reply::Overview { jobs, omitted: overview.omitted.clone() })
            }
            Pending::Usage { since, until } => Some(Reply::Usage(self.usage_views(*since, *until)?)),
            Pending::Audit { since, after } => {
                let own = connection
                    .caller
                    .as_ref()
                    .filter(|caller| !self.users.is_admin(caller))
                    .map(|caller| caller.uid);
                Some(Reply::Audit(self.store.audit(own, *since, *after).map_err(|error| error.to_string())?))
            }
            Pending::Amended(jobs) => {
                self.journal
                    .problem()
                    .into_iter()
                    .for_each(|problem| connection.send(&Reply::Notice(problem)));
                Some(Reply::Ids(std::mem::take(jobs)))
            }
            Pending::Ends(wait) => self.answer_wait(wait, connection, positions, ticked)?,
            Pending::Gpus { viewpoint, asked, until } => {
                let answered = self.sensor.has_answered_since(*asked);
                if !answered && Instant::now() < *until {
                    return Ok(None);
                }
                let silent = || (!answered).then(|| driver::SLOW.to_owned());
                let problem = self.sensor.fault.as_ref().map(ToString::to_string).or_else(silent);
                let gpus = self.gpu_views(viewpoint, problem.is_some())?;
                match problem {
                    Some(problem) if gpus.is_empty() => return Err(problem),
                    Some(problem) => {
                        connection.send(&Reply::Notice(format!("these figures are old, because {problem}")))
                    }
                    None => {}
                }
                Some(Reply::Gpus(gpus))
            }
            Pending::Petition(petition) => self.answer_petition(petition, connection)?,
            Pending::Follow(follower) => self.update(follower, connection, positions, ticked)?,
        })
    }

    fn page(
        &self,
        all: bool,
        after: JobId,
        group: Option<&GroupName>,
        positions: &Positions,
    ) -> Result<Reply, String> {
        let ids = if let Some(group) = group {
            self.store.members(group, all, after, PAGE_JOBS + 1).map_err(|error| error.to_string())?
        } else if all {
            self.store.ids_after(after, PAGE_JOBS + 1).map_err(|error| error.to_string())?
        } else {
            let later = self.jobs.range(after..).filter(|(id, job)| **id > after && !job.state.is_final());
            later.map(|(id, _)| *id).take(PAGE_JOBS + 1).collect()
        };
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        for id in ids.iter().take(PAGE_JOBS) {
            let view = self.job_view(*id, positions)?;
            bytes +=
                view.command.iter().map(String::len).sum::<usize>() + size_of_val(&view.request.after[..]);
            jobs.push(view);
            if bytes > PAGE_BYTES {
                break;
            }
        }
        Ok(Reply::Jobs { more: jobs.len() < ids.len(), jobs })
    }

    /// Keeps a `run` client informed. Gives a reply only when its job has ended.
    fn update(
        &self,
        follower: &mut Follower,
        connection: &mut Connection,
        positions: &Positions,
        ticked: bool,
    ) -> Result<Option<Reply>, String> {
        let id = follower.job;
        let Some(job) = self.jobs.get(&id).filter(|job| !job.state.is_final()) else {
            return follower
                .ready
                .then(|| Ok(Reply::Ended(Box::new(self.job_view(id, positions)?))))
                .transpose();
        };
        for warning in job.warnings.iter().skip(follower.warnings_told) {
            connection.send(&Reply::Notice(format!("job {id}: {warning}")));
        }
        follower.warnings_told = job.warnings.len();
        if let Some((ticket, view)) = job.moves.last()
            && follower.move_told.replace(*ticket) != Some(*ticket)
        {
            connection.send(&Reply::Notice(format!("job {id} was {view}")));
        }
        if !follower.ready {
            return Ok(None);
        }
        if let Some(Watch { link: Link::Offered { order, .. }, .. }) = self.watches.get(&id) {
            follower.ready = false;
            connection.send(&Reply::Go(order.clone()));
        } else if (ticked || follower.told.is_none())
            && let Some(wait) = self.scheduler.explain(id, crate::now())
            // A job that is a reading away from starting has nothing to report.
            && (ticked || (wait != Wait::Starting && !self.sensor.is_busy()))
        {
            let news = (
                positions.of(id, &self.scheduler),
                self.describe_move(id).unwrap_or_else(|| self.describe_wait(id, &wait)),
            );
            if follower.told.as_ref() != Some(&news) {
                connection.send(&Reply::Waiting { position: news.0, reason: news.1.clone() });
                follower.told = Some(news);
            }
        }
        Ok(None)
    }
}
