//! The speed layer without its threads and its timers, so that a simulation decides what happens when.

use std::cell::RefCell;
use std::time::Duration;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::Slots;
use dovetail_storage::Storage;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::Options;
use crate::board::Board;
use crate::catch_up::Updater;
use crate::drift::{self, Landing};
use crate::job::Job;

pub struct SpeedSteps {
    board: RefCell<Board>,
    updater: Updater,
    landed: mpsc::UnboundedReceiver<Landing>,
}

impl SpeedSteps {
    pub fn new(storage: Storage, options: Options) -> Self {
        let (landings, landed) = mpsc::unbounded_channel();
        let board = RefCell::new(Board::new(storage.clone(), &options, Slots::ALL, landings));
        let updater = Updater { storage, stop: CancellationToken::new(), drop_grace: Duration::MAX };
        Self { board, updater, landed }
    }

    /// Runs the jobs that are due, which brings the snapshot to the end of the log. Shadows are built last, so the
    /// jobs that level them stay under way until the next turn.
    pub fn turn(&mut self) -> Result<()> {
        let board = self.board.get_mut();
        board.retry = board.retry.map(|_| Instant::now());
        board.review();
        board.look();
        let mut builds = Vec::new();
        while let Some(job) = self.board.get_mut().next_job() {
            if matches!(job, Job::Build(_)) { builds.push(job) } else { self.run(job) }
        }
        builds.into_iter().for_each(|job| self.run(job));
        let storage = &self.updater.storage;
        while let Ok(landing) = self.landed.try_recv() {
            drift::record(storage, landing.manifest(), Some(&landing))?;
        }
        drift::record(storage, &self.board.get_mut().served.manifest, None)
    }

    fn run(&self, job: Job) {
        let commit = |outcome| self.board.borrow_mut().commit(outcome);
        job.run(&self.updater, &commit).into_iter().for_each(commit);
    }
}
