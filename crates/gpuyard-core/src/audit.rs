//! The system service's record of who did what. `--json` prints it, so users' programs rely on it.

use serde::{Deserialize, Serialize};

use crate::units::Millis;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    pub id: u64,
    pub time_ms: Millis,
    /// `None`, like the user, for what the service did by itself.
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub action: String,
    pub detail: String,
    /// Why it was refused, if it was.
    pub refusal: Option<String>,
}
