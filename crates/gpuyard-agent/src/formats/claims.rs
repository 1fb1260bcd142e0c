//! Bookings published to every other gpuyard on the host, whoever runs it.
//!
//! A claim is a file in a folder that all can write to. It counts while somebody holds a lock on it: the daemon
//! and the job's shim both do, so it outlasts either and vanishes with both. Its first line has the bookings, and
//! the shim adds a second with its pid. Daemons lock the folder from reading the claims to publishing their own.
//!
//! Anyone can write anything here, so a claim can make a job wait, and nothing else.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuyard_api::lines;
use gpuyard_api::metrics::Whereabouts;
use gpuyard_api::protocol::LONGEST_NAME;
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::{Booking, Owner, Tenant};
use gpuyard_core::process::ProcessId;
use gpuyard_probe::host;
use gpuyard_probe::process::ProcessIdExt;
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::sys::error::{Doing, Error, Result};
use crate::sys::identity::FsUidGuard;

const FORMAT: u32 = 1;
pub(crate) const SUFFIX: &str = ".claim";
const LARGEST_CLAIM: u64 = 32 << 10;
const MOST_FILES: usize = 4096;
/// A new claim counts without a lock for this long, in case its daemon dies before its shim has started.
const HANDOVER: Duration = Duration::from_secs(1);
/// A daemon puts a deleted claim back at once. The shim looks too, for when there is none.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const SAFELY: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

#[derive(Serialize, Deserialize)]
struct Claim {
    format: u32,
    job: JobId,
    #[serde(default)]
    name: Option<String>,
    bookings: Vec<Booking>,
    /// The job's processes that don't descend from its shim.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    guests: Vec<ProcessId>,
}

/// The open folder. Files are reached through it, since its owner could swap its path for a link.
pub struct Folder {
    handle: File,
    path: PathBuf,
}

impl Folder {
    pub(crate) fn open_existing(path: &Path) -> io::Result<Self> {
        let handle = rustix::fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | SAFELY, Mode::empty())?;
        Ok(Self { handle: handle.into(), path: path.to_owned() })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let opened = Self::open_existing(path).or_else(|_| {
            // It is renamed into place, so that no other user finds it before it is open to all.
            let draft = path.with_extension(format!("{:x}", crate::sys::os::random()));
            fs::create_dir(&draft)?;
            _ = fs::set_permissions(&draft, Permissions::from_mode(0o1777));
            let no_replace = rustix::fs::RenameFlags::NOREPLACE;
            if rustix::fs::renameat_with(rustix::fs::CWD, &draft, rustix::fs::CWD, path, no_replace).is_err()
            {
                _ = fs::remove_dir(&draft);
            }
            Self::open_existing(path)
        });
        opened.doing_to("open the claims folder", path)
    }

    pub fn check_writable(&self) -> Result<()> {
        rustix::fs::access(&self.path, rustix::fs::Access::WRITE_OK)
            .doing_to("write to the claims folder", &self.path)
    }

    /// Returns false while another daemon has the lock. It is released when this is dropped.
    pub(crate) fn try_lock(&self) -> bool {
        !matches!(self.handle.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// The live claims, but for those whose token `is_own`. This user's dead ones are removed on the way.
    pub(crate) fn read(
        &self,
        is_own: impl Fn(&str) -> bool,
        users: &mut BTreeMap<u32, String>,
    ) -> Vec<Tenant> {
        let entries =
            Dir::read_from(&self.handle).into_iter().flatten().map_while(Result::ok).take(MOST_FILES);
        let names = entries.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned));
        names
            .filter_map(|name| {
                self.read_one(&name, name.strip_suffix(SUFFIX).filter(|token| !is_own(token))?, users)
            })
            .collect()
    }

    fn read_one(&self, name: &str, token: &str, users: &mut BTreeMap<u32, String>) -> Option<Tenant> {
        let file =
            File::from(rustix::fs::openat(&self.handle, name, OFlags::RDONLY | SAFELY, Mode::empty()).ok()?);
        let found = file.metadata().ok().filter(fs::Metadata::is_file)?;
        let mut text = String::new();
        (&file).take(LARGEST_CLAIM).read_to_string(&mut text).ok()?;
        let mut lines = text.lines();
        let (claim, shim) =
            (lines.next(), lines.next().and_then(|line| serde_json::from_str::<ProcessId>(line).ok()));

        let changing_hands = shim.is_none()
            && found.modified().is_ok_and(|when| when.elapsed().is_ok_and(|age| age < HANDOVER));
        if !changing_hands && file.try_lock().is_ok() {
            if [0, found.uid()].contains(&rustix::process::geteuid().as_raw()) {
                _ = rustix::fs::unlinkat(&self.handle, name, AtFlags::empty());
            }
            return None;
        }
        let Claim { job, name, bookings, guests, .. } = serde_json::from_str(claim?).ok()?;
        let name = name.filter(|name| name.len() <= LONGEST_NAME);
        let user = users.entry(found.uid()).or_insert_with(|| host::user_name(found.uid())).clone();
        let guests = guests.into_iter().filter(ProcessId::is_alive);
        let roots = shim.into_iter().chain(guests).map(|root| root.is_alive().then_some(root.pid)).collect();
        Some(Tenant { token: token.to_owned(), owner: Owner::Claim { user, job, name }, bookings, roots })
    }

    /// A new claim, held. It is locked before it names its shim, or a reader would take it for a dead one.
    fn create(&self, name: &str, contents: &[u8]) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | SAFELY;
        let file = File::from(rustix::fs::openat(&self.handle, name, flags, Mode::from_raw_mode(0o644))?);
        let fill = || {
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.try_lock_shared()?;
            file.write_all_at(contents, 0)
        };
        // An empty file would pass for a published claim at the next try.
        fill().inspect_err(|_| _ = rustix::fs::unlinkat(&self.handle, name, AtFlags::empty()))?;
        Ok(file)
    }

    /// Publishes a claim, or takes hold again of the one that an earlier daemon published.
    pub(crate) fn publish(
        &self,
        token: &str,
        job: JobId,
        job_name: &str,
        bookings: &[Booking],
        whereabouts: &Whereabouts,
        owner: Option<u32>,
    ) -> Result<Published> {
        // As its owner, so that others see whose it is, and so that the shim can hold it.
        let _as_user = FsUidGuard::of(owner);
        let name = format!("{token}{SUFFIX}");
        let claim = Claim {
            format: FORMAT,
            job,
            name: Some(job_name.to_owned()),
            bookings: bookings.to_vec(),
            guests: whereabouts.guests.clone(),
        };
        let mut contents = lines::encode(&claim);
        contents.extend(whereabouts.shim.iter().flat_map(lines::encode));
        let publish = || match self.create(&name, &contents) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let file = File::from(rustix::fs::openat(
                    &self.handle,
                    &name,
                    OFlags::RDWR | SAFELY,
                    Mode::empty(),
                )?);
                if !file.metadata()?.is_file() {
                    return Err(error);
                }
                file.try_lock_shared()?;
                Ok(file)
            }
            created => created,
        };
        let path = self.path.join(&name);
        match publish() {
            Ok(file) => Ok(Published { file, path, owner }),
            Err(cause) => Err(Error::File { action: "publish", path, cause }),
        }
    }
}

/// The daemon's hold on a claim. Dropping it leaves the claim to the shim.
pub(crate) struct Published {
    file: File,
    pub path: PathBuf,
    owner: Option<u32>,
}

impl Published {
    /// False after a cleaner of temporary files has been at it.
    pub fn exists(&self) -> bool {
        is_at(&self.file, &self.path)
    }

    /// Changes its bookings, in one write. The shim must have added its line already.
    pub fn amend(&self, bookings: &[Booking], guests: &[ProcessId]) -> io::Result<()> {
        let mut old = vec![0; LARGEST_CLAIM as usize];
        let length = self.file.read_at(&mut old, 0)?;
        let mut old_lines = old[..length].split_inclusive(|byte| *byte == b'\n');
        let claim: Claim = serde_json::from_slice(old_lines.next().unwrap_or_default())?;
        if claim.bookings == bookings && claim.guests == guests {
            return Ok(());
        }
        let mut new = lines::encode(&Claim { bookings: bookings.to_vec(), guests: guests.to_vec(), ..claim });
        new.extend(old_lines.next().unwrap_or_default());
        new.resize(new.len().max(length), b'\n');
        self.file.write_all_at(&new, 0)
    }

    pub fn withdraw(self) {
        let _as_user = FsUidGuard::of(self.owner);
        _ = fs::remove_file(&self.path);
    }
}

/// The shim's hold on its claim, which lasts as long as this does.
pub(crate) struct Held {
    file: File,
    path: PathBuf,
    shim: ProcessId,
    pub check_at: Instant,
}

impl Held {
    pub fn take(path: &Path, shim: ProcessId) -> Option<Self> {
        let file =
            File::from(rustix::fs::open(path, OFlags::RDWR | OFlags::APPEND | SAFELY, Mode::empty()).ok()?);
        file.metadata()
            .ok()
            .filter(|found| found.is_file() && found.uid() == rustix::process::geteuid().as_raw())?;
        // This fails only if the daemon has died and a reader is testing the lock at this very moment.
        (0..20).find(|_| {
            file.try_lock_shared().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).is_ok()
        })?;
        _ = lines::send(&file, &shim);
        Some(Self { file, path: path.to_owned(), shim, check_at: Instant::now() + CHECK_EVERY })
    }

    /// When a look is due, puts back a claim that has been deleted, or takes hold of the one that the daemon has put back.
    pub fn keep(&mut self) {
        if Instant::now() < self.check_at {
            return;
        }
        self.check_at = Instant::now() + CHECK_EVERY;
        if is_at(&self.file, &self.path) {
            return;
        }
        let mut contents = vec![0; LARGEST_CLAIM as usize];
        let length = self.file.read_at(&mut contents, 0).unwrap_or(0);
        let folder = self.path.parent().and_then(|folder| Folder::open(folder).ok());
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        match folder.map(|folder| folder.create(&name, &contents[..length])) {
            Some(Ok(file)) => self.file = file,
            _ if let Some(held) = Self::take(&self.path, self.shim) => *self = held,
            _ => {}
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::symlink_metadata(path)) {
        (Ok(held), Ok(named)) => held.ino() == named.ino() && held.nlink() > 0,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::inventory::DeviceKey;
    use gpuyard_core::units::Bytes;

    use super::*;

    fn tokens(folder: &Folder) -> Vec<String> {
        folder.read(|_| false, &mut BTreeMap::new()).into_iter().map(|tenant| tenant.token).collect()
    }

    #[test]
    fn a_claim_lasts_as_long_as_either_holder() {
        let parent = tempfile::tempdir().unwrap();
        let folder = Folder::open(&parent.path().join("claims")).unwrap();
        let booking = Booking {
            device: DeviceKey("GPU-1".into()),
            bytes: Bytes::gib(1),
            whole: false,
            baseline: Bytes::ZERO,
        };
        let published =
            folder.publish("a", JobId(1), "train", &[booking], &Whereabouts::default(), None).unwrap();
        let path = published.path.clone();
        let held = Held::take(&path, ProcessId::current().unwrap());
        drop(published);
        assert_eq!(tokens(&folder), ["a"]);
        drop(held);
        assert!(tokens(&folder).is_empty() && !path.exists());
    }

    #[test]
    fn files_that_are_not_claims_are_passed_over() {
        let parent = tempfile::tempdir().unwrap();
        let path = |name: &str| parent.path().join(name);
        let folder = Folder::open(parent.path()).unwrap();
        let _good = folder.publish("good", JobId(1), "train", &[], &Whereabouts::default(), None).unwrap();
        fs::write(path("binary.claim"), [0xff; 100]).unwrap();
        fs::write(path("nested.claim"), "[".repeat(1 << 20)).unwrap();
        fs::create_dir(path("folder.claim")).unwrap();
        std::os::unix::fs::symlink(path("good.claim"), path("link.claim")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path("pipe.claim"), Mode::RWXU).unwrap();
        assert_eq!(tokens(&folder), ["good"]);
    }
}
