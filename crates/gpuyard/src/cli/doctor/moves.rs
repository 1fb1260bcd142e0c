//! Trying a live move, which is what allows them.

use gpuyard_agent::formats::config::Config;
use gpuyard_agent::formats::home::Home;
use gpuyard_agent::helpers::mover::self_test::{self, SelfTestError};
use gpuyard_core::inventory::Inventory;
use gpuyard_core::live::{Mask, SelfTest};

use super::{Finding, Level};

const CHECK: &str = "live moves";

/// A test that has passed in full is repeated only with `again`, or under another driver.
pub fn check(inventory: &Inventory, again: bool) -> Option<Finding> {
    // What is wrong with these is another check's to say.
    let home = Home::locate().ok()?;
    let config = Config::load(&home.config).ok()?;
    let known = self_test::load(&home, inventory);
    if home.is_service && !rustix::process::geteuid().is_root() {
        return Some(Finding::ok(
            CHECK,
            match known {
                Some(_) => "the service's test has passed under this driver",
                None => "not offered until root has run `gpuyard doctor`; --move restart works",
            },
        ));
    }
    let passed = match known
        .clone()
        .filter(|passed| passed.can_move() && !again)
        .map_or_else(|| self_test::obtain(inventory, &config), Ok)
    {
        Err(SelfTestError::Unsupported(reason)) if known.is_none() => {
            return Some(Finding::ok(CHECK, format!("not offered, since {reason}; --move restart works")));
        }
        Err(SelfTestError::Unsupported(_)) => Ok(known.clone()?),
        Err(SelfTestError::Failed(cause)) => Err(cause),
        Ok(passed) => Ok(passed),
    };
    if passed.as_ref().ok() != known.as_ref()
        && let Err(error) = self_test::store(passed.as_ref().ok(), &home)
    {
        return Some(Finding::new(CHECK, Level::Warning, error));
    }
    Some(match passed {
        Ok(SelfTest { limit: Some(limit), .. }) => {
            Finding::ok(CHECK, format!("a test process was suspended and resumed, but not moved: {limit}"))
        }
        Ok(SelfTest { masks, .. }) if masks == [Mask::All] => Finding::ok(
            CHECK,
            "a test process was moved there and back, but only while it saw every GPU, so live jobs will too",
        ),
        Ok(_) => Finding::ok(CHECK, "a test process was moved there and back under this driver"),
        Err(cause) => Finding {
            fix: Some("use --move restart, or see whether root or a newer driver passes".to_owned()),
            level: Level::Warning,
            ..Finding::ok(CHECK, format!("not offered, since a test process could not be suspended: {cause}"))
        },
    })
}
