//! [`Labels`], and writing them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use gpuyard_core::labels::{Draft, legal};
use serde::{Deserialize, Serialize};

use super::{LabelError, Labeler};

/// Node Feature Discovery passes over hidden files.
const DRAFT_PREFIX: &str = ".gpuyard-labels-";
/// No writer that is still alive takes this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// Keys and values, sorted by key. It reads as a map, and is serialised and compared as one.
#[derive(Debug, Clone, Default, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Labels {
    map: BTreeMap<String, String>,
    #[serde(skip)]
    warnings: Vec<String>,
}

impl Labels {
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn of(draft: Draft) -> Self {
        Self { map: draft.labels, warnings: draft.warnings }
    }

    pub(super) fn overlay(&mut self, other: Self) {
        self.map.extend(other.map);
        self.warnings.extend(other.warnings);
    }

    /// Gives the value that the key had.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<String>) -> Option<String> {
        self.map.insert(key.into(), value.into())
    }

    pub fn remove(&mut self, key: &str) -> Option<String> {
        self.map.remove(key)
    }

    /// What a person should know about them, such as that a GPU was left out or a name was shortened.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn lines(&self) -> Result<String, LabelError> {
        let line = |(key, value): (&String, &String)| match legal::is_key(key) && legal::is_value(value) {
            true => Ok(format!("{key}={value}\n")),
            false => Err(LabelError::Illegal { key: key.clone(), value: value.clone() }),
        };
        self.map.iter().map(line).collect()
    }

    /// Writes a `key=value` line for each, and gives the number of bytes.
    ///
    /// # Errors
    /// When the writer fails. Also, with nothing written, when Kubernetes would refuse a label.
    pub fn write_to(&self, mut writer: impl Write) -> Result<usize, LabelError> {
        let lines = self.lines()?;
        writer.write_all(lines.as_bytes()).and_then(|()| writer.flush()).map_err(LabelError::Write)?;
        Ok(lines.len())
    }

    /// Replaces the file with those lines, readable by all. A reader sees the old file or the new one, whatever happens.
    ///
    /// # Errors
    /// As for [`Labels::write_to`], and when the folder doesn't exist. The old file is then untouched.
    pub fn write_to_file(&self, path: impl AsRef<Path>) -> Result<(), LabelError> {
        replace(path.as_ref(), &self.lines()?)
            .map_err(|source| LabelError::File { path: path.as_ref().to_owned(), source })
    }
}

fn replace(path: &Path, contents: &str) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Root could replace /dev/null or /dev/stdout, for everybody.
    if folder == Path::new("/dev") || fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it isn't an ordinary file"));
    }
    if !folder.is_dir() {
        return Err(io::Error::new(
            io::ErrorKind::NotFound,
            "its folder doesn't exist; create or mount that first",
        ));
    }
    remove_abandoned_drafts(folder);
    let create = |path: &Path| fs::File::create_new(path);
    let mut draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).make_in(folder, create)?;
    let file = draft.as_file_mut();
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(contents.as_bytes())?;
    file.sync_all()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

/// A writer that is killed leaves one.
fn remove_abandoned_drafts(folder: &Path) {
    let age = |entry: &fs::DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes())
            && age(&entry) > Some(ABANDONED_AFTER)
        {
            _ = fs::remove_file(entry.path());
        }
    }
}

impl Labeler for Labels {
    fn labels(&self) -> Result<Labels, LabelError> {
        Ok(self.clone())
    }
}

impl PartialEq for Labels {
    fn eq(&self, other: &Self) -> bool {
        self.map == other.map
    }
}

impl Deref for Labels {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<K: Into<String>, V: Into<String>> Extend<(K, V)> for Labels {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, pairs: I) {
        self.map.extend(pairs.into_iter().map(|(key, value)| (key.into(), value.into())));
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut labels = Self::new();
        labels.extend(pairs);
        labels
    }
}

impl<K: Into<String>, V: Into<String>, const N: usize> From<[(K, V); N]> for Labels {
    fn from(pairs: [(K, V); N]) -> Self {
        pairs.into_iter().collect()
    }
}

impl IntoIterator for Labels {
    type Item = (String, String);
    type IntoIter = std::collections::btree_map::IntoIter<String, String>;

    fn into_iter(self) -> Self::IntoIter {
        self.map.into_iter()
    }
}

impl<'a> IntoIterator for &'a Labels {
    type Item = (&'a String, &'a String);
    type IntoIter = std::collections::btree_map::Iter<'a, String, String>;

    fn into_iter(self) -> Self::IntoIter {
        self.map.iter()
    }
}
