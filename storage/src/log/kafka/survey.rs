//! Watching the topics: for new partitions, for gaps, and for a follower that has fallen behind.
//!
//! A gap is judged anew each time, from what was last seen and from the latest manifest. So it closes by
//! itself if the archiver still had the records in its cache.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Error, Partition, Position, Result};
use itertools::Itertools;

use super::Shared;
use super::chunk::Source;
use super::client::Extent;
use super::reader::Reader;
use crate::manifest::Manifest;

const PAUSE: Duration = Duration::from_secs(1);
/// A backlog of up to this many offsets is read at the start, so that the status can count its events.
const SMALL_BACKLOG: u64 = 10_000;

/// A stream's topic at the last survey.
pub struct Seen {
    /// `None` if there was no such topic.
    pub extent: Option<Extent>,
    /// The gaps that had been accepted by then.
    gaps: u64,
    /// Where the partitions ended when one was first seen to have lost its end. New records would hide that.
    pub cut_back: Option<Extent>,
}

pub fn run(shared: &Arc<Shared>) {
    read_small_backlogs(shared);
    let (mut earlier, mut reported) = (Position::default(), BTreeSet::new());
    while !shared.is_stopping() {
        let mut troubles = BTreeSet::new();
        match shared.survey() {
            Ok(stable) => {
                // A follower that cannot keep up would fill the cache with what nobody has time to read. It
                // goes to the end, and readers fetch the rest at their own pace.
                if !shared.end().borrow().covers(&earlier.earliest(&stable)) {
                    shared.raise(&stable);
                    shared.overtaken.store(true, Ordering::Relaxed);
                }
                earlier = stable;
            }
            Err(error) => _ = troubles.insert(error.message),
        }
        let manifest = shared.manifests.latest();
        let stopped = Source::all(&manifest).into_iter().filter_map(|source| shared.check(&source).err());
        troubles.extend(stopped.map(|error| error.message));
        troubles.difference(&reported).for_each(|trouble| tracing::error!("{trouble}"));
        reported = troubles;

        shared.cluster.complaint();
        shared.cursors.close_idle();
        shared.cache.lock().expire(&manifest.archived(), |stream| manifest.catalog.stream(stream).is_some());
        shared.pause(PAUSE);
    }
}

fn read_small_backlogs(shared: &Arc<Shared>) {
    let manifest = shared.manifests.latest();
    let (archived, end) = (manifest.archived(), shared.end().borrow().clone());
    for (stream, partition, end) in end.iter().take_while(|_| !shared.is_stopping()) {
        let offsets = archived.offset(stream, partition)..end;
        if let Some(source) = Source::of(&manifest, stream)
            && end.saturating_sub(offsets.start) <= SMALL_BACKLOG
        {
            // Whoever needs the events will meet any error again.
            Reader { shared: shared.clone(), source, partition, offsets }.for_each(drop);
        }
    }
}

impl Shared {
    /// Asks the brokers, and returns the position after the last committed record of each stream without a
    /// gap.
    pub fn survey(&self) -> Result<Position> {
        let _turn = self.surveying.lock();
        // In this order, so that the end is of no later topic than the manifest names.
        let (before, manifest) = (self.end().borrow().clone(), self.manifests.latest());
        let sources = Source::all(&manifest);
        let extents =
            self.cluster.extents(&sources.iter().map(|source| source.topic.name.as_str()).collect_vec())?;
        let mut seen = self.seen.write();
        let mut earlier = std::mem::take(&mut *seen);
        for Source { stream, topic } in &sources {
            let extent = extents.get(&topic.name).cloned();
            let is_short = |extent: &Extent| {
                let ends_early = |(&partition, offsets): (&Partition, &std::ops::Range<u64>)| {
                    topic.base(partition) + offsets.end < before.offset(stream.id, partition)
                };
                extent.id == topic.id && extent.partitions.iter().any(ends_early)
            };
            let noticed = earlier.remove(&stream.id).filter(|seen| seen.gaps == topic.gaps);
            let cut_back = noticed.and_then(|seen| seen.cut_back).or_else(|| extent.clone().filter(is_short));
            seen.insert(stream.id, Seen { extent, gaps: topic.gaps, cut_back });
        }
        drop(seen);
        let whole = sources.iter().filter(|source| self.check(source).is_ok());
        let partitions =
            whole.filter_map(|source| Some((source, &extents.get(&source.topic.name)?.partitions)));
        let ends = partitions.flat_map(|(Source { stream, topic }, partitions)| {
            partitions
                .iter()
                .map(|(&partition, offsets)| (stream.id, partition, topic.base(partition) + offsets.end))
        });
        Ok(ends.collect())
    }

    /// Whether a stream has got its topic, or been given a fresh start, since the last survey.
    pub fn has_unsurveyed(&self) -> bool {
        let (sources, seen) = (Source::all(&self.manifests.latest()), self.seen.read());
        sources
            .iter()
            .any(|source| seen.get(&source.stream.id).is_none_or(|seen| seen.gaps != source.topic.gaps))
    }

    pub fn partitions(&self, source: &Source) -> Option<usize> {
        Some(self.seen.read().get(&source.stream.id)?.extent.as_ref()?.partitions.len())
    }

    /// The streams among `sources` whose topics still have their ids.
    pub fn are_unchanged<'a>(
        &self,
        sources: impl IntoIterator<Item = &'a Source>,
    ) -> Result<BTreeSet<StreamId>> {
        let sources = sources.into_iter().collect_vec();
        let described =
            self.cluster.describe(&sources.iter().map(|source| source.topic.name.as_str()).collect_vec())?;
        let is_unchanged =
            |source: &&Source| described.get(&source.topic.name).is_some_and(|now| now.id == source.topic.id);
        Ok(sources.into_iter().filter(is_unchanged).map(|source| source.stream.id).collect())
    }

    /// Fails if the stream has stopped at a gap, or if `source` is from before one was accepted.
    pub fn check(&self, source: &Source) -> Result<()> {
        let (manifest, name) = (self.manifests.latest(), &source.stream.name);
        if manifest.topic(source.stream.id).is_some_and(|topic| topic.gaps != source.topic.gaps) {
            return Err(Error::unavailable(format!(
                "the stream {name} is starting again after a gap; try again"
            )));
        }
        match gap(&manifest, source, &self.seen.read()) {
            None => Ok(()),
            Some(gap) => Err(Error::unavailable(format!(
                "the stream {name} has stopped at a gap: {gap}. To go on without the events that were not \
                 archived, run ALTER STREAM {name} ACCEPT GAP"
            ))),
        }
    }
}

fn gap(manifest: &Manifest, source: &Source, seen: &BTreeMap<StreamId, Seen>) -> Option<String> {
    let (topic, name) = (&source.topic, &source.topic.name);
    let seen = seen.get(&source.stream.id).filter(|seen| seen.gaps == topic.gaps)?;
    let Some(extent) = &seen.extent else {
        return Some(format!("the topic {name} was deleted, or Dovetail may no longer read it"));
    };
    if extent.id != topic.id {
        return Some(format!("the topic {name} was deleted and created again"));
    }
    if seen.cut_back.is_some() {
        return Some(format!("the topic {name} has lost records at its end"));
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
