//! The delta store, through which the speed layer hands snapshots to serving.
//!
//! A subscriber sees only snapshots that were published, though not every one, and never moves back in
//! position or in manifest number. Every backend passes the suite in `conformance.rs`.

mod compaction;
#[cfg(test)]
mod conformance;
#[cfg(feature = "redis")]
mod pieces;
#[cfg(feature = "redis")]
mod redis;

use std::sync::Arc;

pub use compaction::{Compaction, INLINE_COMPACTION_BYTES};
use dovetail_shared_logic::Result;
use tokio::sync::watch;

#[cfg(feature = "redis")]
pub use self::redis::RedisDeltas;
use crate::jobs::JobId;
use crate::snapshot::Snapshot;

/// One speed worker's share of the deltas.
#[derive(Clone)]
pub struct Piece {
    pub worker: Arc<str>,
    pub snapshot: Arc<Snapshot>,
}

pub trait DeltaStore: Send + Sync {
    /// Passes `snapshot` on as soon as it can, and never waits. A whole one shows in this process at once.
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

    /// Whether this process can pass deltas on, and has met another worker to share the work with.
    fn has_company(&self) -> bool {
        false
    }

    /// Says whether this worker's share was dealt to it. One that has none keeps everything, and only the leader's is
    /// passed on.
    fn note_assignment(&self, _is_assigned: bool) {}

    /// Says whether a process without the serving role needs whole snapshots.
    fn want_whole(&self, _is_wanted: bool) {}

    /// What the newest snapshot is made of, if workers can share the work.
    fn pieces(&self) -> Vec<Piece> {
        Vec::new()
    }

    /// Leaves this worker's pieces from before and after the landing of `run` for the leader, or word that it has none.
    fn hand_in(&self, _run: &JobId, _sides: Option<[&Snapshot; 2]>) -> Result<()> {
        Ok(())
    }

    /// Waits for every worker to have done that, and joins their pieces if none is missing. `own` are this worker's.
    fn gather(&self, _run: &JobId, _own: [&Snapshot; 2]) -> Result<Option<[Snapshot; 2]>> {
        Ok(None)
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
