//! gpuyard's own folders, config and daemon.

use gpuyard_agent::claims::Folder;
use gpuyard_agent::client::Client;
use gpuyard_agent::config::Config;
use gpuyard_agent::home::Home;
use gpuyard_core::units::Bytes;
use gpuyard_probe::host;

use super::{Finding, Level};

const LOW_SPACE: Bytes = Bytes::mib(256);

pub fn check() -> Vec<Finding> {
    let mut client = match crate::cli::client() {
        Ok(client) => client,
        Err(error) => return vec![Finding::new("home", Level::Problem, error)],
    };
    let config = Config::load(&client.home.config);
    let path = client.home.config.display();
    let config_finding = match &config {
        Ok(_) if client.home.config.exists() => Finding::ok("config", path),
        Ok(_) => Finding::ok("config", format!("defaults, since there is no {path}")),
        Err(error) => Finding {
            fix: Some("correct the file, or delete it".to_owned()),
            ..Finding::new("config", Level::Problem, error)
        },
    };
    let lifespan = match host::lifespan(&host::user_name(rustix::process::geteuid().as_raw())) {
        Some(danger) => Finding::new("logout", Level::Warning, danger),
        None => Finding::ok("logout", "nothing found that would end the daemon with this login"),
    };
    let mut findings = vec![home(&client.home), config_finding];
    findings.extend(config.as_ref().map(claims));
    findings.extend((!client.home.is_service).then_some(lifespan));
    findings.extend(daemon(&mut client));
    findings
}

fn home(home: &Home) -> Finding {
    let folder = home.state.display();
    match home.create().map(|()| home.free_space()) {
        Err(error) => Finding::new("home", Level::Problem, error),
        Ok(Some(free)) if free < LOW_SPACE => {
            let level =
                if free < gpuyard_agent::home::SPACE_TO_KEEP { Level::Problem } else { Level::Warning };
            Finding::new(
                "home",
                level,
                format!(
                    "{folder} has only {free} free; free some space, or set GPUYARD_HOME to another disk"
                ),
            )
        }
        Ok(_) => Finding::ok("home", folder),
    }
}

fn claims(config: &Config) -> Finding {
    let path = &config.gpus.claims_dir;
    match Folder::open(path).and_then(|folder| folder.check_writable()) {
        Ok(()) => {
            Finding::ok("claims", format!("bookings are shared with other users through {}", path.display()))
        }
        Err(error) => {
            let fix = format!(
                "have its owner make {} a folder with mode 1777, or all set gpus.claims_dir to one",
                path.display()
            );
            Finding { fix: Some(fix), ..Finding::new("claims", Level::Problem, error) }
        }
    }
}

fn daemon(client: &mut Client) -> Vec<Finding> {
    const CHECK: &str = "daemon";
    match client.status() {
        Err(error) => vec![Finding::new(CHECK, Level::Problem, error)],
        Ok(None) if client.home.is_service => vec![Finding::new(
            CHECK,
            Level::Problem,
            "the system service isn't running; an admin must start it",
        )],
        Ok(None) => vec![Finding::ok(CHECK, "not running, which is no fault")],
        Ok(Some(status)) if !status.problems.is_empty() => {
            status.problems.iter().map(|problem| Finding::new(CHECK, Level::Problem, problem)).collect()
        }
        Ok(Some(status)) if status.version != env!("CARGO_PKG_VERSION") => {
            let text = format!(
                "it is version {}; `gpuyard daemon stop` replaces it, and leaves jobs running",
                status.version
            );
            vec![Finding::new(CHECK, Level::Warning, text)]
        }
        Ok(Some(status)) => vec![Finding::ok(CHECK, format!("running as pid {}", status.pid))],
    }
}
