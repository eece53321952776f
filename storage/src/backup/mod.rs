//! Backups: one stream of bytes that holds a server's data at one position.
//!
//! [`Backup::take`] fixes the position, and leases what belongs to it. Writing may then take any time, while
//! events arrive, runs land and clean-up goes on. [`restore`] makes a data folder of it, and [`check`] only
//! reads it through.

mod format;
mod restore;
mod take;

use chrono::{DateTime, Utc};
use dovetail_shared_logic::Position;
pub(crate) use restore::check_finished;
pub use restore::{check, restore};
use serde::{Deserialize, Serialize};
pub use take::Backup;

/// The folder of saved dashboards, which are the only documents that no manifest or job accounts for.
pub const DASHBOARDS: &str = "dashboards";

/// What a backup says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub taken_at: DateTime<Utc>,
    pub manifest: u64,
    /// The end of its log, and of the loads in its manifest.
    pub position: Position,
}
