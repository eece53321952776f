//! Merging the large tiers of deltas beside the updates, one at a time.

use std::sync::Arc;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::state::Run;
use dovetail_storage::deltas::{Compaction, Snapshot};
use dovetail_tables::update::isolated;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

#[derive(Default)]
pub struct Compactions {
    running: Option<JoinHandle<Merged>>,
}

pub struct Merged {
    compaction: Compaction,
    output: Result<Arc<dyn Run>>,
}

impl Compactions {
    /// Starts on the tier with the most runs, unless a merge is under way.
    pub fn start(&mut self, snapshot: &Snapshot, runtime: &Handle) {
        if self.running.is_none()
            && let Some(compaction) = Compaction::due(snapshot)
        {
            let merge = move || Merged { output: isolated(|| compaction.merge()), compaction };
            self.running = Some(runtime.spawn_blocking(merge));
        }
    }

    /// Waits for the merge under way, or for ever if there is none.
    pub async fn next(&mut self) -> Merged {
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

impl Merged {
    pub fn apply(self, snapshot: &mut Snapshot) {
        self.compaction.apply(self.output, snapshot);
    }
}
