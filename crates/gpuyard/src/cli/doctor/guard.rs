//! How the guard's self-test stands for this user. Only a job runs it, since that has a booking to run it in.

use gpuyard_agent::formats::config::Config;
use gpuyard_agent::formats::home::Home;
use gpuyard_agent::helpers::guard::Proxy;
use gpuyard_agent::helpers::guard::self_test::{self, SelfTest, Verdict};
use gpuyard_core::guard::{self, GuardMode, GuardStatus};
use gpuyard_core::inventory::Inventory;

use super::{Finding, Level};

const CHECK: &str = "guard";

/// With `again`, the last result is forgotten.
pub fn check(inventory: &Inventory, again: bool) -> Option<Finding> {
    // What is wrong with these is another check's to say.
    let home = Home::locate().ok()?;
    let mode = Config::load(&home.config).ok()?.jobs.guard;
    let off = |status: GuardStatus| Some(Finding::ok(CHECK, format!("off, since {}", status.obstacle()?)));
    if mode == GuardMode::Never {
        return Some(Finding::ok(CHECK, "off, since jobs.guard is \"never\""));
    }
    if !guard::suits_driver(inventory) {
        return off(GuardStatus::Unsupported);
    }
    let folder = home.of_this_user().guard();
    let Some(proxy) = Proxy::locate(&folder, &std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default()) else {
        return Some(Finding::ok(
            CHECK,
            "off, since the loader would find no libcuda.so.1 for this shell's jobs",
        ));
    };
    if mode == GuardMode::Always {
        return Some(Finding::ok(CHECK, "on without a test, since jobs.guard is \"always\""));
    }
    if again {
        SelfTest::forget(&proxy);
    }
    let test = SelfTest::load(&proxy);
    let next = self_test::runtime_to_try(&folder, &proxy, test.as_ref());
    Some(match (test, next) {
        (Some(SelfTest { verdict: Verdict::Passed, runtime, .. }), _) => {
            Finding::ok(CHECK, format!("on: {} allocated through it under this driver", runtime.lossy()))
        }
        (Some(SelfTest { verdict: Verdict::Failed(problem), runtime, .. }), _) => Finding {
            level: Level::Warning,
            fix: Some(
                "please report this; after `gpuyard doctor --retest`, your next GPU job tries again"
                    .to_owned(),
            ),
            ..Finding::ok(
                CHECK,
                format!("off, since with it a test process on {} {problem}", runtime.lossy()),
            )
        },
        (_, Some(runtime)) => Finding::ok(
            CHECK,
            format!("off until your next GPU job has tested it with {}", runtime.display()),
        ),
        (Some(SelfTest { verdict: Verdict::Inconclusive(problem), runtime, .. }), None) => Finding::ok(
            CHECK,
            format!(
                "off and untested, since even without it a test process on {} {problem}",
                runtime.lossy()
            ),
        ),
        (None, None) => Finding::ok(
            CHECK,
            "off until one of your jobs has loaded NVIDIA's runtime, with which the next tests it",
        ),
    })
}
