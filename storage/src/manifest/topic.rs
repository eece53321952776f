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
    /// Likewise for each revision after the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<BTreeMap<Partition, u64>>,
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

    /// How many columns had been declared for the record at `offset`, those that were dropped included.
    pub fn columns_at(&self, partition: Partition, offset: u64) -> usize {
        self.columns + in_force(&self.additions, partition, offset)
    }

    /// The revision that judges the record at `offset`.
    pub fn revision_at(&self, partition: Partition, offset: u64) -> usize {
        in_force(&self.revisions, partition, offset)
    }

    /// Whether what was decoded under `earlier`, up to `end`, still stands.
    pub fn upholds(&self, earlier: &Self, partition: Partition, end: u64) -> bool {
        let known = earlier.additions.len();
        self.gaps == earlier.gaps
            && self.revisions.len() == earlier.revisions.len()
            && self.additions.len() >= known
            && self
                .additions
                .get(known)
                .is_none_or(|from| from.get(&partition).is_some_and(|&from| end <= from))
    }
}

fn in_force(changes: &[BTreeMap<Partition, u64>], partition: Partition, offset: u64) -> usize {
    changes.iter().take_while(|from| from.get(&partition).is_none_or(|&from| from <= offset)).count()
}
