//! The Python hook: putting it where a job finds it, and keeping what it recorded.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gpuyard_api::order::HookMode;
use gpuyard_core::job::JobId;
use gpuyard_core::phases::ring::{self, Ring};
use gpuyard_core::process::JobCgroup;
use gpuyard_probe::rings::{self, Detail};

use crate::formats::home::{Home, open_up};
use crate::sys::identity::FsUidGuard;

macro_rules! sources {
    ($($name:literal),*) => {
        const SOURCES: &[(&str, &str)] = &[$(($name, include_str!(concat!("../../hook/", $name)))),*];
        /// Names the folder, so that an upgrade changes nothing under a job that runs.
        const DIGEST: u32 = gpuyard_core::text::digest(&[
            include_str!("../../hook/preload.c"),
            $(include_str!(concat!("../../hook/", $name))),*
        ]);
    };
}

sources!(
    "sitecustomize.py",
    "gpuyard.py",
    "_gpuyard/__init__.py",
    "_gpuyard/cpu.py",
    "_gpuyard/device.py",
    "_gpuyard/editing.py",
    "_gpuyard/hydra_folder.py",
    "_gpuyard/jax_loop.py",
    "_gpuyard/launchers.py",
    "_gpuyard/limits.py",
    "_gpuyard/marks.py",
    "_gpuyard/passes.py",
    "_gpuyard/pytorch.py",
    "_gpuyard/recorder.py",
    "_gpuyard/ring.py",
    "_gpuyard/snapshot.py"
);
const FOLDER_PREFIX: &str = "gpuyard-hook-";
/// `preload.c`, which knows itself by this name.
const LIBRARY_NAME: &str = "libgpuyard-hook.so";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
/// With this set to 0, a job or a Python does without the hook.
pub(crate) const SWITCH: &str = "GPUYARD_HOOK";
/// Of a job's processes, the last to have started are kept.
const MOST_STORED: usize = 64;

/// Gives the folder to put on `PYTHONPATH`.
pub fn install(parent: &Path) -> io::Result<PathBuf> {
    let folder = parent.join(format!("{FOLDER_PREFIX}{DIGEST:08x}"));
    if folder.as_os_str().as_bytes().contains(&b':') {
        return Err(io::Error::other("PYTHONPATH can't hold a path with a colon"));
    }
    if !folder.exists() {
        let draft = parent.join(format!(".{FOLDER_PREFIX}{:x}", crate::sys::os::random()));
        let written = write_sources(&draft).and_then(|()| fs::rename(&draft, &folder));
        _ = fs::remove_dir_all(&draft);
        // Another job may have got there first.
        if !folder.exists() {
            written?;
        }
    }
    Ok(folder)
}

fn write_sources(folder: &Path) -> io::Result<()> {
    let package = folder.join("_gpuyard");
    fs::create_dir_all(&package)?;
    open_up(folder);
    open_up(&package);
    for (name, text) in SOURCES {
        write_readable(&folder.join(name), text.as_bytes())?;
    }
    write_readable(&folder.join(LIBRARY_NAME), LIBRARY)
}

/// Makes a user's folders under the service, and installs the hook beside them.
pub(crate) fn set_up_user(home: &Home, uid: u32, admins: Option<u32>) -> crate::sys::error::Result<()> {
    home.create_user_dirs(uid, admins)?;
    _ = install(&home.of_user(Some(uid)).state);
    Ok(())
}

fn write_readable(path: &Path, bytes: &[u8]) -> io::Result<()> {
    io::Write::write_all(&mut fs::File::create_new(path).inspect(|_| open_up(path))?, bytes)
}

pub(crate) fn is_folder(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(FOLDER_PREFIX.as_bytes()))
}

pub(crate) fn is_library(path: &Path) -> bool {
    path.ends_with(LIBRARY_NAME)
}

pub(crate) fn is_preloaded_in(job: &std::process::Command) -> bool {
    job.get_envs().any(|(name, value)| {
        name == "LD_PRELOAD" && value.is_some_and(|list| list.as_bytes().ends_with(LIBRARY_NAME.as_bytes()))
    })
}

/// The loader would complain of one that it can't, on the standard error of every program.
fn can_preload(library: &Path) -> bool {
    let is_plain = !library.as_os_str().as_bytes().iter().any(|byte| b" $".contains(byte));
    let may_run = |disk: rustix::fs::StatVfs| !disk.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC);
    is_plain && library.is_absolute() && rustix::fs::statvfs(library).is_ok_and(may_run)
}

/// A job's hook.
pub struct Hook {
    pub code: PathBuf,
    pub rings: PathBuf,
    pub mode: HookMode,
    /// The weight of a CPU cgroup that is the job's alone.
    pub cpu_weight: Option<PathBuf>,
}

impl Hook {
    /// For `profile`, which has no daemon and no home. Call [`Hook::discard`] afterwards.
    pub fn temporary(mode: HookMode) -> io::Result<Self> {
        use std::os::unix::fs::DirBuilderExt;
        let name = format!("gpuyard-profile-{:016x}", crate::sys::os::random());
        let make = |parent: PathBuf| {
            fs::DirBuilder::new().mode(0o700).create(parent.join(&name)).map(|()| parent.join(&name))
        };
        let folder = make("/dev/shm".into()).or_else(|_| make(std::env::temp_dir()))?;
        Ok(Self { code: install(&folder)?, rings: folder.join("rings"), mode, cpu_weight: None })
    }

    pub fn read(&self) -> Vec<Ring> {
        rings::read(&self.rings, rustix::process::geteuid().as_raw(), Detail::Timeline)
    }

    pub fn discard(self) {
        if let Some(folder) = self.code.parent() {
            _ = fs::remove_dir_all(folder);
        }
    }

    /// `submitters` looks a variable up in the environment that the job would have had.
    pub fn apply(&self, job: &mut std::process::Command, submitters: impl Fn(&str) -> Option<OsString>) {
        let is_off = |name| submitters(name).is_some_and(|value| value == "0");
        if is_off(SWITCH) {
            return;
        }
        let theirs = submitters("PYTHONPATH").filter(|path| !path.is_empty());
        let entries = theirs.iter().flat_map(std::env::split_paths).filter(|entry| !is_folder(entry));
        let Ok(path) = std::env::join_paths([self.code.clone()].into_iter().chain(entries)) else { return };
        job.env("PYTHONPATH", path).env(rings::FOLDER_VARIABLE, &self.rings);
        self.preload(job, &submitters("LD_PRELOAD").unwrap_or_default());
        if self.mode == HookMode::Boost && !is_off("GPUYARD_BOOST") {
            // Unless this process began its session, that is the user's shell's, and isn't the job's to reweigh.
            let is_shared = nix::unistd::getsid(None) != Ok(nix::unistd::getpid());
            let autogroup = if is_shared {
                fs::read_to_string("/proc/self/autogroup").unwrap_or_default()
            } else {
                String::new()
            };
            job.env("GPUYARD_BOOST", "1")
                .env("GPUYARD_OUTER_AUTOGROUP", autogroup.split(' ').next().unwrap_or_default())
                .env(
                    "GPUYARD_CPU_WEIGHT",
                    self.cpu_weight.as_ref().map_or(OsStr::new(""), |path| path.as_os_str()),
                );
        } else if !is_off("GPUYARD_BOOST") {
            job.env_remove("GPUYARD_BOOST");
        }
    }

    /// Ours goes last, since a sanitizer or an allocator has to be first.
    fn preload(&self, job: &mut std::process::Command, theirs: &OsStr) {
        let library = self.code.join(LIBRARY_NAME);
        if !can_preload(&library) {
            return;
        }
        let mut list = OsString::new();
        for entry in theirs.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes) {
            if !entry.is_empty() && !is_library(entry.as_ref()) {
                list.extend([entry, ":".as_ref()]);
            }
        }
        list.push(library);
        job.env("LD_PRELOAD", list);
    }
}

pub(crate) fn cpu_weight(cgroup: &JobCgroup) -> Option<PathBuf> {
    let name = if cgroup.is_version_2 { "cpu.weight" } else { "cpu.shares" };
    cgroup.folders.iter().map(|folder| Path::new(folder).join(name)).find(|file| file.exists())
}

/// `owner` is the job's under the service.
pub(crate) fn live(token: &str, owner: Option<u32>, detail: Detail) -> Vec<Ring> {
    let _as_user = FsUidGuard::of(owner);
    rings::read(&rings::folder_for(token), owner.unwrap_or(rustix::process::geteuid().as_raw()), detail)
}

pub(crate) fn stored_path(state: &Path, job: JobId) -> PathBuf {
    state.join(format!("logs/{job}.phases"))
}

/// Call once every process of the attempt is gone.
pub(crate) fn store(token: &str, owner: Option<u32>, state: &Path, job: JobId) {
    let _as_user = FsUidGuard::of(owner);
    let (folder, path) = (rings::folder_for(token), stored_path(state, job));
    if !folder.exists() {
        return;
    }
    let mut rings = live(token, owner, Detail::Timeline);
    rings.sort_by(|one, other| other.started().total_cmp(&one.started()));
    let bytes: Vec<u8> =
        rings.into_iter().take(MOST_STORED).flat_map(|ring| ring.ended().into_bytes()).collect();
    _ = crate::formats::home::create_folder(&state.join("logs"));
    let draft = path.with_extension("phases-draft");
    _ = fs::remove_file(&draft);
    if !bytes.is_empty() && write_readable(&draft, &bytes).and_then(|()| fs::rename(&draft, path)).is_err() {
        _ = fs::remove_file(draft);
    }
    _ = fs::remove_dir_all(folder);
}

/// Those of the attempt that runs, or else of the last that trained.
pub fn recorded(home: &Home, job: JobId, owner: Option<u32>) -> Vec<Ring> {
    let (home, _as_user) = (&home.of_user(owner), FsUidGuard::of(owner));
    let is_its = |name: &String| name.starts_with(&format!("{job}-")) && !name.contains('.');
    let tokens = fs::read_dir(home.attempts())
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let running = tokens
        .filter(is_its)
        .map(|token| live(&token, owner, Detail::Timeline))
        .find(|rings| !rings.is_empty());
    running.unwrap_or_else(|| stored(home, job))
}

pub fn stored(home: &Home, job: JobId) -> Vec<Ring> {
    let bytes = crate::formats::home::read_plain(&stored_path(&home.state, job), MOST_STORED * ring::SIZE);
    bytes.chunks(ring::SIZE).filter_map(|ring| Ring::parse(ring, 0)).collect()
}
