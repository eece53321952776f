//! Watching the topics: for new partitions, for reasons to [stop a stream](super::stops), and for a follower that
//! has fallen behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Partition, Position, Result};
use itertools::Itertools;

use super::Shared;
use super::chunk::{Fetched, Source};
use super::client::{Extent, failure, lack_of_leader};
use super::epochs::{self, Epochs};
use super::reader::Reader;
use super::stops::is_damage;
use crate::manifest::Checkpoint;

const PAUSE: Duration = Duration::from_secs(1);
/// A backlog of up to this many offsets is read at the start, so that the status can count its events.
const SMALL_BACKLOG: u64 = 10_000;

/// A stream's topic at the last survey.
#[derive(Clone, Default)]
pub struct Seen {
    /// `None` if there was no such topic.
    pub extent: Option<Extent>,
    /// The gaps that had been accepted by then.
    pub gaps: u64,
    /// For each partition that has lost its end, the offset at which. New records would hide that.
    pub cut_back: BTreeMap<Partition, u64>,
    /// Where a read has met records that fail their checksum.
    pub damage: Option<(Partition, u64)>,
    /// Whether this process has ever found the end of every partition.
    pub was_whole: bool,
    pub epochs: BTreeMap<Partition, Epochs>,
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
                let (catalog, due) = (shared.manifests.latest().catalog.clone(), earlier.earliest(&stable));
                let is_followed = |&(id, partition, _): &_| {
                    catalog.stream(id).is_some_and(|stream| shared.follows(stream, partition))
                };
                let due = due.iter().filter(is_followed).collect();
                if !shared.end().borrow().covers(&due) {
                    shared.raise(&stable);
                    shared.overtaken.store(true, Ordering::Relaxed);
                }
                earlier = stable;
            }
            Err(error) => _ = troubles.insert(error.message),
        }
        let manifest = shared.manifests.latest();
        for source in Source::all(&manifest) {
            shared.look_at_damage(&source);
            troubles.extend(
                shared
                    .check(&source)
                    .err()
                    .map(|error| error.message)
                    .or_else(|| shared.lack_of_leader(&source)),
            );
        }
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
    /// Asks the brokers, and returns the position after the last committed record of each stream that has not
    /// stopped, and has a leader for each partition.
    pub fn survey(&self) -> Result<Position> {
        self.survey_in_full(&[])
    }

    /// As [`Self::survey`], but fails if a partition of one of `streams` has no leader.
    pub fn survey_in_full(&self, streams: &[StreamId]) -> Result<Position> {
        let _turn = self.surveying.lock();
        // In this order, so that the end is of no later topic than the manifest names.
        let (before, manifest) = (self.end().borrow().clone(), self.manifests.latest());
        let sources = Source::all(&manifest);
        let extents =
            self.cluster.extents(&sources.iter().map(|source| source.topic.name.as_str()).collect_vec())?;
        let own_extent =
            |Source { topic, .. }: &Source| extents.get(&topic.name).filter(|extent| extent.id == topic.id);
        let archived = |source: &Source, partition: Partition| {
            manifest.archives.get(&source.stream.id)?.checkpoints.get(&partition).copied()
        };

        let (mut asked, mut claims) = (BTreeMap::new(), BTreeSet::new());
        for source in &sources {
            let seen = self.seen.read();
            let seen = seen.get(&source.stream.id).filter(|seen| seen.gaps == source.topic.gaps);
            let leaders = own_extent(source).into_iter().flat_map(|extent| &extent.epochs);
            for (&partition, &leader) in leaders
                .filter(|(partition, _)| seen.is_none_or(|seen| !seen.cut_back.contains_key(partition)))
            {
                let epochs = seen.and_then(|seen| seen.epochs.get(&partition)).cloned().unwrap_or_default();
                let points = epochs.unconfirmed(leader, archived(source, partition));
                claims.extend(points.iter().map(|&point| (source.topic.name.as_str(), partition, point)));
                asked.insert((source.stream.id, partition), (leader, points));
            }
        }
        let refuted = epochs::refute(&self.cluster, claims)?;

        let (mut all, mut first_seen) = (self.seen.write(), BTreeSet::new());
        let mut earlier = std::mem::take(&mut *all);
        for source @ Source { stream, topic } in &sources {
            let known = earlier.remove(&stream.id).filter(|seen| seen.gaps == topic.gaps);
            let was_partial = known.as_ref().is_some_and(|seen| !seen.was_whole);
            let mut seen = Seen {
                extent: extents.get(&topic.name).cloned(),
                gaps: topic.gaps,
                ..known.unwrap_or_default()
            };
            for (&partition, offsets) in own_extent(source).into_iter().flat_map(|extent| &extent.partitions)
            {
                let asked = asked.get(&(stream.id, partition));
                let points = asked.into_iter().flat_map(|(_, points)| points);
                let diverged = points
                    .filter_map(|&point| refuted.get(&(topic.name.as_str(), partition, point)).copied());
                let is_short = topic.base(partition) + offsets.end < before.offset(stream.id, partition);
                match (diverged.chain(is_short.then_some(offsets.end)).min(), asked) {
                    (Some(cut), _) => _ = seen.cut_back.entry(partition).or_insert(cut),
                    (None, Some((leader, points))) => {
                        let end = Checkpoint { epoch: *leader, offset: offsets.end };
                        seen.epochs.entry(partition).or_default().advance(
                            end,
                            points,
                            archived(source, partition),
                        );
                    }
                    (None, None) => {}
                }
            }
            seen.was_whole |= own_extent(source).is_some_and(|extent| extent.leaderless.is_empty());
            first_seen.extend((was_partial && seen.was_whole).then_some(stream.id));
            all.insert(stream.id, seen);
        }
        drop(all);

        let (mut stable, mut refusal) = (Position::default(), None);
        for source @ Source { stream, topic } in &sources {
            let Some(extent) = own_extent(source) else { continue };
            if let Some(lack) = lack_of_leader(&topic.name, &extent.leaderless) {
                refusal = refusal.or(streams.contains(&stream.id).then_some(lack));
            } else if self.check(source).is_ok() {
                for (&partition, offsets) in &extent.partitions {
                    stable.set(stream.id, partition, topic.base(partition) + offsets.end);
                }
            }
        }
        // As at a start, the end of such a stream covers everything that is committed.
        if !first_seen.is_empty() {
            self.raise(&stable.only(|stream| first_seen.contains(&stream)));
            self.overtaken.store(true, Ordering::Relaxed);
        }
        refusal.map_or(Ok(stable), |lack| Err(failure("list offsets", lack)))
    }

    /// Fails unless what was `fetched` continues what was read before. Notes any damage that it ends at.
    pub fn vouch(&self, source: &Source, partition: Partition, fetched: &Fetched) -> Result<()> {
        let id = source.stream.id;
        let is_new = |reached: Checkpoint| {
            let all = self.seen.read();
            all.get(&id)
                .and_then(|seen| seen.epochs.get(&partition))
                .is_some_and(|epochs| !epochs.vouches_for(reached.epoch))
        };
        if fetched.reached.is_some_and(is_new) {
            self.survey()?;
            self.check(source)?;
            if fetched.reached.is_some_and(is_new) {
                return Err(failure(
                    format_args!("read {}", source.topic.name),
                    "a leader is changing; try again",
                ));
            }
        }
        if fetched.failure.is_some_and(is_damage) {
            let offset = fetched.chunk.offsets.end.saturating_sub(source.topic.base(partition));
            self.update_seen(source, |seen| seen.damage = Some((partition, offset)));
        }
        Ok(())
    }

    pub fn update_seen(&self, source: &Source, change: impl FnOnce(&mut Seen)) {
        if let Some(seen) =
            self.seen.write().get_mut(&source.stream.id).filter(|seen| seen.gaps == source.topic.gaps)
        {
            change(seen);
        }
    }

    /// Whether a stream has got its topic, or been given a fresh start, since the last survey.
    pub fn has_unsurveyed(&self) -> bool {
        let (sources, seen) = (Source::all(&self.manifests.latest()), self.seen.read());
        sources
            .iter()
            .any(|source| seen.get(&source.stream.id).is_none_or(|seen| seen.gaps != source.topic.gaps))
    }

    pub fn partitions(&self, source: &Source) -> Option<usize> {
        let seen = self.seen.read();
        let extent = seen.get(&source.stream.id)?.extent.as_ref()?;
        Some(extent.partitions.len() + extent.leaderless.len())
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
}
