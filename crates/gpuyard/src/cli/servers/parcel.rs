//! Jobs on their way to another server: a line of JSON, and then the files that it names.
//!
//! The two ends may be of different releases, so fields are only added, with defaults.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufRead, Read, Seek, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use gpuyard_agent::client::Batch;
use gpuyard_agent::helpers::code::Checkout;
use gpuyard_agent::sys::invocation::{capture_context, is_on_path, viewpoint};
use gpuyard_api::protocol::{LARGEST_REQUEST, NEWEST_VERSION};
use gpuyard_core::raw::Raw;
use serde::{Deserialize, Serialize};

use super::ssh::Folder;
use crate::cli::{code, output};

/// Stands for the server's own `$SHELL`.
pub const SHELL: &str = "";

#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    /// The oldest version of the API that has all that the jobs use.
    version: u32,
    /// Its context has only the variables that were named.
    pub batch: Batch,
    /// The checkout, if a snapshot comes too, and else the jobs' folder.
    folder: Folder,
    /// The sender's path of each, and its size.
    files: Vec<(Raw, u64)>,
    /// The programs that come in the snapshot.
    #[serde(default)]
    sent_programs: Vec<Raw>,
    /// The sender's.
    #[serde(default)]
    home: Option<Raw>,
}

impl Parcel {
    /// `script` is the stored copy that the commands run.
    pub fn new(batch: Batch, script: Option<PathBuf>) -> anyhow::Result<Self> {
        let code = batch.options.code.as_ref();
        let folder = Folder::of(code.map_or(&batch.command.cwd, |code| &code.root).as_path());
        let mut files = Vec::new();
        for path in code.and_then(|code| code.snapshot.clone()).into_iter().chain(script.map(Raw::from)) {
            let size =
                fs::metadata(path.as_path()).with_context(|| format!("can't read {}", path.lossy()))?.len();
            files.push((path, size));
        }
        let checkout = code.and_then(|code| Checkout::around(code.root.as_path()));
        let is_sent = |program: &&Raw| {
            let path = batch.command.cwd.as_path().join(program.as_path());
            program.as_path().is_relative()
                && path.exists()
                && checkout.as_ref().is_some_and(|checkout| !checkout.ignores(&path))
        };
        let sent_programs = programs(&batch).into_iter().filter(is_sent).cloned().collect();
        let home = std::env::home_dir().map(Raw::from);
        Ok(Self { version: batch.version(), batch, folder, files, sent_programs, home })
    }

    pub fn size(&self) -> u64 {
        self.files.iter().map(|(_, size)| size).sum()
    }

    pub fn pack(&self, with_files: bool) -> io::Result<File> {
        let mut file = tempfile::tempfile()?;
        file.write_all(&gpuyard_api::lines::encode(self))?;
        for (path, _) in self.files.iter().filter(|_| with_files) {
            io::copy(&mut File::open(path.as_path())?, &mut file)?;
        }
        file.rewind().map(|()| file)
    }

    pub fn read(source: &mut impl BufRead) -> anyhow::Result<Self> {
        let mut line = Vec::new();
        source.take(LARGEST_REQUEST.0 + 1).read_until(b'\n', &mut line)?;
        ensure!(
            line.len() as u64 <= LARGEST_REQUEST.0,
            "a submission is limited to {LARGEST_REQUEST}; split it"
        );
        let parcel: Self = serde_json::from_slice(&line)
            .context("the submission has come incomplete, or from a much newer gpuyard")?;
        ensure!(
            parcel.version <= NEWEST_VERSION,
            "it uses an option that the gpuyard there is too old for; upgrade that"
        );
        Ok(parcel)
    }

    /// Stores the files that follow, and has the jobs name them by their new paths.
    pub fn receive_files(&mut self, source: &mut impl Read) -> anyhow::Result<()> {
        for (theirs, size) in std::mem::take(&mut self.files) {
            let name = theirs.as_path().file_name().context("a file has no name")?;
            let ours = Raw::from(code::tidy_store()?.receive(name, size, source)?);
            let Batch { options, command, more, .. } = &mut self.batch;
            let snapshot = options.code.as_mut().and_then(|code| code.snapshot.as_mut());
            let words = command.argv.iter_mut().chain(more.iter_mut().flat_map(|point| &mut point.1));
            for path in words.chain(snapshot).filter(|path| **path == theirs) {
                *path = ours.clone();
            }
        }
        Ok(())
    }

    /// Where this machine has the folder. One that a snapshot's jobs lack is made if `may_create`.
    fn find_folder(&self, may_create: bool) -> anyhow::Result<PathBuf> {
        let home = std::env::home_dir().unwrap_or_default();
        let path = self.folder.path.as_path();
        let in_home = self.folder.in_home.as_ref().map(|inside| home.join(inside.as_path()));
        let can_enter = |folder: &&Path| {
            folder.is_dir() && rustix::fs::access(*folder, rustix::fs::Access::EXEC_OK).is_ok()
        };
        if let Some(found) = [Some(path), in_home.as_deref()].into_iter().flatten().find(can_enter) {
            return Ok(found.canonicalize()?);
        }
        if self.batch.options.code.is_none() {
            let other = in_home
                .filter(|other| other != path)
                .map(|other| format!(" or {}", other.display()))
                .unwrap_or_default();
            bail!(
                "there is no folder {}{other} there; make it, or send the code with --snapshot",
                path.display()
            );
        }
        let new = in_home.unwrap_or_else(|| home.join(path.file_name().unwrap_or_default()));
        if !may_create {
            return Ok(new);
        }
        if !new.exists() {
            fs::create_dir_all(&new).with_context(|| format!("can't make {}", new.display()))?;
            output::notice(&format!("the job's output goes to the new folder {}", new.display()));
        }
        Ok(new.canonicalize()?)
    }

    /// The jobs as if they had been submitted from this login, with the named variables added. It enters their folder.
    pub fn unpack(self, is_rehearsal: bool) -> anyhow::Result<Batch> {
        let found = self.find_folder(!is_rehearsal)?;
        let Self { mut batch, folder, sent_programs, home, .. } = self;
        if let Some(home) = home.filter(|home| !home.as_path().exists()) {
            move_outputs_home(&mut batch, home.as_path());
        }
        let theirs = batch.command.cwd.clone();
        let here: PathBuf = found
            .join(theirs.as_path().strip_prefix(folder.path.as_path()).unwrap_or("".as_ref()))
            .components()
            .collect();
        if !is_rehearsal || here.exists() {
            fs::create_dir_all(&here)
                .and_then(|()| std::env::set_current_dir(&here))
                .with_context(|| format!("can't enter {}", here.display()))?;
        }
        batch.command.cwd = here.into();
        match &mut batch.options.code {
            Some(code) => code.root = found.into(),
            None if is_rehearsal => {}
            None => batch.options.code = code::record(&batch.command),
        }
        batch.request.viewpoint = viewpoint();
        let named = std::mem::replace(&mut batch.context, capture_context()).variables;
        batch.context.set("PWD".into(), batch.command.cwd.clone());
        for (name, value) in named {
            let is_folder = name.as_os_str() == "SLURM_SUBMIT_DIR" && value == theirs;
            batch.context.set(name, if is_folder { batch.command.cwd.clone() } else { value });
        }
        if batch.command.argv == [SHELL.into()] {
            batch.command.argv = vec![crate::cli::shell::program().into()];
        }
        check_programs(&batch, &sent_programs)?;
        Ok(batch)
    }
}

/// The sender's shell has turned `--output ~/x.log` into a path in a home that this machine lacks.
fn move_outputs_home(batch: &mut Batch, theirs: &Path) {
    let ours = std::env::home_dir().unwrap_or_default();
    let outputs = batch.more.iter_mut().map(|point| &mut point.2).chain([&mut batch.options.output]);
    for start in outputs.filter_map(|pieces| pieces.first_mut()) {
        let rest = start.as_os_str().as_bytes().strip_prefix(theirs.as_os_str().as_bytes());
        if let Some(rest) = rest.filter(|rest| rest.starts_with(b"/")) {
            *start = OsString::from_vec([ours.as_os_str().as_bytes(), rest].concat()).into();
        }
    }
}

fn programs(Batch { command, more, .. }: &Batch) -> Vec<&Raw> {
    let mut programs: Vec<_> =
        more.iter().map(|point| &point.1).chain([&command.argv]).filter_map(|argv| argv.first()).collect();
    programs.dedup();
    programs
}

fn check_programs(batch: &Batch, sent: &[Raw]) -> anyhow::Result<()> {
    let Batch { options, command, context, .. } = batch;
    let may_appear = !options.after.is_empty() || !options.after_groups.is_empty();
    let path = context.pairs().find(|(name, _)| *name == OsStr::new("PATH")).map(|(_, value)| value);
    for program in programs(batch).into_iter().map(Raw::as_path).filter(|_| !may_appear) {
        if program.components().count() == 1 {
            ensure!(
                is_on_path(program, path),
                "there is no command {program:?} on a login's PATH there; give its full path, such as .venv/bin/python"
            );
        } else {
            ensure!(
                command.cwd.as_path().join(program).exists()
                    || sent.iter().any(|sent| sent.as_path() == program),
                "there is no {} there",
                program.display()
            );
        }
    }
    Ok(())
}
