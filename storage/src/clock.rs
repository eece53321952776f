//! The arrival clock. Arrival time breaks ties between events, so it must never repeat or run backwards,
//! whatever the wall clock does. The log and the manifest store its readings, and raise it on opening.

use std::sync::atomic::{AtomicI64, Ordering};

use chrono::Utc;

#[derive(Debug, Default)]
pub struct Clock(AtomicI64);

impl Clock {
    /// Microseconds since 1970, later than every earlier reading.
    pub fn now(&self) -> i64 {
        self.raise(Utc::now().timestamp_micros() - 1);
        self.0.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The latest reading. It does not look at the wall clock, so a host whose time is wrong passes that on to
    /// others only if it has dated events by it.
    pub fn last(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Makes every later reading exceed `time`.
    pub fn raise(&self, time: i64) {
        self.0.fetch_max(time, Ordering::Relaxed);
    }
}
