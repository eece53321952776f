//! The batch layer without its timers and with one thread, so that a simulation decides what happens when.

use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Engine;
use dovetail_shared_logic::Result;
use dovetail_storage::Storage;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::archive::Archiver;
use crate::cleanup::Cleaner;
use crate::compact::compact;
use crate::jobs::Worker;

pub struct BatchSteps {
    worker: Worker,
    cleaner: Cleaner,
    runtime: Handle,
}

impl BatchSteps {
    pub fn new(storage: Storage, engine: Arc<Engine>, memory_bytes: usize, runtime: Handle) -> Self {
        let worker = Worker {
            archiver: Arc::new(Archiver::with_threads(storage.clone(), 1)),
            storage: storage.clone(),
            engine,
            memory_bytes,
            threads: Some(1),
            cluster: None,
            stop: CancellationToken::new(),
        };
        Self { worker, cleaner: Cleaner::new(storage, Duration::ZERO), runtime }
    }

    /// Archives the whole log.
    pub fn archive(&self) -> Result<()> {
        self.worker.archiver.archive(&self.worker.storage.log.acknowledged()?).map(drop)
    }

    /// Makes one merge of master files if any is due, and says whether one was.
    pub fn compact(&self) -> Result<bool> {
        compact(&self.worker.storage, &self.worker.archiver, &self.worker.stop)
    }

    /// Makes one pass, with no grace period.
    pub fn clean_up(&mut self) -> Result<()> {
        self.cleaner.pass()
    }

    /// Does the oldest queued job, and says whether there was one.
    pub fn do_job(&self) -> Result<bool> {
        self.worker.take_one(|_| true, self.runtime.clone())
    }
}
