//! Running the helper that this process was started as.

use std::process::ExitCode;

use gpuyard_core::policy::outcome::OWN_FAILURE;

use crate::sys::role::Role;

/// If this process was started as one of gpuyard's helpers, runs it and gives its status.
pub fn run_helper() -> Option<ExitCode> {
    let role = Role::of_this_process()?;
    role.show_in_process_list();
    if crate::sys::identity::Handover::carry_out_if_given().is_err() {
        return Some(ExitCode::from(OWN_FAILURE));
    }
    Some(match role {
        Role::Daemon => crate::daemon::run_detached(),
        Role::DriverReader => crate::helpers::driver::serve(),
        Role::Shim => crate::helpers::shim::run(),
        Role::Spawner => crate::helpers::shim::spawner::run(),
        Role::OutputCopier => crate::helpers::shim::output_copier::run(),
        Role::Mover => crate::helpers::mover::run(),
        Role::Canary => crate::helpers::mover::run_canary(),
        Role::GuardTest => crate::helpers::guard::self_test::run_helper(),
        Role::Notifier => crate::helpers::notifier::run(),
        Role::BacklogNotifier => crate::helpers::notifier::run_backlog(),
        Role::Packer => crate::helpers::packer::run(),
        Role::Watchdog => crate::helpers::watchdog::run(),
    })
}
