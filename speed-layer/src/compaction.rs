//! Merging the large tiers of deltas beside the updates, one at a time.

use std::sync::Arc;
use std::time::Duration;

use dovetail_shared_logic::state::Run;
use dovetail_shared_logic::{Position, Result};
use dovetail_storage::deltas::{Compaction, Snapshot};
use dovetail_tables::update::isolated;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::Instant;

/// After this long without events, deltas are merged further than updates need, for the sake of queries.
const QUIET: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Compactions {
    running: Option<JoinHandle<Merged>>,
    /// The position of the last snapshot, and when it was reached.
    reached: Option<(Position, Instant)>,
}

pub struct Merged {
    compaction: Compaction,
    output: Result<Arc<dyn Run>>,
}

impl Compactions {
    /// Starts on the tier with the most runs, unless a merge is under way.
    pub fn start(&mut self, snapshot: &Snapshot, runtime: &Handle) {
        if self.reached.as_ref().is_none_or(|(position, _)| *position != snapshot.position) {
            self.reached = Some((snapshot.position.clone(), Instant::now()));
        }
        if self.running.is_none() {
            self.running = Compaction::due(snapshot).map(|compaction| spawn(compaction, runtime));
        }
    }

    /// Waits for the merge under way. If there is none, one may start on `current` once it is quiet.
    pub async fn next(&mut self, current: Option<&Snapshot>) -> Merged {
        if let (None, Some((_, since)), Some(current)) = (&self.running, &self.reached, current) {
            tokio::time::sleep_until(*since + QUIET).await;
            self.running = Compaction::idle(current).map(|compaction| spawn(compaction, &Handle::current()));
        }
        if let Some(running) = &mut self.running
            && let Ok(merged) = running.await
        {
            self.running = None;
            return merged;
        }
        self.running = None;
        std::future::pending().await
    }
}

fn spawn(compaction: Compaction, runtime: &Handle) -> JoinHandle<Merged> {
    runtime.spawn_blocking(move || Merged { output: isolated(|| compaction.merge()), compaction })
}

impl Merged {
    pub fn apply(self, snapshot: &mut Snapshot) {
        self.compaction.apply(self.output, snapshot);
    }
}
