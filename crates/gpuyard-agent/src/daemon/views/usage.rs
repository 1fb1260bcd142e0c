//! What each user has had, as `usage --json` prints it.

use std::collections::BTreeMap;

use gpuyard_api::view::UsageView;
use gpuyard_core::rejection::Rejection;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::{Hour, Use};

use crate::daemon::shared::Shared;
use crate::sys::identity::user_id;

const JOULES_PER_KWH: f64 = 3.6e6;

/// The heaviest user comes first.
pub fn views(shared: Shared, since: Millis, until: Millis) -> Result<Vec<UsageView>, Rejection> {
    let mut totals: BTreeMap<String, Use> = BTreeMap::new();
    let span = Hour::of(since)..=Hour::of(until - Millis(1));
    for (_, user, used) in shared.engine.unsaved_usage().filter(|(hour, ..)| span.contains(hour)) {
        *totals.entry(user.to_owned()).or_default() += used;
    }
    shared
        .store()
        .usage(since, until, |_, user, used| *totals.entry(user.to_owned()).or_default() += used)?;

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
    let mut views: Vec<_> = totals.into_iter().map(view).collect();
    let total = |view: &UsageView| view.gpu_hours + view.outside_gpu_hours;
    views.sort_by(|one, other| total(other).total_cmp(&total(one)));
    Ok(views)
}
