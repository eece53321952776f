//! What the latest updates of a delta did to the view's results: their keys for the change feed, and their
//! entries for replicas.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, BinaryArray};
use dovetail_shared_logic::state::Block;
use itertools::Itertools;

#[derive(Clone, Default)]
pub struct Trail {
    /// Tells this delta from any other, whose updates are counted apart.
    delta: Arc<()>,
    /// How many blocks all parts that queries read have gained, and how many the results have.
    updates: u64,
    result_updates: u64,
    /// Of the results, each with its part. Every snapshot has a copy of the trail, so they are shared.
    keys: Arc<VecDeque<Arc<(usize, BinaryArray)>>>,
    key_bytes: usize,
    recording: Option<Recording>,
}

#[derive(Clone, Default)]
struct Recording {
    /// The entries of each update, with their part.
    entries: Vec<(usize, Block)>,
    bytes: usize,
}

impl Trail {
    const MAX_UPDATES: usize = 128;
    /// For one view, beside the keys of its latest update. A feed that needs older keys compares whole results.
    const MAX_KEY_BYTES: usize = 8 << 20;
    const MAX_KEY_BYTES_OF_ALL: usize = 32 << 20;
    /// For all views together. Past this, replicas get the whole deltas again.
    pub(crate) const MAX_ENTRY_BYTES: usize = 64 << 20;

    /// Keeps the entries of the updates from now on, and forgets those of earlier ones.
    pub fn record(&mut self) {
        self.recording = Some(Recording::default());
    }

    pub(crate) fn push(&mut self, part: usize, entries: &Block, is_result: bool) {
        self.updates += 1;
        if is_result {
            self.touch(part, entries.keys.clone());
        }
        if let Some(recording) = &mut self.recording {
            recording.bytes += entries.memory();
            recording.entries.push((part, entries.clone()));
        }
    }

    /// Notes that these keys of a result have changed.
    pub(crate) fn touch(&mut self, part: usize, keys: BinaryArray) {
        self.result_updates += 1;
        while self.keys.len() >= Self::MAX_UPDATES || self.key_bytes > Self::MAX_KEY_BYTES {
            self.forget_oldest();
        }
        self.key_bytes += keys.get_array_memory_size();
        Arc::make_mut(&mut self.keys).push_back(Arc::new((part, keys)));
    }

    /// Bounds the memory of the trails of all views together. Call it after each update.
    pub fn limit<'a>(trails: impl Iterator<Item = &'a mut Self>) {
        let mut trails = trails.collect_vec();
        let mut key_bytes: usize = trails.iter().map(|trail| trail.key_bytes).sum();
        while key_bytes > Self::MAX_KEY_BYTES_OF_ALL
            && let Some(largest) = trails.iter_mut().max_by_key(|trail| trail.key_bytes)
        {
            key_bytes -= largest.forget_oldest();
        }
        let recordings = trails.iter().flat_map(|trail| &trail.recording);
        if recordings.map(|recording| recording.bytes).sum::<usize>() > Self::MAX_ENTRY_BYTES {
            trails.into_iter().for_each(|trail| trail.recording = None);
        }
    }

    /// Returns the memory of the keys that it forgot.
    fn forget_oldest(&mut self) -> usize {
        let bytes =
            Arc::make_mut(&mut self.keys).pop_front().map_or(0, |oldest| oldest.1.get_array_memory_size());
        self.key_bytes -= bytes;
        bytes
    }

    /// The keys touched since `earlier`, if it is of the same delta and recent enough.
    pub fn since(&self, earlier: &Self) -> Option<Vec<(usize, BinaryArray)>> {
        self.updates_since(earlier)?;
        let first = self.keys.len().checked_sub((self.result_updates - earlier.result_updates) as usize)?;
        Some(self.keys.range(first..).map(|touched| (**touched).clone()).collect())
    }

    /// The entries added since `earlier`, if it is of the same delta and they were all recorded.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(crate) fn entries_since(&self, earlier: &Self) -> Option<&[(usize, Block)]> {
        let entries = self.recording.as_ref().map_or(&[][..], |recording| &recording.entries);
        entries.get(entries.len().checked_sub(self.updates_since(earlier)?)?..)
    }

    fn updates_since(&self, earlier: &Self) -> Option<usize> {
        let updates = self.updates.checked_sub(earlier.updates)?;
        Arc::ptr_eq(&self.delta, &earlier.delta).then_some(updates as usize)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::RecordBatch;
    use arrow::datatypes::Schema;

    use super::*;

    /// Forty trails before and after some updates. The first has small keys, and the others a megabyte each time.
    fn updated(updates: usize) -> Vec<(Trail, Trail)> {
        let [small, large] = [10, 1_000_000].map(|bytes| Block {
            keys: BinaryArray::from_iter_values([vec![0; bytes]]),
            entries: RecordBatch::new_empty(Arc::new(Schema::empty())),
        });
        let before = (0..40).map(|_| Trail::default()).collect_vec();
        let mut after = before.clone();
        after.iter_mut().for_each(Trail::record);
        for _ in 0..updates {
            after[0].push(0, &small, true);
            after[1..].iter_mut().for_each(|trail| trail.push(0, &large, true));
            Trail::limit(after.iter_mut());
        }
        before.into_iter().zip(after).collect()
    }

    #[test]
    fn the_keys_of_many_views_share_a_bound_and_the_largest_go_first() {
        let trails = updated(3);
        let kept =
            trails.iter().flat_map(|(_, after)| &*after.keys).map(|touched| touched.1.value_data().len());
        assert!((30_000_000..=Trail::MAX_KEY_BYTES_OF_ALL).contains(&kept.sum()));
        let known = trails.iter().filter_map(|(before, after)| after.since(before));
        assert_eq!(known.map(|keys| (keys.len(), keys[0].1.value(0).len())).collect_vec(), [(3, 10)]);
    }

    #[test]
    fn the_entries_of_many_views_share_a_bound() {
        let recorded = |updates| {
            updated(updates).iter().filter(|(before, after)| after.entries_since(before).is_some()).count()
        };
        assert_eq!([recorded(1), recorded(2)], [40, 0]);
    }
}
