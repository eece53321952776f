//! The batch layer: it archives the log into the master dataset, and computes views from that alone.
//!
//! Its standing chores are archiving, compaction, clean-up and the schedule. Everything else is a job: a run,
//! a backfill, a load or an erasure. A job writes to fresh paths and lands in one manifest commit. It never
//! waits for the speed layer.

mod archive;
mod cleanup;
pub mod cluster;
mod compact;
mod compute;
#[cfg(test)]
mod fixture;
mod jobs;
mod purge;
mod schedule;
mod standby;
#[cfg(feature = "simulation")]
mod steps;
mod tracker;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use archive::Archiver;
use dovetail_query::Engine;
use dovetail_storage::Storage;
use dovetail_storage::jobs::{Job, Task};
use jobs::Worker;
pub use schedule::Schedule;
#[cfg(feature = "simulation")]
pub use steps::BatchSteps;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

/// Backfills may be throttled, so they run beside each other and beside the other jobs.
const BACKFILL_WORKERS: usize = 3;

#[derive(Clone)]
pub struct Options {
    pub schedule: Schedule,
    /// Past this much state in memory, a job spills to files.
    pub memory_bytes: usize,
    /// How long the files of a superseded manifest are kept.
    pub cleanup_grace: Duration,
    /// Where views are computed, if not in this process.
    pub cluster: Option<cluster::Cluster>,
}

pub struct BatchLayer;

impl BatchLayer {
    /// Runs until `stop`. A job that is under way then starts again at the next start.
    pub fn start(
        storage: Storage,
        engine: Arc<Engine>,
        options: Options,
        stop: CancellationToken,
    ) -> JoinHandle<()> {
        let Some(peers) = &storage.peers else { return Self::work(storage, engine, options, stop) };
        tokio::spawn(standby::take_turns(peers.runs_batch(), stop, move |turn| {
            Self::work(storage.clone(), engine.clone(), options.clone(), turn)
        }))
    }

    fn work(
        storage: Storage,
        engine: Arc<Engine>,
        options: Options,
        stop: CancellationToken,
    ) -> JoinHandle<()> {
        let archiver = Arc::new(Archiver::new(storage.clone()));
        let worker = Worker {
            storage: storage.clone(),
            engine,
            archiver: archiver.clone(),
            memory_bytes: options.memory_bytes,
            threads: None,
            cluster: options.cluster.clone(),
            stop: stop.clone(),
        };
        tokio::spawn(async move {
            let is_backfill = |job: &Job| matches!(job.task, Task::Backfill(_));
            let backfiller = Worker { memory_bytes: options.memory_bytes / 2, ..worker.clone() };
            tokio::join!(
                upkeep::run(storage, archiver, options.schedule, options.cleanup_grace, stop),
                // One worker takes runs, loads and erasures, so that these never overlap.
                worker.run(move |job| !is_backfill(job)),
                futures::future::join_all((0..BACKFILL_WORKERS).map(|_| backfiller.run(is_backfill))),
            );
        })
    }
}
