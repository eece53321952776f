//! Pauses between tries, which grow while something keeps failing.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Pauses(Duration);

impl Pauses {
    /// `is_first` says that the try before this one succeeded.
    pub(crate) fn next(&mut self, is_first: bool) -> Duration {
        self.0 = if is_first { FIRST } else { (2 * self.0).clamp(FIRST, LONGEST) };
        self.0
    }
}
