//! Keeping clean-up from slowing writes.
//!
//! A sync of the log waits for any deletion that is under way, and a file system that discards freed blocks takes
//! milliseconds for each. Back to back, they would delay every write. So while events arrive, a rest follows each deletion:
//!
//! ```text
//! clean-up   ████            ████            ████
//! syncs      ....||||||||||||....||||||||||||....||||
//! ```

use std::time::{Duration, Instant};

use dovetail_shared_logic::Position;
use tokio::sync::watch;

const REST_FOR_WORK: u32 = 3;
/// After resting so long, a pass goes on at full speed. So garbage cannot outrun it, and a stop does not wait long.
const MOST_REST: Duration = Duration::from_secs(5);

/// The rests of one pass.
pub(super) struct Rests {
    log_end: watch::Receiver<Position>,
    rest_left: Duration,
}

impl Rests {
    pub fn new(mut log_end: watch::Receiver<Position>) -> Self {
        log_end.mark_unchanged();
        Self { log_end, rest_left: MOST_REST }
    }

    pub fn step<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let outcome = work();
        std::thread::sleep(self.rest_after(started.elapsed()));
        outcome
    }

    fn rest_after(&mut self, work: Duration) -> Duration {
        if !self.log_end.borrow_and_update().has_changed() {
            return Duration::ZERO;
        }
        let rest = self.rest_left.min(REST_FOR_WORK * work);
        self.rest_left -= rest;
        rest
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Fixture;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_pass_rests_only_while_events_arrive_and_not_for_ever() {
        let fixture = Fixture::new();
        fixture.send(0..1);
        let mut rests = Rests::new(fixture.storage.log.end());
        let seconds = [false, true, false, true, true].map(|is_written| {
            if is_written {
                fixture.send(0..1);
            }
            rests.rest_after(SECOND).as_secs()
        });
        assert_eq!(seconds, [0, 3, 0, 2, 0]);
    }
}
