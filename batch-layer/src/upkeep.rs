//! Drives the batch layer's standing chores: archiving, compaction, clean-up and the schedule.
//!
//! Each has a loop of its own, so that a slow or failing one holds up no other. A step with nothing to do
//! looks only at memory, but for clean-up on a shared store.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Storage;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::archive::Archiver;
use crate::cleanup::Cleaner;
use crate::compact::compact;
use crate::schedule::{Schedule, Scheduler};

const PAUSE: Duration = Duration::from_secs(1);
/// On a shared store, each pass of clean-up asks what the other processes hold.
const SHARED_CLEANUP_PAUSE: Duration = Duration::from_secs(3);
const COMPACTION_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// Returns once `stop` is cancelled and the steps under way have ended.
pub(crate) async fn run(
    storage: Storage,
    archiver: Arc<Archiver>,
    schedule: Schedule,
    grace: Duration,
    stop: CancellationToken,
) {
    let mut cleaner = Cleaner::new(storage.clone(), grace);
    let cleanup_pause = if storage.peers.is_some() { SHARED_CLEANUP_PAUSE } else { PAUSE };
    let mut scheduler = Scheduler::new(storage.clone(), schedule);
    let (stop_compacting, rival) = (stop.clone(), archiver.clone());
    let unless_busy = |pause| move |busy| if busy { Duration::ZERO } else { pause };
    tokio::join!(
        repeat("archiving", &stop, move || archiver.tick().map(unless_busy(PAUSE))),
        repeat("compaction", &stop, move || compact(&storage, &rival, &stop_compacting)
            .map(unless_busy(COMPACTION_PAUSE))),
        repeat("clean-up", &stop, move || cleaner.pass().map(|()| cleanup_pause)),
        // Never a long sleep: the wall clock may jump, and a run may fail.
        repeat("scheduling", &stop, move || Ok(scheduler
            .tick(Utc::now())?
            .map_or(PAUSE, |wait| wait.min(PAUSE)))),
    );
}

/// Runs `step` on a blocking thread, again and again, with the pause that it returns between.
async fn repeat(
    chore: &str,
    stop: &CancellationToken,
    step: impl FnMut() -> Result<Duration> + Send + 'static,
) {
    let step = Arc::new(Mutex::new(step));
    let mut backoff = PAUSE;
    while !stop.is_cancelled() {
        let step = step.clone();
        let outcome = tokio::task::spawn_blocking(move || step.lock()()).await;
        let pause = match outcome.unwrap_or_else(|panic| Err(Error::internal(panic.to_string()))) {
            Ok(pause) => {
                backoff = PAUSE;
                pause
            }
            Err(error) => {
                backoff = (backoff * 2).min(LONGEST_BACKOFF);
                tracing::error!("{chore} failed, and will be tried again in {backoff:?}: {error}");
                backoff
            }
        };
        stop.run_until_cancelled(tokio::time::sleep(pause)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{Fixture, STREAM};

    #[tokio::test]
    async fn the_chores_run_until_stopped() {
        let fixture = Fixture::new();
        (0..8).for_each(|n| fixture.send_and_archive(n..n + 1));
        let (storage, stop) = (&fixture.storage, CancellationToken::new());
        let (mut manifests, mut jobs) = (storage.manifests.subscribe(), storage.jobs.subscribe());
        let archiver = Arc::new(Archiver::new(storage.clone()));
        let schedule = Schedule::parse("* * * * * *", "UTC").unwrap();
        let upkeep = tokio::spawn(run(storage.clone(), archiver, schedule, Duration::ZERO, stop.clone()));

        manifests.wait_for(|manifest| manifest.files(STREAM).count() == 1).await.unwrap();
        jobs.changed().await.unwrap();
        stop.cancel();
        upkeep.await.unwrap();
        assert_eq!((fixture.archived("n"), storage.jobs.list().len()), ((0..8).collect(), 1));
    }
}
