//! Reading the GPU driver through a child process, which can be abandoned when the driver hangs.

mod library;
mod sensor;

use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitCode, Stdio};
use std::time::{Duration, Instant};

use gpuyard_api::library_path::LibraryPath;
use gpuyard_api::lines::{self, Inbox};
use gpuyard_core::guard::DriverLimit;
use gpuyard_core::inventory::Inventory;
use gpuyard_core::labels::{LabelConfig, Survey};
use gpuyard_core::units::Millis;
use gpuyard_probe::nvidia::limits;
use gpuyard_probe::{Depth, DriverFault, Gpus};
use serde::de::DeserializeOwned;

use self::library::LibrarySearch;
pub(crate) use self::library::{load_library_path, store_library_path};
pub(crate) use self::sensor::Sensor;
use crate::sys::os;
use crate::sys::role::Role;

const LIMIT_PATIENCE: Duration = Duration::from_millis(750);

pub type Reading = Result<Inventory, DriverFault>;

/// The child: one reading for each [`Depth`] that arrives, as a byte, on its standard input, which is a socket.
/// Given a [`LabelConfig`] there instead, as a line of JSON, it takes one survey and exits. Given a list of
/// [`DriverLimit`]s, it sets those and answers with their results.
pub(crate) fn serve() -> ExitCode {
    _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let Ok(mut socket) = std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else {
        return ExitCode::FAILURE;
    };
    let (mut gpus, mut request) = (Gpus::default(), [0]);
    while socket.read_exact(&mut request).is_ok() {
        if request == *b"{" {
            let config = serde_json::Deserializer::from_reader(request.chain(&socket)).into_iter().next();
            _ = config
                .and_then(Result::ok)
                .map(|config| lines::send(&socket, &gpuyard_probe::survey::take(&config)));
            break;
        }
        if request == *b"[" {
            let limits = serde_json::Deserializer::from_reader(request.chain(&socket)).into_iter().next();
            let limits: Vec<DriverLimit> = limits.and_then(Result::ok).unwrap_or_default();
            let results: Vec<_> = limits.into_iter().map(set_limit).collect();
            _ = lines::send(&socket, &Ok::<_, DriverFault>(results));
            continue;
        }
        let depth = [Depth::Sensors, Depth::Activity].into_iter().find(|depth| [*depth as u8] == request);
        if lines::send(&socket, &gpus.read(depth.unwrap_or(Depth::Room))).is_err() {
            break;
        }
    }
    ExitCode::SUCCESS
}

/// A GPU that hangs must not keep the others from being read.
fn set_limit(DriverLimit { cgroup, gpu, bytes, .. }: DriverLimit) -> Result<(), String> {
    let (answer, answers) = std::sync::mpsc::channel();
    let set = move || answer.send(limits::set(&cgroup, &gpu.0, bytes).map_err(|error| error.to_string()));
    std::thread::Builder::new().spawn(set).map_err(|error| error.to_string())?;
    answers.recv_timeout(LIMIT_PATIENCE).unwrap_or_else(|_| Err("it gave no answer".to_owned()))
}

/// The parent's end.
pub(crate) struct Reader {
    child: Child,
    socket: UnixStream,
    inbox: Inbox,
}

impl Reader {
    /// Without a `library_path` it has this process's.
    pub fn start(library_path: Option<&LibraryPath>) -> Result<Self, DriverFault> {
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            socket.set_nonblocking(true)?;
            let mut command = Role::DriverReader.command();
            if let Some(library_path) = library_path {
                library_path.apply_to(&mut command);
            }
            let child =
                command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            std::io::Result::Ok(Self { child, socket, inbox: Inbox::default() })
        };
        start().map_err(|error| DriverFault::Failed(format!("its reader could not be started: {error}")))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Asks for a reading. A dead child shows in [`Reader::receive`].
    pub fn ask(&mut self, depth: Depth) {
        _ = self.socket.write(&[depth as u8]);
    }

    /// They are few enough to fit the socket's buffer.
    fn ask_to_limit(&mut self, limits: &[DriverLimit]) {
        _ = self.socket.write_all(&serde_json::to_vec(limits).unwrap_or_default());
    }

    /// `None` until the answer is whole.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<Result<T, DriverFault>> {
        let open = self.inbox.fill(&self.socket);
        let answer = self
            .inbox
            .next_message()
            .map(|answer| answer.unwrap_or_else(|error| Err(DriverFault::Failed(error.to_string()))));
        answer.or_else(|| {
            (!open).then(|| Err(DriverFault::Failed("it crashed the process that was reading it".to_owned())))
        })
    }

    fn wait_for_answer<T: DeserializeOwned>(
        &mut self,
        asked: Instant,
        patience: Duration,
    ) -> Result<T, DriverFault> {
        while let Some(left) = patience.checked_sub(asked.elapsed()) {
            if os::readable([Some(self.socket())], Some(left)) == [true]
                && let Some(answer) = self.receive()
            {
                return answer;
            }
        }
        Err(silence(patience))
    }

    /// Kills the child. One that is stuck in the kernel won't die yet, so nobody waits for it here.
    pub fn abandon(mut self) -> Child {
        _ = self.child.kill();
        self.child
    }
}

pub(crate) fn silence(waited: Duration) -> DriverFault {
    DriverFault::Failed(format!("no answer within {}", Millis::from(waited)))
}

/// One reading, with no daemon. `is_slow` is called once if it takes a while.
pub fn read_once(patience: Duration, is_slow: impl FnOnce()) -> Reading {
    let mut reader = Reader::start(None)?;
    reader.ask(Depth::Sensors);
    let asked = Instant::now();
    if os::readable([Some(reader.socket())], Some(Duration::from_secs(2))) == [false] {
        is_slow();
    }
    let answer = reader.wait_for_answer(asked, patience);
    _ = reader.abandon().try_wait();
    let mut inventory: Inventory = answer?;
    inventory.remember(&Inventory::default());
    Ok(inventory)
}

/// Surveys the node from a new process each time. So nothing holds the driver open in between, when an administrator
/// may want to repartition a GPU or upgrade, and a driver that has just arrived is found.
#[derive(Default)]
pub struct Surveyor {
    /// Those that are stuck in the kernel, and can't die yet.
    stuck: Vec<Child>,
}

impl Surveyor {
    const MOST_STUCK: usize = 16;

    pub fn survey(&mut self, config: &LabelConfig, patience: Duration) -> Result<Survey, DriverFault> {
        self.stuck.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        if self.stuck.len() >= Self::MOST_STUCK {
            return Err(DriverFault::Failed(format!("{} processes are stuck in it", self.stuck.len())));
        }
        let mut reader = Reader::start(None)?;
        _ = lines::send(&reader.socket, config);
        let answer = reader.wait_for_answer(Instant::now(), patience);
        let (mut child, deadline) = (reader.abandon(), Instant::now() + Duration::from_secs(1));
        while matches!(child.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                self.stuck.push(child);
                break;
            }
            std::thread::sleep(Duration::from_micros(250));
        }
        answer
    }
}
