//! Starting a job's first process, with its submitter's environment and our few variables.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use gpuyard_api::invocation::{Command, Context};
use gpuyard_api::order::{HookMode, Order};
use gpuyard_core::outcome::Cause;
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_core::units::MilliCpus;

use super::hook_watch::HookWatch;
use super::output::Output;
use crate::formats::attempt::{Files, MARKER};
use crate::formats::home::GUARD;
use crate::helpers::allowance;
use crate::helpers::code::{WorkingCopy, forget_outer_copy};
use crate::helpers::container::{self, ContainerResources, RESOURCES_VARIABLE};
use crate::helpers::guard::{Guard, RuntimeSearch};
use crate::helpers::hook::{self, Hook};
use crate::sys::error::{Error, is_shortage};
use crate::sys::invocation::{BOUND_CPUS, GIVEN_MASK, OUTER_MASK, allowed_cpus, is_on_path};
use crate::sys::os;
use crate::sys::vfork::{JobProcess, NOT_ADMITTED};
use gpuyard_core::policy::outcome::OWN_FAILURE;

/// Below the ports that the kernel gives to outgoing connections, and below PyTorch's default.
const PORTS: std::ops::Range<u16> = 20_000..29_400;
/// `torch.distributed` reads the first, and `torchrun` only the second.
const PORT_VARIABLES: [&str; 2] = ["MASTER_PORT", "PET_MASTER_PORT"];
const JOB_UUID: &str = "GPUYARD_JOB_UUID";
const GIVEN_PORT: &str = "GPUYARD_PORT";
/// The file in which the hook notes the exception that a Python dies of.
const LAST_ERROR: &str = "GPUYARD_LAST_ERROR";
const NCCL_NAMES: &str = "NCCL_SET_THREAD_NAME";

pub struct Started {
    pub pid: u32,
    /// It is in the cgroup that it was meant for.
    pub is_confined: bool,
    /// Its command starts a container.
    pub is_container: bool,
    pub hook_watch: HookWatch,
    pub runtime_search: Option<RuntimeSearch>,
    _port: Option<UnixDatagram>,
}

pub struct Failure {
    pub exit_code: i32,
    pub cause: Cause,
}

pub fn own_failure(reason: String) -> Failure {
    Failure { exit_code: OWN_FAILURE.into(), cause: Cause::Unstartable(reason) }
}

/// A shortage is not the job's fault, and only puts it off.
fn failure_to(action: &'static str, cause: io::Error) -> Failure {
    let may_pass = is_shortage(&cause);
    let reason = Error::System { action, cause }.to_string();
    if may_pass {
        Failure { exit_code: OWN_FAILURE.into(), cause: Cause::Postponed(reason) }
    } else {
        own_failure(reason)
    }
}

/// What only a submitted job has. Any other inherits this process's.
pub struct Detached<'a> {
    pub context: &'a Context,
    pub output: &'a mut Output,
}

impl Detached<'_> {
    /// Enters the job's folder, and gives its standard input and output.
    fn apply_to(self, job: &mut std::process::Command, folder: &Raw) -> Result<(File, File), Failure> {
        std::env::set_current_dir(folder.as_path())
            .map_err(|error| own_failure(format!("can't enter its folder {}: {error}", shortened(folder))))?;
        if let Some(path) = self.output.copy_path.clone() {
            match self.output.open_copy(self.context.attributes.umask) {
                Ok(()) => {}
                // Another disk's being full is no reason to hold up the whole queue.
                Err(error) if is_shortage(&error) && !crate::sys::error::is_lack_of_space(&error) => {
                    return Err(failure_to("open its --output", error));
                }
                Err(error) => {
                    return Err(own_failure(format!(
                        "can't write its --output {}: {error}",
                        shortened(&path)
                    )));
                }
            }
        }
        let output =
            self.output.open_pipe().map_err(|error| failure_to("make a pipe for the job's output", error))?;
        let input = File::open("/dev/null").map_err(|error| failure_to("open /dev/null", error))?;
        job.env_clear();
        // Python holds back what it prints to a pipe, and loses that when it is killed. The submitter's own value wins.
        job.env("PYTHONUNBUFFERED", "1").envs(self.context.pairs());
        Ok((input, output))
    }
}

/// What is put into a job.
pub struct Aids<'a> {
    pub hook: Option<Hook>,
    pub copy: Option<&'a WorkingCopy>,
}

pub fn start(
    order: &Order,
    mut command: Command,
    detached: Option<Detached>,
    cgroup_procs_files: Vec<File>,
    Aids { hook, copy }: Aids,
    attempts: &Raw,
    shim: ProcessId,
) -> Result<Started, Failure> {
    if let Some((copy, program)) = copy.zip(command.argv.first_mut()) {
        copy.redirect(program, command.cwd.as_path());
    }
    let wrapped = container::wrap(&command.argv, shim).map_err(own_failure)?;
    let argv = wrapped.as_ref().unwrap_or(&command.argv);
    let Some(program) = argv.first() else {
        return Err(own_failure("the command is empty".to_owned()));
    };

    // This only gathers the job's variables.
    let mut job = std::process::Command::new(program.as_os_str());

    let context = detached.as_ref().map(|detached| detached.context);
    let streams = detached.map(|detached| detached.apply_to(&mut job, &command.cwd)).transpose()?;
    // On another server, the real folder's files may be older than the snapshot's, or missing.
    if let Some(copy) = copy.filter(|_| order.code.as_ref().is_some_and(|code| code.has_travelled)) {
        job.env(
            "PWD",
            copy.enter(command.cwd.as_path())
                .map_err(|error| failure_to("enter the copy of its snapshot", error))?,
        );
    }
    let submitters = |wanted: &str| match &context {
        Some(context) => context
            .variables
            .iter()
            .find(|(name, _)| name.as_os_str() == wanted)
            .map(|(_, value)| value.clone()),
        None => std::env::var_os(wanted).map(Raw::from),
    };
    let path = submitters("PATH");
    if let Some(hook) = &hook {
        hook.apply(&mut job, |name| submitters(name).map(|value| value.as_os_str().to_owned()));
    }
    match copy {
        Some(_) if !hook::is_preloaded_in(&job) => {
            return Err(own_failure(
                "its snapshot needs the hook, which is off or can't be loaded from the state folder"
                    .to_owned(),
            ));
        }
        Some(copy) => copy.apply(&mut job),
        None => forget_outer_copy(&mut job),
    }
    if let Some(first) = order.array {
        job.env("SLURM_ARRAY_JOB_ID", first.to_string());
    }
    let wants_hook = order.hook != HookMode::Off && submitters(hook::SWITCH) != Some("0".into());
    let guard_folder = attempts.as_path().with_file_name(GUARD);
    let guard = Guard::apply(order, &guard_folder, wrapped.is_some(), &mut job, submitters);
    let has_memory_limit = allowance::apply(
        order.allowance,
        order.uuids.len(),
        guard.is_on,
        guard.driver_limit,
        &mut job,
        submitters,
    ) && !guard.is_on;
    name_nccl_threads(&mut job, submitters);
    if context.is_some() {
        job.env_remove(LAST_ERROR);
    } else {
        job.env(LAST_ERROR, Files::new(attempts.as_path(), &order.token).last_error());
    }
    let resources = ContainerResources {
        attempts: Some(attempts.clone()),
        vendor: order.vendor,
        uuids: order.uuids.clone(),
        minors: order.minors.clone(),
        is_fenced: false,
        prefers_uuids: order.visible_devices.as_ref().is_some_and(|mask| mask.contains('-')),
        cpus: order.cpu_limit,
        ram: order.ram_limit,
    };
    job.env(RESOURCES_VARIABLE, serde_json::to_string(&resources).unwrap_or_default());
    // A port that an outer job was given is not the user's choice.
    let user_chose_port = PORT_VARIABLES
        .iter()
        .any(|name| submitters(name).is_some_and(|port| Some(port) != submitters(GIVEN_PORT)));
    let port = if user_chose_port { None } else { reserve_port() };
    if let Some((port, _)) = &port {
        job.envs(PORT_VARIABLES.iter().chain([&GIVEN_PORT]).map(|name| (name, port.to_string())));
    }
    job.env("GPUYARD_JOB_ID", order.job.to_string())
        .env("GPUYARD_RESTART_COUNT", order.restarts.to_string())
        .env("GPUYARD_MOVE", order.means.to_string())
        .env(MARKER, &order.token);
    match order.uuid {
        Some(uuid) => job.env(JOB_UUID, uuid.to_string()),
        None => job.env_remove(JOB_UUID),
    };
    if let Some(devices) = &order.visible_devices {
        crate::sys::invocation::set_mask(&mut job, order.vendor, devices);
        job.env(GIVEN_MASK, devices).env(OUTER_MASK, serde_json::to_string(&order.outer).unwrap_or_default());
    }

    let allowed = context.as_ref().map_or_else(allowed_cpus, |context| context.attributes.cpus.clone());
    let bound = near_cpus(order, &allowed);
    let note = bound.as_ref().and_then(|bound| serde_json::to_string(&[bound, &allowed]).ok());
    match note {
        Some(note) => job.env(BOUND_CPUS, note),
        None => job.env_remove(BOUND_CPUS),
    };
    let process = JobProcess {
        argv,
        variables: variables_of(&job, context.is_none()),
        streams,
        attributes: context.map(|context| &context.attributes),
        cpus: bound.unwrap_or(allowed),
        has_ram_limit: order.ram_limit.is_some(),
    };
    let first_try = process.spawn(&cgroup_procs_files);
    let is_confined = !first_try.as_ref().is_err_and(|error| error.raw_os_error() == Some(NOT_ADMITTED));
    match if is_confined { first_try } else { process.spawn(&[]) } {
        Ok(pid) => Ok(Started {
            pid,
            is_confined,
            is_container: wrapped.is_some(),
            hook_watch: HookWatch::new(
                &command.argv,
                wants_hook,
                hook.map(|hook| hook.rings),
                has_memory_limit,
            ),
            runtime_search: guard.search,
            _port: port.map(|(_, hold)| hold),
        }),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !is_found(program, path) => {
            // One folder on the PATH that can't be searched gives this error for every missing command.
            Err(unstartable(program, &io::ErrorKind::NotFound.into()))
        }
        Err(error) if is_shortage(&error) => Err(failure_to("start the job", error)),
        Err(error) => Err(unstartable(program, &error)),
    }
}

/// Those that have been set on `job`, with the rest of this process's if it `inherits` them.
fn variables_of(job: &std::process::Command, inherits: bool) -> BTreeMap<OsString, OsString> {
    let mut variables = if inherits { std::env::vars_os().collect() } else { BTreeMap::new() };
    for (name, value) in job.get_envs() {
        match value {
            Some(value) => variables.insert(name.to_owned(), value.to_owned()),
            None => variables.remove(name),
        };
    }
    variables
}

/// By their names the hook gives them the CPU promptly, and a live move knows to leave the process alone.
fn name_nccl_threads(job: &mut std::process::Command, submitters: impl Fn(&str) -> Option<Raw>) {
    // At these levels NCCL would print a line about the variable.
    let level = submitters("NCCL_DEBUG").map(|level| level.lossy().to_ascii_uppercase());
    let is_verbose = matches!(level.as_deref(), Some("INFO" | "ABORT" | "TRACE"));
    if !is_verbose && submitters(NCCL_NAMES).is_none() {
        job.env(NCCL_NAMES, "1");
    }
}

/// Those of the submitter's CPUs that are next to the job's GPUs, unless that is fewer than it booked.
fn near_cpus(order: &Order, allowed: &[u32]) -> Option<Vec<u32>> {
    let (near, booked) = order.near_cpus.as_ref()?;
    let cpus: Vec<u32> = allowed.iter().copied().filter(|cpu| near.contains(cpu)).collect();
    (!cpus.is_empty() && cpus != allowed && MilliCpus::cores(cpus.len() as u64) >= *booked).then_some(cpus)
}

/// The reason goes into a record that has to fit one disk block.
fn shortened(text: &Raw) -> String {
    format!("{:?}", text.lossy().chars().take(200).collect::<String>())
}

fn is_found(program: &Raw, path: Option<Raw>) -> bool {
    program.lossy().contains('/') || is_on_path(program.as_path(), path.as_ref().map(Raw::as_os_str))
}

fn unstartable(program: &Raw, error: &io::Error) -> Failure {
    let text = program.lossy();
    let (exit_code, cause) = match error.kind() {
        io::ErrorKind::NotFound if text.contains('/') && program.as_path().exists() => {
            (126, "the interpreter that it names is missing".to_owned())
        }
        io::ErrorKind::NotFound if text.contains('=') && !text.contains(' ') => {
            (127, "command not found; to set a variable, put it before `gpuyard`".to_owned())
        }
        io::ErrorKind::NotFound if text.contains(' ') => {
            (127, "command not found; for a shell line, use sh -c '…'".to_owned())
        }
        io::ErrorKind::NotFound if program.as_path().is_file() => {
            (127, "command not found; for a file in this folder, put ./ or its interpreter first".to_owned())
        }
        io::ErrorKind::NotFound => (127, "command not found".to_owned()),
        io::ErrorKind::PermissionDenied if program.as_path().is_file() => {
            (126, "Permission denied; `chmod +x` it, or put its interpreter first".to_owned())
        }
        _ => (126, error.to_string()),
    };
    Failure { exit_code, cause: Cause::Unstartable(format!("can't run {}: {cause}", shortened(program))) }
}

/// A free port, and a name in the abstract socket namespace that keeps every other shim on the host from it.
fn reserve_port() -> Option<(u16, UnixDatagram)> {
    std::iter::repeat_with(|| PORTS.start + (os::random() % PORTS.len() as u64) as u16).take(50).find_map(
        |port| {
            let hold = UnixDatagram::bind_addr(
                &SocketAddr::from_abstract_name(format!("gpuyard-port-{port}")).ok()?,
            )
            .ok()?;
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).ok().map(|_| (port, hold))
        },
    )
}
