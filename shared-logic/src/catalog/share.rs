//! Shares: which partitions and views each speed worker keeps.
//!
//! The work is laid out in a fixed number of *slots*, which a consumer group deals to the workers. Streams take slots in
//! the order of their ids. A [lane](Lane) whose deltas simply stack is *split*: each partition takes the next slot. Any
//! other lane stays *whole*, in the slot of its first stream:
//!
//! ```text
//! slot     1          2                   3          4
//! clicks   partition 0    partition 1     partition 2             split
//! orders              all partitions                              whole, with prices
//! prices              all partitions
//! ```
//!
//! A request to a stream without a key lies in one partition, so every share holds requests whole. One to a keyed stream
//! spans partitions, and a key may have events in several, so such a stream is never split.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Catalog, Lane, StreamId, View};
use crate::{Partition, Position};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots(u64);

impl Slots {
    /// Many numbers of workers divide it.
    pub const COUNT: u64 = 48;
    pub const ALL: Self = Self((1 << Self::COUNT) - 1);
    pub const NONE: Self = Self(0);

    /// Numbers go round.
    pub fn has(self, slot: u64) -> bool {
        (self.0 >> (slot % Self::COUNT)) & 1 == 1
    }

    pub fn first_missing(self) -> Option<u64> {
        (0..Self::COUNT).find(|&slot| !self.has(slot))
    }

    /// Both together, unless they have a slot in common.
    pub fn beside(self, other: Self) -> Option<Self> {
        (self.0 & other.0 == 0).then_some(Self(self.0 | other.0))
    }
}

impl FromIterator<u64> for Slots {
    fn from_iter<I: IntoIterator<Item = u64>>(slots: I) -> Self {
        Self(slots.into_iter().fold(0, |all, slot| all | 1 << (slot % Self::COUNT)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Seat {
    slot: u64,
    is_split: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub slots: Slots,
    /// Empty if it has every slot.
    seats: BTreeMap<StreamId, Seat>,
}

/// All the work.
impl Default for Share {
    fn default() -> Self {
        Self { slots: Slots::ALL, seats: BTreeMap::new() }
    }
}

impl Lane {
    /// Whether its partitions can go to different workers. `is_additive` says whether a view has no operators.
    pub fn is_split(&self, catalog: &Catalog, is_additive: impl FnMut(&View) -> bool) -> bool {
        self.streams.iter().filter_map(|&id| catalog.stream(id)).all(|stream| stream.key().is_empty())
            && catalog
                .materialized()
                .filter(|view| self.views.contains(&view.id))
                .map(|view| &**view)
                .all(is_additive)
    }
}

impl Share {
    pub fn new(slots: Slots, catalog: &Catalog, mut is_additive: impl FnMut(&View) -> bool) -> Self {
        if slots == Slots::ALL {
            return Self::default();
        }
        let (mut seats, mut slot) = (BTreeMap::new(), 0);
        for stream in catalog.all_streams().sorted_by_key(|stream| stream.id) {
            seats.insert(stream.id, Seat { slot, is_split: stream.key().is_empty() });
            // Tables take no events, and their coming and going should move nothing.
            slot += u64::from(stream.frozen.is_none());
        }
        for lane in Lane::all([catalog]).into_iter().filter(|lane| !lane.is_split(catalog, &mut is_additive))
        {
            let slot = lane.streams.first().and_then(|first| seats.get(first)).map_or(0, |seat| seat.slot);
            seats.extend(lane.streams.iter().map(|&stream| (stream, Seat { slot, is_split: false })));
        }
        Self { slots, seats }
    }

    pub fn is_whole(&self) -> bool {
        self.slots == Slots::ALL
    }

    /// Whether other workers may have other partitions of the stream.
    pub fn splits(&self, stream: StreamId) -> bool {
        self.seats.get(&stream).is_some_and(|seat| seat.is_split)
    }

    /// Loads go with the first partition.
    pub fn has(&self, stream: StreamId, partition: Partition) -> bool {
        let slot = |seat: &Seat| seat.slot + if seat.is_split { partition.0.max(0) as u64 } else { 0 };
        self.is_whole() || self.seats.get(&stream).is_some_and(|seat| self.slots.has(slot(seat)))
    }

    /// `position` for its own partitions alone.
    pub fn of(&self, position: &Position) -> Position {
        position.iter().filter(|&(stream, partition, _)| self.has(stream, partition)).collect()
    }

    /// Every worker keeps a view of a split lane, for the partitions that it has or that the topic may get.
    pub fn keeps(&self, catalog: &Catalog, view: &View) -> bool {
        self.is_whole()
            || match catalog.followed_by(view).first() {
                Some(&stream) if self.splits(stream) => self.slots != Slots::NONE,
                Some(&stream) => self.has(stream, Partition::FIRST),
                None => self.slots.has(view.id.0),
            }
    }

    /// Whether both lay out the same streams in the same way, so that their slots mean the same.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.seats == other.seats
    }

    /// Whether a stream that both have has gone to other slots.
    pub fn moves(&self, earlier: &Self) -> bool {
        self.seats.iter().any(|(stream, seat)| earlier.seats.get(stream).is_some_and(|before| before != seat))
    }
}
