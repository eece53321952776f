//! The life of a stream's topic: getting one, following its changes, going on after a gap, being erased and
//! dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_shared_logic::catalog::{Stream, StreamId};
use dovetail_shared_logic::{Error, Partition, Position, Result};
use uuid::Uuid;

use super::KafkaLog;
use super::chunk::Source;
use super::client::{Extent, patiently};
use crate::log::Log;
use crate::manifest::{Archive, Manifest, Topic};

/// When offsets start again, positions leap past any that another process can have reached in the old topic.
const LEAP: u64 = 1 << 32;
/// How long the archiver gets to save what is still cached, before a gap is accepted.
const SAVING_TIME: Duration = Duration::from_secs(10);

impl KafkaLog {
    /// Gives each new stream of `manifest` its topic, and fixes the offsets from which added columns and revisions count.
    /// It belongs in the commit that changes the catalog.
    pub(super) fn attach_topics(&self, manifest: &mut Manifest) -> Result<()> {
        let catalog = manifest.catalog.clone();
        for stream in catalog.all_streams() {
            match manifest.topic(stream.id).cloned() {
                Some(topic) => self.follow_changes(manifest, Source { stream: stream.clone(), topic })?,
                // Most deployments never skip an event, so that topic is made on first use.
                None if stream.id == StreamId::REJECTS || stream.frozen.is_some() => {}
                None => self.attach_new(manifest, stream)?,
            }
        }
        Ok(())
    }

    /// The stream's topic, which is made now if it has none.
    pub(super) fn source(&self, stream: StreamId) -> Result<Source> {
        let dropped = || Error::not_found("the stream was dropped");
        if let Some(source) = Source::of(&self.shared.manifests.latest(), stream) {
            return Ok(source);
        }
        let manifest = self.shared.manifests.commit(|manifest| {
            let stream = manifest.catalog.stream(stream).ok_or_else(dropped)?.clone();
            if manifest.topic(stream.id).is_none() { self.attach_new(manifest, &stream) } else { Ok(()) }
        })?;
        Source::of(&manifest, stream).ok_or_else(dropped)
    }

    fn attach_new(&self, manifest: &mut Manifest, stream: &Stream) -> Result<()> {
        let (name, extent) = match &stream.options.topic {
            Some(name) => (name.clone(), self.existing(stream, name)?),
            // The salt keeps a deployment that starts afresh off the topics of its predecessor.
            None => {
                let name = format!("{}.{}.{}.{}", self.namespace, stream.name, stream.id, self.salt);
                let extent = self.shared.cluster.create(&name, "delete")?;
                (name, extent)
            }
        };
        let archive = manifest.archive_mut(stream.id);
        let mark = format!("{:08x}", Uuid::new_v4().as_fields().0);
        let topic = Topic { name, mark, columns: stream.columns.len(), ..Topic::default() };
        resume(archive, topic, &extent);
        Ok(())
    }

    fn existing(&self, stream: &Stream, name: &str) -> Result<Extent> {
        let cluster = &self.shared.cluster;
        let extent = patiently(|| cluster.extent(name))?.ok_or_else(|| {
            Error::invalid(format!("there is no topic {name}, or Dovetail may not read it: create it first"))
        })?;
        if stream.options.primary_key.is_empty()
            && cluster.cleanup_policy(name)?.is_some_and(|policy| policy.contains("compact"))
        {
            return Err(Error::invalid(format!(
                "the topic {name} is compacted, so it keeps only the last record of each key: give the \
                 stream {} a primary_key",
                stream.name
            )));
        }
        Ok(extent)
    }

    fn follow_changes(&self, manifest: &mut Manifest, source: Source) -> Result<()> {
        let (id, mut topic) = (source.stream.id, Topic::clone(&source.topic));
        let revisions = source.stream.revision();
        let declared = source.stream.columns.len() + source.stream.dropped_before(revisions);
        let additions = declared.saturating_sub(topic.columns);
        if (additions, revisions) == (topic.additions.len(), topic.revisions.len()) {
            return Ok(());
        }
        let from = self.acknowledged_in_full(&[id])?.latest(&manifest.archived()).only(|stream| stream == id);
        self.shared.check(&source)?;
        let from: BTreeMap<_, _> = from.iter().map(|(_, partition, offset)| (partition, offset)).collect();
        topic.additions.resize(additions, from.clone());
        topic.revisions.resize(revisions, from);
        manifest.archive_mut(id).topic = Some(Arc::new(topic));
        Ok(())
    }

    /// Lets a stopped stream go on with what its topic holds now. Returns the manifest that says so.
    pub(super) fn resume(&self, stream: StreamId) -> Result<Arc<Manifest>> {
        let (shared, started) = (&self.shared, Instant::now());
        patiently(|| shared.survey())?;
        let source =
            Source::of(&shared.manifests.latest(), stream).filter(|source| shared.gap(source).is_some());
        let source = source.ok_or_else(|| Error::conflict("the stream has no gap to accept"))?;
        let end = self.end().borrow().only(|id| id == stream);
        let cached = self.within_reach(&end);
        while !shared.manifests.latest().archived().covers(&cached) && started.elapsed() < SAVING_TIME {
            shared.pause(Duration::from_millis(50));
        }
        let cut_back = shared.look(&source, |seen| Some(seen.cut_back.clone())).unwrap_or_default();
        let extent = match source.is_own() {
            true => shared.cluster.create(&source.topic.name, "delete")?,
            false => self.existing(&source.stream, &source.topic.name)?,
        };
        let manifest = shared.manifests.commit(|manifest| {
            if manifest.topic(stream) != Some(&source.topic) {
                return Err(Error::conflict("the stream changed in the meantime: look at its status again"));
            }
            let mut topic = Topic { gaps: source.topic.gaps + 1, ..Topic::clone(&source.topic) };
            let archive = manifest.archive_mut(stream);
            archive
                .checkpoints
                .retain(|partition, _| extent.id == topic.id && !cut_back.contains_key(partition));
            if extent.id != topic.id {
                leap(archive, &mut topic, &extent, |_, _| 0);
            } else if !cut_back.is_empty() {
                let end = |partition: Partition| cut_back.get(&partition).copied().unwrap_or(u64::MAX);
                leap(archive, &mut topic, &extent, |partition, archived| archived.min(end(partition)));
            }
            resume(archive, topic, &extent);
            Ok(())
        })?;
        tracing::warn!("the stream {} goes on after a gap in {}", source.stream.name, source.topic.name);
        // As at a start, the end then covers everything that is committed.
        shared.raise(&patiently(|| shared.survey())?);
        Ok(manifest)
    }

    /// Deletes the topics that Dovetail made for streams which `earlier` has and `later` has not.
    pub(super) fn delete_topics(&self, earlier: &Manifest, later: &Manifest) {
        for source in Source::all(earlier) {
            if source.is_own()
                && later.catalog.stream(source.stream.id).is_none()
                && let Err(error) = self.shared.cluster.delete(&source.topic.name)
            {
                tracing::warn!("{error}; delete it by hand");
            }
        }
    }

    /// After a `DELETE`, removes the archived records from the topic, if Dovetail made it.
    pub(super) fn trim_erased(&self, unneeded: &Position) -> Result<()> {
        let (manifest, mut erased) = (self.shared.manifests.latest(), self.erased.lock());
        for source in Source::all(&manifest).into_iter().filter(Source::is_own) {
            let (id, topic) = (source.stream.id, &source.topic);
            let erasures = manifest.archives.get(&id).map_or(0, |archive| archive.erasures);
            let (known, pending) = erased.entry(id).or_default();
            if *known != erasures {
                (*known, *pending) = (erasures, Some(manifest.archived().only(|stream| stream == id)));
            }
            let is_due = |before: &&Position| unneeded.covers(&before.logged());
            if let Some(before) = pending.as_ref().filter(is_due)
                && self.shared.check(&source).is_ok()
                && self.shared.lack_of_leader(&source).is_none()
            {
                let partitions = (0..).map(Partition).take(self.shared.partitions(&source).unwrap_or(0));
                let ends = partitions.map(|p| (p, before.offset(id, p).saturating_sub(topic.base(p))));
                self.shared.cluster.delete_before(&topic.name, ends)?;
                *pending = None;
            }
        }
        Ok(())
    }
}

/// Renumbers every partition. `next` gives Kafka's offset to go on from, given the one that was archived.
fn leap(archive: &mut Archive, topic: &mut Topic, extent: &Extent, next: impl Fn(Partition, u64) -> u64) {
    let mut archived: BTreeMap<_, _> = extent.partitions.keys().map(|&partition| (partition, 0)).collect();
    archived.extend(archive.offsets.iter().filter(|(partition, _)| partition.is_logged()));
    for (partition, archived) in archived {
        let next = next(partition, archived.saturating_sub(topic.base(partition)));
        topic.bases.insert(partition, archived + LEAP);
        archive.offsets.insert(partition, archived + LEAP + next);
    }
}

/// Counts the offsets that the topic no longer has as archived.
fn resume(archive: &mut Archive, topic: Topic, extent: &Extent) {
    for (&partition, kept) in &extent.partitions {
        let archived = archive.offsets.entry(partition).or_default();
        *archived = (topic.base(partition) + kept.start).max(*archived);
    }
    archive.topic = Some(Arc::new(Topic { id: extent.id.clone(), ..topic }));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_lost_end_positions_rise_and_no_archived_record_is_read_again() {
        let [cut, whole] = [Partition(0), Partition(1)];
        let mut archive = Archive { offsets: [(cut, 9), (whole, 4)].into(), ..Archive::default() };
        let extent = Extent { partitions: [(cut, 0..7), (whole, 0..6)].into(), ..Extent::default() };
        let mut topic = Topic::default();
        leap(&mut archive, &mut topic, &extent, |partition, archived| {
            archived.min(extent.partitions[&partition].end)
        });
        resume(&mut archive, topic.clone(), &extent);
        assert!(archive.offsets.values().all(|&offset| offset > LEAP));
        assert_eq!([cut, whole].map(|partition| archive.offsets[&partition] - topic.base(partition)), [7, 4]);
    }
}
