//! What tells one command from another. Digests stand for the words, which are private and can be long.

use std::os::unix::ffi::OsStrExt;

use crate::raw::Raw;

/// Words beyond this count as one.
const MOST_WORDS: usize = 128;

#[derive(Debug, Clone, Default)]
pub struct Signature {
    /// For the folder, the number of GPUs and the whole command.
    pub command: u64,
    /// For the folder, the number of GPUs and the number of words.
    shape: u64,
    pub words: Vec<u32>,
}

/// It is stored, so it must never change.
fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let bytes = parts.into_iter().flat_map(|part| part.iter().chain(&[0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}

impl Signature {
    pub fn of(folder: &Raw, argv: &[Raw], gpus: u32) -> Self {
        let arguments = argv.iter().map(|word| word.as_os_str().as_bytes());
        // A shell's line is one argument, with all the job's settings inside it.
        let mut words = arguments.clone().flat_map(|word| word.split(u8::is_ascii_whitespace));
        let short = |hash: u64| (hash ^ (hash >> 32)) as u32;
        let mut digests: Vec<u32> =
            words.by_ref().take(MOST_WORDS).map(|word| short(digest([word]))).collect();
        if digests.len() == MOST_WORDS {
            digests.push(short(digest(words)));
        }
        let gpus = gpus.to_le_bytes();
        let place = [folder.as_os_str().as_bytes(), &gpus];
        Self {
            command: digest(place.into_iter().chain(arguments)),
            shape: digest(place.into_iter().chain([&digests.len().to_le_bytes()[..]])),
            words: digests,
        }
    }

    /// Jobs learn from the others of their group, or without one from those with the same command.
    pub fn family(&self, group: Option<&str>) -> u64 {
        group.map_or(self.command, |group| digest([&self.shape.to_le_bytes(), group.as_bytes()]))
    }
}
