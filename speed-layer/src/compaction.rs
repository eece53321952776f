//! Merging the large tiers of deltas beside the updates, one at a time.

use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Priority;
use dovetail_query::update::isolated;
use dovetail_shared_logic::state::Run;
use dovetail_shared_logic::{Position, Result};
use dovetail_storage::deltas::Compaction;
use dovetail_storage::snapshot::Snapshot;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::{apart, spill};

/// After this long without events, deltas are merged further than updates need, for the sake of queries.
const QUIET: Duration = Duration::from_millis(50);

pub struct Compactions {
    /// While the deltas hold less than this, merging can give way to updates and queries.
    urgent_bytes: usize,
    running: Option<JoinHandle<Merged>>,
    /// The position of the last snapshot, and when it was reached.
    reached: Option<(Position, Instant)>,
}

pub struct Merged {
    compaction: Compaction,
    output: Result<Arc<dyn Run>>,
}

impl Compactions {
    pub fn new(memory_bytes: usize) -> Self {
        Self { urgent_bytes: memory_bytes / 4, running: None, reached: None }
    }

    /// Starts on the tier with the most runs, unless a merge is under way.
    pub fn start(&mut self, snapshot: &Snapshot, runtime: &Handle) {
        if self.reached.as_ref().is_none_or(|(position, _)| *position != snapshot.position) {
            self.reached = Some((snapshot.position.clone(), Instant::now()));
        }
        if self.running.is_none() {
            let priority = || Priority::low_unless(spill::held(snapshot.views.values()) >= self.urgent_bytes);
            self.running = Compaction::due(snapshot).map(|compaction| spawn(compaction, priority(), runtime));
        }
    }

    /// Waits for the merge under way. If there is none, one may start on `current` once it is quiet.
    pub async fn next(&mut self, current: Option<&Snapshot>) -> Merged {
        if let (None, Some((_, since)), Some(current)) = (&self.running, &self.reached, current) {
            tokio::time::sleep_until(*since + QUIET).await;
            self.running = Compaction::idle(current)
                .map(|compaction| spawn(compaction, Priority::Low, &Handle::current()));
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

fn spawn(compaction: Compaction, priority: Priority, runtime: &Handle) -> JoinHandle<Merged> {
    let merge = move || Merged { output: isolated(|| compaction.merge()), compaction };
    runtime.spawn_blocking(move || apart("merge", priority, Some(1), merge))
}

impl Merged {
    pub fn apply(self, snapshot: &mut Snapshot) {
        self.compaction.apply(self.output, snapshot);
    }
}
