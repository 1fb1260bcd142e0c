//! A reservation, as `reserve --json` prints it.

use gpuyard_api::view::ReservationView;
use gpuyard_core::engine::Engine;
use gpuyard_core::reservation::{Beneficiary, Reservation};

pub fn view(engine: &Engine, reservation: &Reservation) -> ReservationView {
    let (user, group) = match &reservation.beneficiary {
        Beneficiary::User { name, .. } => (Some(name.clone()), None),
        Beneficiary::Group { name, .. } => (None, Some(name.clone())),
    };
    let gpus = engine.scheduler().accounts().filter(|account| reservation.gpus.contains(&account.key));
    ReservationView {
        id: reservation.id,
        user,
        group,
        gpus: gpus.map(|account| account.device.index).collect(),
        from_ms: reservation.from,
        until_ms: reservation.until,
        in_the_way: engine.jobs_in_the_way(reservation),
    }
}
