//! Positions: where the layers meet.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::catalog::StreamId;
use crate::{Error, Result};

/// One partition of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Partition(pub i32);

impl Partition {
    /// The only partition of the embedded log. Its offsets count events.
    pub const FIRST: Self = Self(0);
    /// The extra partition in which each committed load is one entry.
    pub const LOADS: Self = Self(-1);
    /// The extra partition of `system.rejects` that the archiver fills with the bad records of topics.
    pub const SKIPPED: Self = Self(-2);

    /// Whether it is in the log. The others exist only in the master dataset.
    pub fn is_logged(self) -> bool {
        self.0 >= 0
    }
}

/// The next offset of each partition of each stream. A partition that is not listed stands at 0.
///
/// As text it is `stream:partition:offset` for each partition, joined by commas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(BTreeMap<(StreamId, Partition), u64>);

impl Position {
    pub fn offset(&self, stream: StreamId, partition: Partition) -> u64 {
        self.0.get(&(stream, partition)).copied().unwrap_or(0)
    }

    pub fn set(&mut self, stream: StreamId, partition: Partition, offset: u64) {
        if offset == 0 {
            self.0.remove(&(stream, partition));
        } else {
            self.0.insert((stream, partition), offset);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (StreamId, Partition, u64)> + '_ {
        self.0.iter().map(|(&(stream, partition), &offset)| (stream, partition, offset))
    }

    /// Whether everything before `other` is also before this position.
    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(stream, partition, offset)| self.offset(stream, partition) >= offset)
    }

    /// The earliest position that covers both.
    pub fn latest(&self, other: &Self) -> Self {
        let mut latest = self.clone();
        for (stream, partition, offset) in other.iter() {
            latest.set(stream, partition, offset.max(self.offset(stream, partition)));
        }
        latest
    }

    /// The latest position that both cover.
    pub fn earliest(&self, other: &Self) -> Self {
        self.iter().map(|(s, p, offset)| (s, p, offset.min(other.offset(s, p)))).collect()
    }

    /// This position for the chosen streams alone.
    pub fn only(&self, keep: impl Fn(StreamId) -> bool) -> Self {
        self.iter().filter(|&(stream, ..)| keep(stream)).collect()
    }

    /// This position for the partitions of the log alone.
    pub fn logged(&self) -> Self {
        self.iter().filter(|(_, partition, _)| partition.is_logged()).collect()
    }

    /// The number of log offsets from `earlier` up to this position. Loads do not count.
    pub fn since(&self, earlier: &Self) -> u64 {
        self.iter()
            .filter(|&(_, partition, _)| partition.is_logged())
            .map(|(stream, partition, offset)| offset.saturating_sub(earlier.offset(stream, partition)))
            .sum()
    }
}

impl FromIterator<(StreamId, Partition, u64)> for Position {
    fn from_iter<I: IntoIterator<Item = (StreamId, Partition, u64)>>(offsets: I) -> Self {
        let mut position = Self::default();
        for (stream, partition, offset) in offsets {
            position.set(stream, partition, offset);
        }
        position
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offsets = self.iter().format_with(",", |(stream, partition, offset), write| {
            write(&format_args!("{stream}:{}:{offset}", partition.0))
        });
        write!(f, "{offsets}")
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |entry: &str| {
            let (stream, partition, offset) = entry.split(':').collect_tuple()?;
            Some((StreamId(stream.parse().ok()?), Partition(partition.parse().ok()?), offset.parse().ok()?))
        };
        text.split_terminator(',')
            .map(parse)
            .collect::<Option<Self>>()
            .ok_or_else(|| Error::invalid(format!("{text:?} is not a position; pass one from a reply")))
    }
}

impl From<Position> for String {
    fn from(position: Position) -> Self {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
