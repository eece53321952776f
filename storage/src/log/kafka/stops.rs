//! Why a stream stops: a gap in its topic, damaged records, or a partition without a leader. Other streams go on.
//!
//! A stop is judged anew each time, from what was last seen and from the latest manifest. So a gap closes by
//! itself if the archiver still had the records in its cache.

use dovetail_shared_logic::{Error, Partition, Result};
use rdkafka::error::RDKafkaErrorCode;

use super::Shared;
use super::chunk::Source;
use super::client::{TIMEOUT, lack_of_leader};
use super::native::{Content, Fetcher};
use super::survey::Seen;
use crate::manifest::Manifest;

pub fn is_damage(code: RDKafkaErrorCode) -> bool {
    matches!(code, RDKafkaErrorCode::BadMessage | RDKafkaErrorCode::BadCompression)
}

impl Shared {
    /// Fails if the stream has stopped, or if `source` is from before a gap was accepted.
    pub fn check(&self, source: &Source) -> Result<()> {
        let (manifest, name) = (self.manifests.latest(), &source.stream.name);
        if manifest.topic(source.stream.id).is_some_and(|topic| topic.gaps != source.topic.gaps) {
            return Err(Error::unavailable(format!(
                "the stream {name} is starting again after a gap; try again"
            )));
        }
        let is_unarchived = |&(partition, offset): &(Partition, u64)| {
            manifest.archived().offset(source.stream.id, partition) <= source.topic.base(partition) + offset
        };
        let reason = if let Some(gap) = self.gap(source) {
            format!(
                "at a gap: {gap}. To go on without the events that were not archived, run ALTER STREAM {name} ACCEPT GAP"
            )
        } else if let Some((Partition(partition), offset)) =
            self.look(source, |seen| seen.damage).filter(is_unarchived)
        {
            format!(
                "at damaged records, from offset {offset} of partition {partition} of {}. Make a sound replica the \
                 leader, or delete the partition's records up to the next sound one and run ALTER STREAM {name} ACCEPT GAP",
                source.topic.name
            )
        } else if let Some(lack) = self.lack_of_leader(source).filter(|_| !self.has_all(&manifest, source)) {
            format!("for as long as {lack}")
        } else {
            return Ok(());
        };
        Err(Error::unavailable(format!("the stream {name} has stopped {reason}")))
    }

    pub fn gap(&self, source: &Source) -> Option<String> {
        let manifest = self.manifests.latest();
        self.look(source, |seen| gap(&manifest, source, seen))
    }

    pub fn lack_of_leader(&self, source: &Source) -> Option<String> {
        self.look(source, |seen| lack_of_leader(&source.topic.name, &seen.extent.as_ref()?.leaderless))
    }

    /// Reads again where damage was met, and lets the stream go on if it is gone.
    pub fn look_at_damage(&self, source: &Source) {
        let Some((partition, offset)) = self.look(source, |seen| seen.damage) else { return };
        let Ok(fetcher) = Fetcher::open(&self.cluster, &[(&source.topic.name, partition, offset)], "10")
        else {
            return;
        };
        let messages = fetcher.fetch(TIMEOUT).pop().unwrap_or_default();
        if messages
            .first()
            .is_some_and(|first| !matches!(first.content(), Content::Failure(code) if is_damage(code)))
        {
            self.update_seen(source, |seen| seen.damage = None);
        }
    }

    /// Whether this process can do without the leaderless partitions: it knows how far they reached, and has
    /// their records.
    fn has_all(&self, manifest: &Manifest, source: &Source) -> bool {
        let leaderless =
            |seen: &Seen| Some(seen.extent.as_ref().filter(|_| seen.was_whole)?.leaderless.clone());
        let Some(leaderless) = self.look(source, leaderless) else { return false };
        let (id, archived, end) = (source.stream.id, manifest.archived(), self.end.borrow().clone());
        let cache = self.cache.lock();
        leaderless.into_iter().all(|partition| {
            cache.reach(id, &source.topic, partition, archived.offset(id, partition))
                >= end.offset(id, partition)
        })
    }

    pub fn look<T>(&self, source: &Source, find: impl FnOnce(&Seen) -> Option<T>) -> Option<T> {
        find(self.seen.read().get(&source.stream.id).filter(|seen| seen.gaps == source.topic.gaps)?)
    }
}

fn gap(manifest: &Manifest, source: &Source, seen: &Seen) -> Option<String> {
    let (topic, name) = (&source.topic, &source.topic.name);
    let Some(extent) = &seen.extent else {
        return Some(format!("the topic {name} was deleted, or Dovetail may no longer read it"));
    };
    if extent.id != topic.id {
        return Some(format!("the topic {name} was deleted and created again"));
    }
    if let Some((Partition(partition), offset)) = seen.cut_back.first_key_value() {
        return Some(format!(
            "partition {partition} of {name} has lost records at its end, from offset {offset}"
        ));
    }
    let archive = manifest.archives.get(&source.stream.id)?;
    extent.partitions.iter().find_map(|(partition, kept)| {
        let archived =
            archive.offsets.get(partition).map_or(0, |next| next.saturating_sub(topic.base(*partition)));
        (archived < kept.start).then(|| {
            format!(
                "offsets {archived} to {} of partition {} of {name} were deleted",
                kept.start - 1,
                partition.0
            )
        })
    })
}
