//! Which runs to compact.
//!
//! Runs merge only with runs of about their size. An entry is then rewritten once for each tier, and a stack
//! holds a few runs for each tier, so both grow with the logarithm of the state.

use std::ops::Range;
use std::sync::Arc;

use super::Run;

/// The runs of a delta, among those from `first` on, that are due to be merged.
pub fn delta_tier(runs: &[Arc<dyn Run>], first: usize) -> Option<Range<usize>> {
    /// Large runs mostly repeat one another's keys, so merging fewer of them at a time saves memory.
    const LARGE: u64 = 1 << 18;
    let width = |tier: &[Arc<dyn Run>]| if tier.iter().all(|run| run.entries() >= LARGE) { 4 } else { 8 };
    let mut tiers = (first..=runs.len()).rev().map(|end| tier(&runs[..end], first, 0));
    tiers.find(|tier| tier.len() >= width(&runs[tier.clone()]))
}

/// The runs of a delta to merge while no events arrive, which spares every query that work. A run is
/// rewritten only once the newer ones add a fair share to it.
pub fn idle_tier(runs: &[Arc<dyn Run>], first: usize) -> Option<Range<usize>> {
    const SHARE: u64 = 8;
    /// A larger merge would hold up those that are due when events come again.
    const MOST_BYTES: usize = 64 << 20;
    let (mut newer, mut bytes, mut start) = (0, 0, None);
    for (index, run) in runs.iter().enumerate().skip(first).rev() {
        bytes += run.memory();
        if bytes <= MOST_BYTES && newer > 0 && run.entries() <= SHARE * newer {
            start = Some(index);
        }
        newer += run.entries();
    }
    Some(start?..runs.len())
}

/// The runs to write as one file, when those from `new` on are not yet in the batch view.
pub fn batch_tier(runs: &[Arc<dyn Run>], new: usize) -> Range<usize> {
    /// A run this small is cheaper to rewrite than to keep apart.
    const SMALL: u64 = 65_536;
    let added = runs[new..].iter().map(|run| run.entries()).sum();
    tier(&runs[..new], 0, SMALL.max(added)).start..runs.len()
}

/// The newest runs, back to the first that is far larger than every newer one and than `largest`.
fn tier(runs: &[Arc<dyn Run>], first: usize, mut largest: u64) -> Range<usize> {
    const SPREAD: u64 = 3;
    let alike = runs[first..].iter().rev().take_while(|run| {
        let alike = largest == 0 || run.entries() <= SPREAD * largest;
        largest = largest.max(run.entries());
        alike
    });
    runs.len() - alike.count()..runs.len()
}
