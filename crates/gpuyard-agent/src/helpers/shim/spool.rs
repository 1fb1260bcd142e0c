//! Output on its way to a file whose disk may be full for a while.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use gpuyard_core::units::Bytes;

/// Beyond this, the oldest that waits is lost, since a job's results come last.
const MOST_HELD: usize = 1 << 20;
/// How long a job is kept waiting for space. The daemon needs a moment to make some.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Spool<F> {
    pub file: F,
    held: VecDeque<u8>,
    /// What has been lost since the last mark in the file.
    pub unmarked: Bytes,
    pub lost: Bytes,
    /// Why the file last refused something, and since when it has taken nothing.
    refusal: Option<(io::Error, Instant)>,
    /// The cause of the first loss.
    pub cause: Option<String>,
}

impl<F: Write> Spool<F> {
    pub fn new(file: F) -> Self {
        Self {
            file,
            held: VecDeque::new(),
            unmarked: Bytes::ZERO,
            lost: Bytes::ZERO,
            refusal: None,
            cause: None,
        }
    }

    pub fn write(&mut self, mut output: &[u8]) {
        if self.refusal.is_none()
            && let Err(error) = write_some(&mut self.file, &mut output)
        {
            self.refusal = Some((error, Instant::now()));
        }
        if !output.is_empty() {
            self.held.extend(output);
            self.hold_at_most(MOST_HELD);
        }
    }

    pub fn is_blocked(&self) -> bool {
        self.refusal.is_some()
    }

    pub fn lacks_space(&self) -> bool {
        self.refusal.as_ref().is_some_and(|(error, _)| crate::sys::error::is_lack_of_space(error))
    }

    /// Whether the file may yet take what is held.
    pub fn may_recover(&self) -> bool {
        self.lacks_space() && self.refusal.as_ref().is_some_and(|(_, since)| since.elapsed() < PATIENCE)
    }

    /// Whether the job had better wait than print more.
    pub fn is_nearly_full(&self) -> bool {
        self.held.len() > MOST_HELD / 2 && self.may_recover()
    }

    pub fn retry(&mut self) {
        let Some((_, since)) = self.refusal else { return };
        let before = self.held.len();
        self.refusal = match self.write_held() {
            Ok(()) => None,
            Err(error) if self.held.len() < before => Some((error, Instant::now())),
            Err(error) => Some((error, since)),
        };
    }

    fn write_held(&mut self) -> io::Result<()> {
        if self.unmarked > Bytes::ZERO {
            let cause = self.cause.as_deref().unwrap_or_default();
            self.file.write_all(
                format!("\n[gpuyard: {} of output lost here, because {cause}]\n", self.unmarked).as_bytes(),
            )?;
            self.unmarked = Bytes::ZERO;
        }
        let mut rest = &*self.held.make_contiguous();
        let result = write_some(&mut self.file, &mut rest);
        let left = rest.len();
        self.held.drain(..self.held.len() - left);
        result
    }

    /// Gives up the oldest of what is held.
    pub fn hold_at_most(&mut self, most: usize) {
        let excess = self.held.len().saturating_sub(most);
        let Some((error, _)) = self.refusal.as_ref().filter(|_| excess > 0) else { return };
        self.cause.get_or_insert_with(|| match error.kind() {
            io::ErrorKind::StorageFull => "the disk was full".to_owned(),
            io::ErrorKind::QuotaExceeded => "the disk quota was used up".to_owned(),
            _ => format!("it could not be written: {error}"),
        });
        self.held.drain(..excess);
        self.unmarked += Bytes(excess as u64);
        self.lost += Bytes(excess as u64);
    }
}

/// Leaves in `output` what could not be written.
fn write_some(file: &mut impl Write, output: &mut &[u8]) -> io::Result<()> {
    while !output.is_empty() {
        match file.write(output)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => *output = &output[count..],
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Disk {
        text: Vec<u8>,
        size: usize,
    }

    impl Write for Disk {
        fn write(&mut self, output: &[u8]) -> io::Result<usize> {
            let count = output.len().min(self.size - self.text.len());
            self.text.extend(&output[..count]);
            if count == 0 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(count) }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn what_a_full_disk_refuses_is_written_later_and_any_loss_is_marked() {
        let mut spool = Spool::new(Disk { text: Vec::new(), size: 4 });
        spool.write(b"one two ");
        spool.write(b"three");
        spool.file.size = 13;
        spool.retry();
        assert_eq!((&spool.file.text[..], spool.lost), (&b"one two three"[..], Bytes::ZERO));

        spool.write(&vec![b'.'; MOST_HELD + 1021]);
        spool.write(b"end");
        spool.file.size = usize::MAX;
        spool.retry();
        let text = String::from_utf8(spool.file.text).unwrap();
        assert!(
            text.starts_with(
                "one two three\n[gpuyard: 1K of output lost here, because the disk was full]\n..."
            )
        );
        assert!(text.ends_with("..end") && spool.lost == Bytes(1024) && spool.unmarked == Bytes::ZERO);
    }
}
