//! The latest changes of a feed, numbered in order, so that a reader is only a cursor.

use std::collections::VecDeque;
use std::sync::Arc;

use super::FeedEvent;
use crate::host::position::ReplyPosition;

const MAX_CHANGES: usize = 4096;
/// For all the filters of a view together, and for each at the least.
const MAX_CHANGE_BYTES: usize = 16 << 20;
const MIN_CHANGE_BYTES: usize = 256 << 10;

pub(super) struct History {
    /// The position before the oldest change that is kept, and that change's number.
    start: ReplyPosition,
    first: u64,
    changes: VecDeque<Arc<FeedEvent>>,
    bytes: usize,
}

impl History {
    pub(super) fn new(start: ReplyPosition) -> Self {
        Self { start, first: 0, changes: VecDeque::new(), bytes: 0 }
    }

    /// The number that the next change will get.
    pub(super) fn end(&self) -> u64 {
        self.first + self.changes.len() as u64
    }

    /// The position from which the view has had its present rows.
    pub(super) fn last_position(&self) -> &ReplyPosition {
        self.changes.back().map_or(&self.start, |change| &change.position)
    }

    pub(super) fn get(&self, number: u64) -> Option<&Arc<FeedEvent>> {
        self.changes.get(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }

    /// The number of the first change after the event at `position`, if that event is still known.
    pub(super) fn resume(&self, position: &ReplyPosition) -> Option<u64> {
        let mut known =
            std::iter::once(&self.start).chain(self.changes.iter().map(|change| &change.position));
        known.position(|known| known == position).map(|index| self.first + index as u64)
    }

    /// `histories` is the number of those that share the view's memory.
    pub(super) fn push(&mut self, change: FeedEvent, histories: usize) {
        let most_bytes = (MAX_CHANGE_BYTES / histories).max(MIN_CHANGE_BYTES);
        // The newest change stays whatever its size, or even the fastest reader would miss it.
        while (self.changes.len() >= MAX_CHANGES || self.bytes + change.json.len() > most_bytes)
            && let Some(oldest) = self.changes.pop_front()
        {
            self.bytes -= oldest.json.len();
            self.start = oldest.position.clone();
            self.first += 1;
        }
        self.bytes += change.json.len();
        self.changes.push_back(Arc::new(change));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: usize) -> ReplyPosition {
        format!("1/1:0:{offset}").parse().unwrap()
    }

    fn change_of(bytes: usize, offset: usize) -> FeedEvent {
        FeedEvent { name: "change", position: at(offset), json: " ".repeat(bytes) }
    }

    #[test]
    fn a_reader_resumes_only_from_an_event_that_is_still_known() {
        let mut history = History::new(at(0));
        (1..=MAX_CHANGES + 2).for_each(|offset| history.push(change_of(1, offset), 1));
        assert_eq!(history.resume(&at(1)), None);
        assert_eq!(history.get(history.resume(&at(2)).unwrap()).unwrap().position, at(3));
        assert_eq!(history.resume(&at(MAX_CHANGES + 2)), Some(history.end()));
    }

    #[test]
    fn a_huge_change_pushes_out_the_others_and_stays() {
        let mut history = History::new(at(0));
        history.push(change_of(1, 1), 1);
        history.push(change_of(MAX_CHANGE_BYTES + 1, 2), 1);
        assert!(history.get(0).is_none());
        assert_eq!(history.get(1).unwrap().position, at(2));
    }
}
