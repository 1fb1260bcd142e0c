//! gpuyard's own folders, config and daemon.

use gpuyard_agent::formats::claims::Folder;
use gpuyard_agent::formats::config::Config;
use gpuyard_agent::formats::home::Home;
use gpuyard_api::view::StatusView;
use gpuyard_core::units::Bytes;
use gpuyard_probe::host;
use gpuyard_probe::logind::Logind;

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
    let status = client.status();
    let daemon_pid = status.as_ref().ok().and_then(|status| Some(status.as_ref()?.pid));
    let mut findings = vec![home(&client.home), config_finding];
    findings.extend(config.as_ref().map(claims));
    findings.push(if client.home.is_service { logout_under_service() } else { logout(daemon_pid) });
    findings.extend(daemon(&client.home, status));
    findings
}

fn logout_under_service() -> Finding {
    if !Logind::read().removes_ipc() {
        return Finding::ok("logout", "no logout deletes jobs' shared memory (logind's RemoveIPC)");
    }
    let text = "logind deletes a user's shared memory when they log out (RemoveIPC), which kills PyTorch jobs; \
         an admin must restart the service, and undo any file in /etc/systemd/logind.conf.d that overrides its \
         RemoveIPC=no";
    Finding::new("logout", Level::Problem, text)
}

/// A daemon that isn't running yet would be started from this process.
fn logout(daemon_pid: Option<u32>) -> Finding {
    let uid = rustix::process::geteuid().as_raw();
    let user = host::user_name(uid);
    if let Some(danger) = host::lifespan(&user) {
        return Finding::new("logout", Level::Warning, danger);
    }
    if Logind::read().removes_ipc_of(daemon_pid.unwrap_or(std::process::id()), uid, &user) {
        let text = format!(
            "the daemon is in no login of yours, so logind deletes its jobs' shared memory when you log out \
             (RemoveIPC), which kills PyTorch; run `loginctl enable-linger {user}`"
        );
        return Finding::new("logout", Level::Warning, text);
    }
    Finding::ok("logout", "nothing found that would end the daemon with this login, or harm its jobs")
}

fn home(home: &Home) -> Finding {
    let folder = home.state.display();
    match home.create().map(|()| home.free_space()) {
        Err(error) => Finding::new("home", Level::Problem, error),
        Ok(Some(free)) if free < LOW_SPACE => {
            let level = if free < gpuyard_agent::formats::home::SPACE_TO_KEEP {
                Level::Problem
            } else {
                Level::Warning
            };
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

fn daemon(home: &Home, status: gpuyard_agent::Result<Option<StatusView>>) -> Vec<Finding> {
    const CHECK: &str = "daemon";
    match status {
        Err(error) => vec![Finding::new(CHECK, Level::Problem, error)],
        Ok(None) if home.is_service => vec![Finding::new(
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
