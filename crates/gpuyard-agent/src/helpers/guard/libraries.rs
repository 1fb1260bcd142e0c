//! Finding a library as the loader would for a job, without loading it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const CACHE: &str = "/etc/ld.so.cache";
const CACHE_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const CACHE_HEADER: usize = 48;
const CACHE_ENTRY: usize = 24;

/// `folders` are those of the job's `LD_LIBRARY_PATH`.
pub fn find(name: &str, folders: &[PathBuf]) -> Option<PathBuf> {
    let on_path = folders.iter().map(|folder| folder.join(name)).find(|path| is_for_this_machine(path));
    let cached = || in_cache(&fs::read(CACHE).ok()?, name).into_iter().find(|path| is_for_this_machine(path));
    std::path::absolute(on_path.or_else(cached)?).ok()
}

/// The loader passes over a 32-bit library of the same name.
fn is_for_this_machine(library: &Path) -> bool {
    gpuyard_probe::read_up_to(library, 5).is_ok_and(|start| start == b"\x7fELF\x02")
}

/// In the loader's order of preference. An entry has the offsets of its name and its path, from the header's start.
fn in_cache(cache: &[u8], name: &str) -> Vec<PathBuf> {
    // Before glibc 2.32 a table in an older format comes first.
    let cache = memchr::memmem::find(cache, CACHE_MAGIC).map_or(&[][..], |start| &cache[start..]);
    let number = |at: usize| Some(u32::from_ne_bytes(cache.get(at..at + 4)?.try_into().ok()?) as usize);
    let text = |at: usize| cache.get(number(at)?..)?.split(|byte| *byte == 0).next();
    let entries = (0..number(CACHE_MAGIC.len()).unwrap_or(0)).map(|index| CACHE_HEADER + index * CACHE_ENTRY);
    let named =
        entries.map_while(|at| text(at + 4).zip(text(at + 8))).filter(|(key, _)| *key == name.as_bytes());
    named.map(|(_, path)| OsStr::from_bytes(path).into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_c_library_is_found_where_the_loader_found_it_unless_the_path_has_one() {
        let found = fs::canonicalize(find("libc.so.6", &[]).unwrap()).unwrap();
        assert!(
            fs::read_to_string("/proc/self/maps").unwrap().contains(found.to_str().unwrap()),
            "{found:?}"
        );
        assert_eq!(find("libnone.so.1", &[]), None);

        let folders = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        let [narrow, wide] = folders.each_ref().map(|folder| folder.path().to_owned());
        fs::write(narrow.join("libc.so.6"), b"\x7fELF\x01").unwrap();
        fs::write(wide.join("libc.so.6"), b"\x7fELF\x02").unwrap();
        assert_eq!(find("libc.so.6", &[narrow, wide.clone()]), Some(wide.join("libc.so.6")));
    }
}
