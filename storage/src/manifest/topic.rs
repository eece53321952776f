//! How a stream is tied to its Kafka topic. With this and the catalog, the topic's records decide the events.

use std::collections::BTreeMap;

use dovetail_shared_logic::Partition;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub name: String,
    /// Kafka's id for it, which changes if the topic is deleted and made again.
    pub id: String,
    /// Tells the records that Dovetail wrote for this stream from all others.
    pub mark: String,
    /// How many columns the stream had when it got the topic.
    pub columns: usize,
    /// For each column added since, the offsets from which it is in force.
    pub additions: Vec<BTreeMap<Partition, u64>>,
    /// What is added to Kafka's offsets, so that positions keep rising when those start again.
    pub bases: BTreeMap<Partition, u64>,
    /// How many gaps an operator has accepted.
    pub gaps: u64,
}

/// A partition reached `offset`, as Kafka counts, under its leader of `epoch`. If the brokers later say that the
/// epoch ended sooner, records were lost, even if others have taken their offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Checkpoint {
    pub epoch: i32,
    pub offset: u64,
}

impl Topic {
    pub fn base(&self, partition: Partition) -> u64 {
        self.bases.get(&partition).copied().unwrap_or(0)
    }

    /// How many columns judge the record at `offset`.
    pub fn columns_at(&self, partition: Partition, offset: u64) -> usize {
        let in_force = |from: &&BTreeMap<_, _>| from.get(&partition).is_none_or(|&from| from <= offset);
        self.columns + self.additions.iter().take_while(in_force).count()
    }

    /// Whether what was decoded under `earlier`, up to `end`, still stands.
    pub fn upholds(&self, earlier: &Self, partition: Partition, end: u64) -> bool {
        let known = earlier.additions.len();
        self.gaps == earlier.gaps
            && self.additions.len() >= known
            && self
                .additions
                .get(known)
                .is_none_or(|from| from.get(&partition).is_some_and(|&from| end <= from))
    }
}
