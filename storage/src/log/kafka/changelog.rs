//! A view's changelog: a compacted topic whose last record for each key is the view's row.
//!
//! The topic is its own checkpoint. A new publisher fences the old one, reads what the topic holds, and
//! writes only the difference from the view.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use dovetail_shared_logic::{Error, Result};
use itertools::Itertools;

use super::KafkaLog;
use super::client::{Cluster, TIMEOUT, failure, patiently};
use super::native::{Content, Fetcher};
use super::producer::{Outgoing, Producer};
use crate::log::Changelog;

/// A larger change takes several transactions, so that none outlasts its timeout.
const TRANSACTION_RECORDS: usize = 100_000;

/// After an error, open it again.
pub(super) struct Publisher {
    topic: String,
    producer: Producer,
    hasher: RandomState,
    /// A hash of the row that the topic has for each key.
    published: HashMap<Vec<u8>, u64>,
}

impl KafkaLog {
    /// Makes the topic unless it exists. Refuses one that would lose the rows that do not change.
    pub(super) fn create_compacted(&self, topic: &str) -> Result<()> {
        let cluster = &self.shared.cluster;
        if cluster.describe(&[topic])?.is_empty() {
            return cluster.create(topic, "compact").map(drop);
        }
        match cluster.cleanup_policy(topic)?.as_deref() {
            Some("compact") | None => Ok(()),
            Some(policy) => Err(Error::invalid(format!(
                "the topic {topic} has cleanup.policy={policy}, so retention would delete rows of the view: set \
                 it to compact, or name another topic"
            ))),
        }
    }

    /// Fences any earlier publisher. Makes the topic again if it has been deleted.
    pub(super) fn publisher(&self, topic: &str) -> Result<Publisher> {
        self.shared.cluster.create(topic, "compact")?;
        let producer =
            Producer::start(&self.shared.cluster, &format!("{}.changelog.{topic}", self.namespace))?;
        let mut changelog = Publisher {
            topic: topic.into(),
            producer,
            hasher: RandomState::new(),
            published: HashMap::new(),
        };
        changelog.read(&self.shared.cluster)?;
        Ok(changelog)
    }
}

impl Publisher {
    fn read(&mut self, cluster: &Cluster) -> Result<()> {
        let failed = |reason: &dyn std::fmt::Display| failure(format_args!("read {}", self.topic), reason);
        let extent = patiently(|| cluster.extent(&self.topic))?.ok_or_else(|| failed(&"it was deleted"))?;
        for (partition, mut unread) in
            extent.partitions.into_iter().filter(|(_, offsets)| !offsets.is_empty())
        {
            let fetcher = Fetcher::open(cluster, &[(&self.topic, partition, unread.start)], "10")?;
            while !unread.is_empty() {
                let messages = fetcher.fetch(TIMEOUT).pop().filter(|messages| !messages.is_empty());
                for message in messages.ok_or_else(|| failed(&"no broker answers"))? {
                    match (message.content(), message.value()) {
                        (Content::Failure(code), _) => return Err(failed(&code)),
                        (Content::End(end), _) => unread.start = end,
                        (Content::Record(offset), row) => {
                            unread.start = offset + 1;
                            match row {
                                Some(row) => {
                                    self.published.insert(message.key().into(), self.hasher.hash_one(row))
                                }
                                None => self.published.remove(message.key()),
                            };
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

impl Changelog for Publisher {
    fn keys(&self) -> Vec<Vec<u8>> {
        self.published.keys().cloned().collect()
    }

    fn publish(&mut self, removed: Vec<Vec<u8>>, rows: Vec<(Vec<u8>, Vec<u8>)>) -> Result<()> {
        let mut changes: HashMap<_, _> = removed.into_iter().map(|key| (key, None)).collect();
        changes.extend(rows.into_iter().map(|(key, row)| (key, Some(row))));
        changes.retain(|key, row| match row.as_deref().map(|row| self.hasher.hash_one(row)) {
            Some(hash) => self.published.insert(key.clone(), hash) != Some(hash),
            None => self.published.remove(key).is_some(),
        });
        for changes in &changes.iter().chunks(TRANSACTION_RECORDS) {
            self.producer.commit(changes.map(|(key, row)| Outgoing {
                key: Some(key),
                payload: row.as_deref(),
                ..Outgoing::with_opaque_to(&self.topic, 0)
            }))?;
        }
        Ok(())
    }
}
