//! `--mem auto` jobs that have whole GPUs until their size is known.

use gpuyard_core::engine::{AttemptAction, Effect};
use gpuyard_core::guard::{Counts, GpuCounts, GuardStatus};
use gpuyard_core::job::{JobId, Options, Origin};
use gpuyard_core::outcome::Cause;
use gpuyard_core::request::{Auto, Request};
use gpuyard_core::units::Bytes;

use crate::rig::Rig;

fn allocate(rig: &mut Rig, job: JobId, bytes: Bytes) {
    let device = rig.disk[&job].attempt().unwrap().grant.bookings[0].device.clone();
    let gpus = vec![GpuCounts { counted: bytes, peak: bytes, ..GpuCounts::nothing(device) }];
    rig.counts
        .insert(job, Counts { status: Some(GuardStatus::On), is_loaded: true, has_asked_size: false, gpus });
    rig.turn();
}

/// `None` while it has its GPU whole.
fn share_of(rig: &Rig, job: JobId) -> Option<Bytes> {
    let booking = &rig.disk[&job].attempt().unwrap().grant.bookings[0];
    if booking.whole { None } else { Some(booking.bytes) }
}

fn limit_of(rig: &Rig, job: JobId) -> Option<Bytes> {
    let own = &rig.disk[&job].attempt().unwrap().token;
    rig.effects.iter().rev().find_map(|effect| match effect {
        Effect::Attempt { token, action: AttemptAction::SetLimits(limits) } if token == own => {
            Some(limits.first()?.bytes)
        }
        _ => None,
    })?
}

#[test]
fn one_that_has_just_started_keeps_its_gpu_until_its_guard_has_the_lower_limit() {
    let mut rig = Rig::new();
    let request = Request { auto: Some(Auto::ByUser), ..Request::default() };
    let [first, second, _] =
        [(); 3].map(|()| rig.submit(Origin::Submitted, request.clone(), Options::default()).unwrap());
    allocate(&mut rig, first, Bytes::gib(10));
    rig.end(first, 0, Cause::Exited, false);
    rig.turn();
    assert_eq!(share_of(&rig, second), None);

    allocate(&mut rig, second, Bytes::gib(1));
    let limit = limit_of(&rig, second);
    assert!(limit.is_some() && share_of(&rig, second).is_none());
    rig.turn();
    assert_eq!(share_of(&rig, second), limit);
}
