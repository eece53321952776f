//! A running job's progress, its throttle, and the order to stop.

use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Storage;
use dovetail_storage::jobs::{JobId, Progress};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::compute::{Pace, Throttle};

pub(crate) struct Tracker<'a> {
    pub storage: &'a Storage,
    stop: &'a CancellationToken,
    pub id: JobId,
    /// The process's runtime, for connections.
    #[cfg_attr(not(feature = "ballista"), expect(dead_code))]
    pub runtime: Handle,
    progress: Mutex<Progress>,
    throttle: Throttle,
}

impl<'a> Tracker<'a> {
    pub fn new(storage: &'a Storage, stop: &'a CancellationToken, id: JobId, runtime: Handle) -> Self {
        Self { storage, stop, id, runtime, progress: Mutex::default(), throttle: Throttle::default() }
    }

    pub fn throttle(&self, events_per_second: Option<u64>) {
        self.throttle.limit(events_per_second);
    }

    #[cfg(feature = "ballista")]
    pub fn events_per_second(&self) -> Option<u64> {
        self.throttle.events_per_second()
    }

    /// Adds to the work to be done.
    pub fn expect(&self, units: u64) {
        self.report(|progress| progress.total += units);
    }

    /// Counts work as done, and waits if it came too fast. Fails if the job must stop.
    pub fn advance(&self, units: u64) -> Result<()> {
        self.throttle.pay(units, || self.check())?;
        self.count(units);
        Ok(())
    }

    /// Counts work that has kept to the throttle elsewhere.
    pub fn count(&self, units: u64) {
        self.report(|progress| progress.done = progress.total.min(progress.done + units));
    }

    fn check(&self) -> Result<()> {
        if self.stop.is_cancelled() {
            return Err(Error::unavailable("the server is stopping"));
        }
        if self.storage.jobs.get(&self.id).is_some_and(|job| job.cancelled) {
            return Err(Error::conflict("the job was cancelled"));
        }
        Ok(())
    }

    fn report(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress.lock();
        change(&mut progress);
        self.storage.jobs.report(&self.id, *progress);
    }
}

impl Pace for Tracker<'_> {
    fn expect(&self, events: u64) {
        Tracker::expect(self, events);
    }

    fn advance(&self, events: u64) -> Result<()> {
        Tracker::advance(self, events)
    }
}
