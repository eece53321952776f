//! How a computation reports its progress, keeps to a rate and learns that it must stop.

use std::time::{Duration, Instant};

use dovetail_shared_logic::Result;
use parking_lot::Mutex;

/// How soon throttled work notices that it must stop.
const NAP: Duration = Duration::from_millis(50);

pub(crate) trait Pace: Sync {
    /// Adds to the events to be read.
    fn expect(&self, events: u64);

    /// Counts events as read, and waits if they came too fast. Fails if the work must stop.
    fn advance(&self, events: u64) -> Result<()>;
}

/// The limit in events a second, and the time at which the events so far are paid for.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<Option<(u64, Instant)>>);

impl Throttle {
    pub fn limit(&self, events_per_second: Option<u64>) {
        *self.0.lock() = events_per_second.map(|rate| (rate.max(1), Instant::now()));
    }

    #[cfg(feature = "ballista")]
    pub fn events_per_second(&self) -> Option<u64> {
        self.0.lock().map(|(rate, _)| rate)
    }

    /// Waits until `events` are paid for, or until `check` fails. It checks at least once.
    pub fn pay(&self, events: u64, check: impl Fn() -> Result<()>) -> Result<()> {
        let due = self.0.lock().as_mut().map(|(rate, due)| {
            *due += Duration::from_secs_f64(events as f64 / *rate as f64);
            *due
        });
        loop {
            check()?;
            match due.and_then(|due| due.checked_duration_since(Instant::now())) {
                Some(wait) => std::thread::sleep(wait.min(NAP)),
                None => return Ok(()),
            }
        }
    }
}
