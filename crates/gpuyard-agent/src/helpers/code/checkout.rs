//! Asking git how a checkout stands, without writing to it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::hash::Hasher;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuyard_core::job::{FoundCode, Revision};
use gpuyard_core::units::Millis;
use twox_hash::XxHash3_64;

use super::is_source;
use crate::sys::subprocess;

const DEADLINE: Millis = Millis::seconds(10);
/// A larger file is known by its size and time.
const LARGEST_READ: u64 = 1 << 20;
/// These would lead git to another repository, as they do inside one of its hooks.
const REDIRECTIONS: [&str; 3] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"];

pub struct Checkout {
    pub root: PathBuf,
    /// Git's, unless that is this process's own.
    environment: Option<Vec<(OsString, OsString)>>,
}

/// What differs from a commit.
struct Status {
    commit: Option<String>,
    edited: BTreeSet<PathBuf>,
}

fn entries(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

impl Checkout {
    /// This runs no program, so a folder outside a checkout costs nothing.
    pub fn around(folder: &Path) -> Option<Self> {
        folder.ancestors().find(|folder| folder.join(".git").exists()).map(|root| Self::at(root, None))
    }

    pub(crate) fn at(root: &Path, environment: Option<Vec<(OsString, OsString)>>) -> Self {
        Self { root: root.to_owned(), environment }
    }

    fn git(&self, arguments: &[&str]) -> Result<Vec<u8>, String> {
        let mut git = Command::new("git");
        if let Some(environment) = &self.environment {
            git.env_clear().envs(environment.iter().cloned());
        }
        for name in REDIRECTIONS {
            git.env_remove(name);
        }
        // A file monitor would be a daemon of the job's.
        git.args(["--no-optional-locks", "-c", "core.fsmonitor=false"])
            .args(arguments)
            .current_dir(&self.root);
        subprocess::output(git, DEADLINE).map_err(|problem| format!("git {problem}"))
    }

    pub fn ignores(&self, path: &Path) -> bool {
        self.git(&["check-ignore", "--quiet", "--", &path.to_string_lossy()]).is_ok()
    }

    /// `git ls-files` with these options, from the root.
    pub(super) fn list(&self, options: &[&str]) -> Result<BTreeSet<PathBuf>, String> {
        let listing = self.git(&[&["ls-files", "-z", "--exclude-standard"], options].concat())?;
        Ok(entries(&listing).map(path_of).collect())
    }

    fn status(&self) -> Result<Status, String> {
        let options = [
            "--porcelain=v2",
            "--branch",
            "--no-ahead-behind",
            "--no-renames",
            "--untracked-files=normal",
            "-z",
        ];
        let listing = self.git(&[&["status"], &options[..]].concat())?;
        let mut status = Status { commit: None, edited: BTreeSet::new() };
        for entry in entries(&listing) {
            let last_of = |fields| entry.splitn(fields, |byte| *byte == b' ').last().map(path_of);
            match entry {
                _ if let Some(commit) = entry.strip_prefix(b"# branch.oid ") => {
                    status.commit =
                        (commit != b"(initial)").then(|| String::from_utf8_lossy(commit).into_owned());
                }
                [b'1', ..] => status.edited.extend(last_of(9)),
                [b'u', ..] => status.edited.extend(last_of(11)),
                [b'?', b' ', path @ ..] => self.add_untracked(path_of(path), &mut status.edited),
                _ => {}
            }
        }
        Ok(status)
    }

    /// A new folder is searched only near its top, since one of outputs can be huge.
    fn add_untracked(&self, path: PathBuf, edited: &mut BTreeSet<PathBuf>) {
        const DEPTH: usize = 3;
        const MOST_ON_A_LEVEL: usize = 500;
        let mut level = vec![path];
        for _ in 0..=DEPTH {
            edited.extend(level.iter().filter(|path| is_source(path)).cloned());
            let inside = |path: &PathBuf| {
                let place =
                    Some(self.root.join(path)).filter(|place| !is_source(place) && !place.is_symlink());
                let entries =
                    place.and_then(|place| fs::read_dir(place).ok()).into_iter().flatten().flatten();
                entries
                    .take(MOST_ON_A_LEVEL + 1)
                    .map(|entry| path.join(entry.file_name()))
                    .collect::<Vec<_>>()
            };
            level = level.iter().flat_map(inside).take(MOST_ON_A_LEVEL + 1).collect();
            if level.len() > MOST_ON_A_LEVEL {
                return;
            }
        }
    }

    fn digest(&self, edited: &BTreeSet<PathBuf>) -> Option<u64> {
        let mut digest = XxHash3_64::new();
        for path in edited {
            digest.write(path.as_os_str().as_bytes());
            let place = self.root.join(path);
            match fs::metadata(&place) {
                Ok(file) if file.is_file() && file.len() <= LARGEST_READ => {
                    digest.write(&fs::read(place).unwrap_or_default())
                }
                Ok(file) if file.is_file() => {
                    digest.write(format!("{} {}", file.len(), file.mtime()).as_bytes())
                }
                // Only a submodule is listed as a folder.
                Ok(_) if place.join(".git").exists() => {
                    let inner = Self::at(&place, self.environment.clone()).revision();
                    digest.write(format!("{inner:?}").as_bytes());
                }
                _ => digest.write(b"\0gone"),
            }
        }
        (!edited.is_empty()).then(|| digest.finish())
    }

    pub fn revision(&self) -> Result<Revision, String> {
        let Status { commit, edited } = self.status()?;
        Ok(Revision { commit, edits: self.digest(&edited) })
    }

    /// With no `submitted` revision, nothing counts as a change.
    pub(crate) fn compare(&self, submitted: Option<&Revision>) -> Result<FoundCode, String> {
        let Status { commit, mut edited } = self.status()?;
        let revision = Revision { commit, edits: self.digest(&edited) };
        let has_changed = match submitted.map(|submitted| (submitted, &submitted.commit, &revision.commit)) {
            Some((submitted, Some(old), Some(new))) if old != new => {
                let between =
                    self.git(&["diff-tree", "-r", "--name-only", "-z", "--end-of-options", old, new]);
                edited.extend(entries(between.as_deref().unwrap_or_default()).map(path_of));
                between.is_err() || self.digest(&edited) != submitted.edits
            }
            Some((submitted, ..)) => *submitted != revision,
            None => false,
        };
        Ok(FoundCode { revision, has_changed })
    }
}
