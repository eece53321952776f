//! The delta store, through which the speed layer hands snapshots to serving.
//!
//! A subscriber sees only snapshots that were published, though not every one, and never moves back in
//! position or in manifest number. Every backend passes the suite in `conformance.rs`.

mod compaction;
#[cfg(test)]
mod conformance;
#[cfg(feature = "redis")]
mod redis;

use std::sync::Arc;

pub use compaction::{Compaction, INLINE_COMPACTION_BYTES};
use tokio::sync::watch;

#[cfg(feature = "redis")]
pub use self::redis::RedisDeltas;
use crate::snapshot::Snapshot;

pub trait DeltaStore: Send + Sync {
    /// Shows `snapshot` to this process at once, and to others as soon as it can. It never waits.
    fn publish(&self, snapshot: Arc<Snapshot>);

    /// The newest snapshot. There is none until a speed layer has started, or for a replica, has recovered.
    fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>>;

    /// Whether the work that one speed layer does for all is another's. A leader that is cut off goes on doing
    /// it, beside its successor.
    fn is_standby(&self) -> bool {
        false
    }

    /// Whether this process is sure that no other leads.
    fn holds_lease(&self) -> bool {
        true
    }

    /// Lets a standby take over without waiting for the lease to lapse.
    fn resign(&self) {}

    /// The backend's name, for status reports.
    fn name(&self) -> &'static str;
}

/// Deltas in the memory of the one process that runs both layers.
#[derive(Default)]
pub struct MemoryDeltas(watch::Sender<Option<Arc<Snapshot>>>);

impl DeltaStore for MemoryDeltas {
    fn publish(&self, snapshot: Arc<Snapshot>) {
        self.0.send_replace(Some(snapshot));
    }

    fn subscribe(&self) -> watch::Receiver<Option<Arc<Snapshot>>> {
        self.0.subscribe()
    }

    fn name(&self) -> &'static str {
        "embedded"
    }
}
