//! What the service allows one user, as `limits --json` prints it.

use gpuyard_api::view::LimitView;
use gpuyard_core::identity::Identity;
use gpuyard_core::policy::limits::Caps;
use gpuyard_core::units::Millis;

use crate::daemon::shared::Shared;
use crate::sys::identity::look_up;

fn figures(caps: Caps) -> [(&'static str, Option<f64>); 4] {
    [
        ("max_gpus", caps.milli_gpus.map(|gpus| gpus as f64 / 1000.0)),
        ("max_cpus", caps.cpus.map(|cpus| cpus.0 as f64 / 1000.0)),
        ("max_ram", caps.ram.map(|ram| ram.0 as f64)),
        ("max_running", caps.running.map(|jobs| jobs as f64)),
    ]
}

fn at_once(caps: Caps, group: Option<&str>, held: &[Caps]) -> Vec<LimitView> {
    let view = |(position, (setting, limit)): (usize, (&str, _))| LimitView {
        setting: setting.to_owned(),
        group: group.map(str::to_owned),
        limit,
        used: held.iter().map(|held| figures(*held)[position].1).sum(),
    };
    figures(caps).into_iter().enumerate().map(view).collect()
}

pub fn views(shared: Shared, caller: &Identity, uid: Option<u32>) -> Vec<LimitView> {
    let (engine, team) = (shared.engine, shared.team());
    let who = uid.filter(|uid| *uid != caller.uid).map_or_else(|| caller.clone(), look_up);
    let limits = team.limits(who.uid);
    let mut views = at_once(limits.at_once, None, &[engine.held_by(who.uid)]);
    let time = |time: Option<Millis>| time.map(|time| time.0 as f64);
    let unless_admin = |limit: Option<f64>| limit.filter(|_| !team.is_admin(&who));
    let others = [
        ("max_jobs", Some(limits.jobs as f64), Some(engine.users().job_count(who.uid) as f64)),
        ("max_time", unless_admin(time(limits.time)), None),
        ("default_time", time(limits.default_time), None),
        ("max_grace", unless_admin(time(Some(limits.grace))), None),
        ("max_priority", unless_admin(Some(limits.priority.into())), None),
        ("max_logs", Some(limits.logs.0 as f64), None),
        ("weight", Some(limits.weight), None),
    ];
    for (setting, limit, used) in others {
        views.push(LimitView { setting: setting.to_owned(), group: None, limit, used });
    }
    for group in team.groups.iter().filter(|group| who.is_in(group.gid)) {
        let members = engine.users().identities().filter(|member| member.is_in(group.gid));
        let held: Vec<_> = members.map(|member| engine.held_by(member.uid)).collect();
        views.extend(
            at_once(group.caps, Some(&group.name), &held).into_iter().filter(|view| view.limit.is_some()),
        );
    }
    views
}
