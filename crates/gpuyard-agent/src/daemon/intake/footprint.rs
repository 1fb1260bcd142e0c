//! What a submission takes of the database.

use gpuyard_api::lines;
use gpuyard_api::protocol::Submission;
use gpuyard_core::job::Dependencies;
use gpuyard_core::raw::Raw;
use gpuyard_core::units::Bytes;

/// A job's record, apart from what its user wrote.
const RECORD: usize = 1024;

#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// The mean of its jobs, without what they share.
    pub each: Bytes,
    /// The most that all of it can take.
    pub total: Bytes,
}

impl Footprint {
    pub fn of(submission: &Submission, dependencies: Option<&Dependencies>) -> Self {
        let Submission { request, options, command, mode, more, .. } = submission;
        let each = lines::encode(&(request, options, &command.cwd)).len() + RECORD;
        let words = command.argv.iter().chain(more.iter().flat_map(|point| point.1.iter().chain(&point.2)));
        // JSON can take six bytes for one.
        let word_size = |word: &Raw| {
            if word.as_os_str().as_encoded_bytes().iter().all(|byte| (b' '..=b'~').contains(byte)) {
                word.as_os_str().len() + 3
            } else {
                lines::encode(word).len()
            }
        };
        let count = more.len() + 1;
        let each = each + words.map(word_size).sum::<usize>().div_ceil(count);
        let shared = lines::encode(&(mode, dependencies)).len();
        Self { each: Bytes(each as u64), total: Bytes((each * count + shared) as u64) }
    }
}
