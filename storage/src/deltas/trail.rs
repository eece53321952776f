//! What the latest updates of a delta did to the view's results: their keys for the change feed, and their
//! entries for replicas.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::BinaryArray;
use dovetail_shared_logic::state::Block;

#[derive(Clone, Default)]
pub struct Trail {
    /// Tells this delta from any other, whose updates are counted apart.
    delta: Arc<()>,
    updates: u64,
    keys: VecDeque<BinaryArray>,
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
    const MAX_KEY_BYTES: usize = 4 << 20;
    /// Past this, replicas get the whole delta again.
    pub(super) const MAX_ENTRY_BYTES: usize = 64 << 20;

    /// Keeps the entries of the updates from now on, and forgets those of earlier ones.
    pub fn record(&mut self) {
        self.recording = Some(Recording::default());
    }

    pub(super) fn push(&mut self, part: usize, entries: &Block) {
        self.updates += 1;
        self.keys.push_back(entries.keys.clone());
        while self.keys.len() > Self::MAX_UPDATES
            || self.keys.iter().skip(1).map(|keys| keys.value_data().len()).sum::<usize>()
                > Self::MAX_KEY_BYTES
        {
            self.keys.pop_front();
        }
        if let Some(recording) = &mut self.recording {
            recording.bytes += entries.memory();
            recording.entries.push((part, entries.clone()));
        }
        self.recording.take_if(|recording| recording.bytes > Self::MAX_ENTRY_BYTES);
    }

    /// The keys touched since `earlier`, if it is of the same delta and recent enough.
    pub fn since(&self, earlier: &Self) -> Option<Vec<BinaryArray>> {
        let first = self.keys.len().checked_sub(self.updates_since(earlier)?)?;
        Some(self.keys.range(first..).cloned().collect())
    }

    /// The entries added since `earlier`, if it is of the same delta and they were all recorded.
    pub(super) fn entries_since(&self, earlier: &Self) -> Option<&[(usize, Block)]> {
        let entries = self.recording.as_ref().map_or(&[][..], |recording| &recording.entries);
        entries.get(entries.len().checked_sub(self.updates_since(earlier)?)?..)
    }

    fn updates_since(&self, earlier: &Self) -> Option<usize> {
        let updates = self.updates.checked_sub(earlier.updates)?;
        Arc::ptr_eq(&self.delta, &earlier.delta).then_some(updates as usize)
    }
}
