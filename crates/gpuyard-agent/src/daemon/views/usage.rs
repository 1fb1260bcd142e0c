//! What each user has had, as `usage --json` prints it.

use std::collections::BTreeMap;

use gpuyard_api::view::UsageView;
use gpuyard_core::rejection::Rejection;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::{Breakdown, Hour, Payer, Use};

use crate::daemon::shared::Shared;
use crate::sys::identity::{group_name, look_up, user_id};

const JOULES_PER_KWH: f64 = 3.6e6;

/// The key of an hour is its number. Use that has no such key, such as no project, comes under `None`.
pub fn totals(
    shared: Shared,
    by: Breakdown,
    since: Millis,
    until: Millis,
) -> Result<BTreeMap<Option<String>, Use>, Rejection> {
    let mut groups = BTreeMap::new();
    let mut totals: BTreeMap<Option<String>, Use> = BTreeMap::new();
    let mut add = |hour: Hour, payer: &Payer, used: Use| {
        let key = match by {
            Breakdown::User => Some(payer.user.clone()),
            Breakdown::Group => groups
                .entry((payer.user.clone(), payer.gid))
                .or_insert_with(|| group_of(shared, payer))
                .clone(),
            Breakdown::Project => payer.project.clone(),
            Breakdown::Model => payer.model.clone(),
            Breakdown::Hour => Some(hour.0.to_string()),
        };
        *totals.entry(key).or_default() += used;
    };
    let span = Hour::of(since)..=Hour::of(until - Millis(1));
    for (hour, payer, used) in shared.engine.unsaved_usage().filter(|(hour, ..)| span.contains(hour)) {
        add(hour, payer, used);
    }
    shared.store().usage(since, until, add)?;
    Ok(totals)
}

/// Where none was recorded, the user's present one stands in.
fn group_of(shared: Shared, payer: &Payer) -> Option<String> {
    let present = || Some(shared.team().group_of(&look_up(user_id(&payer.user)?)));
    payer.gid.or_else(present).map(group_name)
}

/// The heaviest user comes first.
pub fn views(shared: Shared, since: Millis, until: Millis) -> Result<Vec<UsageView>, Rejection> {
    let totals = totals(shared, Breakdown::User, since, until)?;
    let hours = |seconds: f64| seconds / 3600.0;
    let team = shared.team();
    let view = |(user, used): (String, Use)| UsageView {
        gpu_hours: hours(used.booked),
        outside_gpu_hours: hours(used.outside),
        // Idleness is sampled, so that of a short job can come out longer than the job.
        idle_gpu_hours: used.idle.map(|idle| hours(idle.min(used.booked + used.outside))),
        energy_kwh: used.joules.map(|joules| joules / JOULES_PER_KWH),
        decayed_gpu_hours: hours(shared.engine.recent_use(&user)),
        weight: user_id(&user).map_or(&team.everybody, |uid| team.limits(uid)).weight,
        user,
    };
    let mut views: Vec<_> =
        totals.into_iter().map(|(user, used)| view((user.unwrap_or_default(), used))).collect();
    let total = |view: &UsageView| view.gpu_hours + view.outside_gpu_hours;
    views.sort_by(|one, other| total(other).total_cmp(&total(one)));
    Ok(views)
}
