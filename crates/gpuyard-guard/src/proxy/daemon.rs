//! Asking the daemon for more. Its answer is in the ledger, so the reply only says when to look.

use std::ffi::OsStr;
use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::ledger::{Ledger, text_of};

/// Longer than the daemon waits for room.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const O_PATH: i32 = 0o10_000_000;

/// A line of the daemon's local API.
pub fn request(token: &str, gpu: usize, bytes: u64) -> String {
    format!(r#"{{"version":7,"request":{{"grow":{{"token":"{token}","gpu":{gpu},"bytes":{bytes}}}}}}}"#)
        + "\n"
}

pub(crate) fn ask_for(ledger: &Ledger, gpu: usize, bytes: u64) -> io::Result<()> {
    // A socket's address has no room for a long path.
    let path = Path::new(OsStr::from_bytes(text_of(&ledger.socket)));
    let socket = OpenOptions::new().read(true).custom_flags(O_PATH).open(path)?;
    let mut daemon = UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))?;
    daemon.set_read_timeout(Some(ANSWER_WITHIN))?;
    daemon.write_all(request(&String::from_utf8_lossy(text_of(&ledger.token)), gpu, bytes).as_bytes())?;
    for line in BufReader::new(daemon).lines() {
        if !line?.contains(r#"{"notice":"#) {
            return Ok(());
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}
