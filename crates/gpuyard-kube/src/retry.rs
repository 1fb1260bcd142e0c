//! Whether and when to try a request again.

use std::time::{Duration, Instant};

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// An API server that has just started refuses what it will allow once it has loaded its roles and custom resources.
const WARM_UP: Duration = Duration::from_secs(30);

impl Error {
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Answered { code: 408 | 409 | 429 | 500.., .. })
    }
}

#[derive(Default)]
pub struct Backoff {
    failures: u32,
    /// Something other than a refusal has happened, so a refusal may be a restart rather than the set-up.
    has_history: bool,
    refused_since: Option<Instant>,
}

impl Backoff {
    pub fn succeeded(&mut self) {
        *self = Self { has_history: true, ..Self::default() };
    }

    /// How long to wait, or `None` if waiting won't help.
    pub fn failed(&mut self, error: &Error, now: Instant) -> Option<Duration> {
        if error.is_transient() {
            self.has_history = true;
            self.refused_since = None;
        } else if !self.has_history || now - *self.refused_since.get_or_insert(now) > WARM_UP {
            return None;
        }
        let pause = FIRST_PAUSE.saturating_mul(1 << self.failures.min(16)).min(LONGEST_PAUSE);
        self.failures = self.failures.saturating_add(1);
        let asked =
            if let Error::Answered { retry_after, .. } = error { *retry_after } else { Duration::ZERO };
        // A cluster's nodes all lose the server at once, and must not all come back at once.
        Some(pause.mul_f64(0.5 + fastrand::f64() / 2.0).max(asked.min(4 * LONGEST_PAUSE)))
    }
}

/// Why a change wasn't made.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Api(#[from] Error),
    /// It may be possible in a moment.
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Refused(String),
}

/// Repeats `attempt` after conflicts, throttling and the like, for as long as there is `patience`.
pub async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    patience: Duration,
    mut attempt: impl FnMut() -> F,
) -> Result<T, Failure> {
    let (began, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        let failure = match attempt().await {
            Ok(done) => return Ok(done),
            Err(failure) => failure,
        };
        let pause = match &failure {
            Failure::Busy(_) | Failure::Api(Error::Answered { code: 409, .. }) => Some(
                (began.elapsed() / 4)
                    .clamp(Duration::from_millis(20), Duration::from_millis(500))
                    .mul_f64(0.5 + fastrand::f64()),
            ),
            Failure::Api(error) if error.is_transient() => backoff.failed(error, Instant::now()),
            Failure::Api(_) | Failure::Refused(_) => None,
        };
        match pause.filter(|pause| began.elapsed() + *pause < patience) {
            Some(pause) => tokio::time::sleep(pause).await,
            None => return Err(failure),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(code: u16, retry_after: u64) -> Error {
        let retry_after = Duration::from_secs(retry_after);
        Error::Answered { action: String::new(), code, message: String::new(), retry_after }
    }

    #[test]
    fn pauses_double_up_to_a_limit_and_start_again_after_a_success() {
        let (mut backoff, now) = (Backoff::default(), Instant::now());
        for failures in 0..40 {
            let full = (FIRST_PAUSE * 2_u32.pow(failures.min(10))).min(LONGEST_PAUSE);
            assert!((full / 2..=full).contains(&backoff.failed(&answer(503, 0), now).unwrap()));
        }
        backoff.succeeded();
        assert!(backoff.failed(&answer(409, 0), now).unwrap() <= FIRST_PAUSE);
        assert_eq!(backoff.failed(&answer(429, 7), now), Some(Duration::from_secs(7)));
    }

    #[test]
    fn a_refusal_is_final_unless_the_server_may_be_starting() {
        let (mut backoff, now) = (Backoff::default(), Instant::now());
        assert_eq!(backoff.failed(&answer(403, 0), now), None);
        backoff.succeeded();
        assert!(backoff.failed(&answer(403, 0), now).is_some());
        assert_eq!(backoff.failed(&answer(403, 0), now + 2 * WARM_UP), None);
    }
}
