//! A job's containers: finding their processes, which need be neither the shim's descendants nor its to signal.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use gpuyard_api::invocation::Context;
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::Millis;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::{origin, tasks};

use crate::formats::attempt::{Files, Registration};
use crate::sys::signal::SignalExt;
use crate::sys::subprocess;

/// What engines start beside a container, as the kernel names them. They end by themselves, a container needs them while
/// it saves and when it is cleaned up, and some serve all the user's containers.
pub const HELPERS: [&str; 13] = [
    "conmon",
    "catatonit",
    "podman pause",
    "aardvark-dns",
    "slirp4netns",
    "pasta",
    "pasta.avx2",
    "passt.avx2",
    "rootlessport",
    "fuse-overlayfs",
    "squashfuse",
    "squashfuse_ll",
    "fuse2fs",
];
/// The job's output waits while the engine is asked.
const DEADLINE: Millis = Millis::seconds(5);
/// The engine is asked less and less often, since pulling an image takes minutes.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];
const MOST_AT_ONCE: usize = 256;

struct Container {
    registration: Registration,
    /// While it is known to run.
    id: Option<String>,
    /// Its first process, if that is on this machine and in sight.
    init: Option<ProcessId>,
    asked_at: Instant,
    pause: Duration,
}

pub struct Containers<'a> {
    files: &'a Files,
    /// The submitter's, unless this process has their environment.
    context: Option<&'a Context>,
    live: Vec<Container>,
    published: Vec<ProcessId>,
    /// The job has had some, so there may be [`HELPERS`].
    pub were_used: bool,
    pub look_at: Option<Instant>,
}

impl Container {
    fn ask(&self, context: Option<&Context>, words: &[&str]) -> Option<String> {
        let (program, options) = self.registration.engine.split_first()?;
        let mut engine = std::process::Command::new(program.as_os_str());
        engine
            .args(options.iter().map(Raw::as_os_str))
            .args(words)
            .process_group(0)
            .envs(context.into_iter().flat_map(Context::pairs));
        engine.envs(
            self.registration.variables.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str())),
        );
        subprocess::run(engine, DEADLINE).ok()
    }

    /// Returns whether it runs or is yet to.
    fn refresh(&mut self, context: Option<&Context>, is_urgent: bool) -> bool {
        if self.init.is_some_and(|init| init.is_alive()) {
            return true;
        }
        // Read before asking, or the container could start in between and be missed.
        let has_client = self.registration.client.is_alive();
        let has_changed = self.init.take().is_some() || (!has_client && self.id.is_none());
        if is_urgent || has_changed || self.asked_at.elapsed() >= self.pause {
            let listed = self.ask(
                context,
                &["ps", "--quiet", "--no-trunc", "--filter", &format!("label={}", self.registration.label)],
            );
            self.id = listed.filter(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()));
            self.init = self.find_init(context);
            self.asked_at = Instant::now();
            self.pause = (self.pause * 2).min(PAUSES[1]);
        }
        has_client || self.id.is_some()
    }

    /// The engine may be on another machine or in another pid namespace, where its pid is a stranger's here.
    fn find_init(&self, context: Option<&Context>) -> Option<ProcessId> {
        let id = self.id.as_ref()?;
        let pid =
            self.ask(context, &["container", "inspect", "--format", "{{.State.Pid}}", id])?.parse().ok()?;
        let is_it = origin::of(pid).container.is_some_and(|short| id.starts_with(&short))
            || tasks::descendants(std::process::id(), &[]).contains(&pid);
        ProcessId::of(pid).filter(|_| is_it)
    }
}

impl<'a> Containers<'a> {
    pub fn new(files: &'a Files, context: Option<&'a Context>) -> Self {
        Self { files, context, live: Vec::new(), published: Vec::new(), were_used: false, look_at: None }
    }

    pub fn expect(&mut self, registration: Registration) {
        if self.live.len() < MOST_AT_ONCE {
            self.live.push(Container {
                registration,
                id: None,
                init: None,
                asked_at: Instant::now(),
                pause: PAUSES[0],
            });
        }
        self.were_used = true;
        self.look_at.get_or_insert(Instant::now() + PAUSES[0]);
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// The first processes of those that run, and whether any has none that can be seen, as while its image is pulled.
    pub fn first_processes(&self) -> (Vec<ProcessId>, bool) {
        let inits: Vec<_> = self.live.iter().filter_map(|container| container.init).collect();
        let is_unseen = inits.len() < self.live.len();
        (inits, is_unseen)
    }

    /// Forgets those that have ended, and tells the daemon of the rest.
    pub fn look(&mut self, is_urgent: bool) {
        self.live.retain_mut(|container| container.refresh(self.context, is_urgent));
        self.look_at = (!self.live.is_empty()).then(|| Instant::now() + PAUSES[0]);
        let inits: Vec<_> = self.live.iter().filter_map(|container| container.init).collect();
        if inits != self.published && self.files.publish_guests(&inits).is_ok() {
            self.published = inits;
        }
    }

    /// Has the engines signal those that run. Returns the clients of those that it reached, which would pass a signal on a second time.
    pub fn signal(&mut self, signal: Signal) -> Vec<ProcessId> {
        self.look(true);
        let name = signal.to_string();
        let is_reached = |container: &&Container| {
            let is_told = container
                .id
                .as_ref()
                .and_then(|id| container.ask(self.context, &["kill", "--signal", &name, id]))
                .is_some();
            // A hung engine is no reason to go on holding a GPU, where we may signal the process ourselves.
            if !is_told {
                signal.send_to(container.init.as_slice());
            }
            is_told
        };
        self.live.iter().filter(is_reached).map(|container| container.registration.client).collect()
    }
}
