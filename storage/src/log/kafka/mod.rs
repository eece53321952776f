//! Kafka as the log: one topic for each stream, and one JSON event in each record.
//!
//! A request is one transaction, and only committed records are read. The events follow from the records and
//! the manifest's [`Topic`](crate::manifest::Topic) alone, so every process and every layer finds the same
//! ones. Offsets have holes: markers, aborted, compacted and rejected records.
//!
//! Two threads run in each process. The [`follower`] decodes new records into the [`cache`] and moves the
//! end. The other makes a [`survey`] each second. A stream whose topic has lost records that were not
//! archived [`stops`], until an operator accepts the gap.

mod cache;
mod changelog;
mod chunk;
mod client;
mod epochs;
mod follower;
mod group;
mod header;
mod native;
mod producer;
mod reader;
mod registry;
mod stops;
mod survey;
#[cfg(test)]
mod tests;
mod topics;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use cache::Cache;
use chunk::Source;
use client::{Cluster, patiently};
use dovetail_formats::records::RecordDecoder;
use dovetail_shared_logic::catalog::{Share, Stream, StreamId};
use dovetail_shared_logic::{Error, Partition, Position, Result};
use parking_lot::{Condvar, Mutex, RwLock};
use reader::{Cursors, Reader};
use registry::Registry;
use survey::Seen;
use tokio::sync::watch;
use writer::{Part, Writer};

use super::Changelog;
use super::{Append, Log, Membership, Receipt, Stretches};
use crate::clock::Clock;
use crate::manifest::{Checkpoint, Manifest, Manifests};
use crate::{Backends, KafkaSettings};

/// How long an append waits to read its records back. Another producer's open transaction can hold them up.
const READ_BACK_TIME: Duration = Duration::from_secs(45);

pub struct KafkaLog {
    shared: Arc<Shared>,
    writer: Writer,
    namespace: String,
    identity: String,
    /// Ends the names of the topics that this process makes.
    salt: String,
    /// For each stream, the erasures seen so far, and the position before which its records are still to go.
    erased: Mutex<BTreeMap<StreamId, (u64, Option<Position>)>>,
    threads: Vec<std::thread::JoinHandle<()>>,
}

/// What the threads and the readers have in common.
struct Shared {
    cluster: Cluster,
    manifests: Arc<Manifests>,
    clock: Arc<Clock>,
    end: watch::Sender<Position>,
    cache: Mutex<Cache>,
    /// Signals that the follower has added to the cache, or that the end has moved.
    cached: Condvar,
    cursors: Cursors,
    registry: Option<Arc<Registry>>,
    /// The streams that have met a schema which the registry has not given yet.
    delayed: Mutex<BTreeSet<StreamId>>,
    seen: RwLock<BTreeMap<StreamId, Seen>>,
    /// Surveys take turns, so that an older one never replaces a newer.
    surveying: Mutex<()>,
    /// What is followed, in a process that has only the speed role.
    share: Option<Mutex<Arc<Share>>>,
    /// The end has been moved past the follower.
    overtaken: AtomicBool,
    stopping: Mutex<bool>,
    stopped: Condvar,
}

impl Shared {
    /// It covers whatever the latest manifest has archived, even if another process read that first.
    fn end(&self) -> watch::Receiver<Position> {
        self.raise(&self.manifests.latest().archived().logged());
        self.end.subscribe()
    }

    fn raise(&self, to: &Position) {
        if !self.end.borrow().covers(to) {
            self.end.send_modify(|end| *end = end.latest(to));
            // Taking the lock keeps the signal from falling between a waiter's look and its wait.
            let _cache = self.cache.lock();
            self.cached.notify_all();
        }
    }

    /// A source in this process waits to read back its events and its rejects, whoever keeps their views.
    fn follows(&self, stream: &Stream, partition: Partition) -> bool {
        self.share.as_ref().is_none_or(|share| share.lock().has(stream.id, partition))
            || stream.options.postgres.is_some()
            || stream.id == StreamId::REJECTS
    }

    fn decoder(&self, source: &Source) -> Result<RecordDecoder> {
        Ok(RecordDecoder::new(source.stream.clone())?.with_registry(self.registry.clone().map(|it| it as _)))
    }

    /// Notes that a stream's records could not be decoded, and says whether that is for want of a schema.
    fn postpone(&self, source: &Source) -> bool {
        let is_avro = source.stream.options.format.is_some();
        self.delayed.lock().extend(is_avro.then_some(source.stream.id));
        self.delay(source.stream.id).is_some()
    }

    fn delay(&self, stream: StreamId) -> Option<Error> {
        let mut delayed = self.delayed.lock();
        delayed.get(&stream)?;
        let delay =
            self.registry.as_ref().map_or_else(|| Some(needs_registry()), |registry| registry.delay());
        delayed.retain(|_| delay.is_some());
        delay
    }

    fn is_stopping(&self) -> bool {
        *self.stopping.lock()
    }

    fn pause(&self, time: Duration) {
        self.stopped.wait_while_for(&mut self.stopping.lock(), |stopping| !*stopping, time);
    }
}

impl KafkaLog {
    /// When this returns, the end covers everything that any process has acknowledged.
    pub fn open(
        settings: &KafkaSettings,
        backends: &Backends,
        identity: &str,
        manifests: Arc<Manifests>,
        clock: Arc<Clock>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            cluster: Cluster::connect(settings)?,
            manifests,
            clock,
            end: watch::Sender::default(),
            cache: Mutex::new(Cache::new(usize::try_from(backends.cache_bytes).unwrap_or(usize::MAX))),
            cached: Condvar::new(),
            cursors: Cursors::default(),
            registry: backends.schema_registry.as_ref().map(Registry::new).transpose()?,
            delayed: Mutex::default(),
            seen: RwLock::default(),
            surveying: Mutex::default(),
            share: (!backends.roles.batch && !backends.roles.serving).then(Mutex::default),
            overtaken: AtomicBool::new(false),
            stopping: Mutex::new(false),
            stopped: Condvar::new(),
        });
        let mut log = Self {
            writer: Writer::new(format!("{}.{identity}", backends.namespace)),
            namespace: backends.namespace.clone(),
            identity: identity.to_owned(),
            salt: format!("{:08x}", uuid::Uuid::new_v4().as_fields().0),
            erased: Mutex::default(),
            threads: Vec::new(),
            shared: shared.clone(),
        };
        let manifest = shared.manifests.commit(|manifest| log.attach(manifest))?;
        if backends.roles.serving && !Source::all(&manifest).is_empty() {
            // The partition that holds this process's transactions may have no leader. A request tries again.
            log.writer.start(&shared).unwrap_or_else(|error| tracing::error!("{error}"));
        }
        shared.raise(&log.acknowledged()?);
        let spawn = |name: &str, run: fn(&Arc<Shared>)| {
            let (thread, shared) = (std::thread::Builder::new().name(name.into()), shared.clone());
            // Computed columns are compiled and evaluated there.
            thread
                .stack_size(dovetail_shared_logic::statement::limits::STACK_BYTES)
                .spawn(move || run(&shared))
        };
        log.threads.push(spawn("kafka-follower", |shared| follower::run(shared))?);
        log.threads.push(spawn("kafka-survey", survey::run)?);
        Ok(log)
    }
}

impl Drop for KafkaLog {
    fn drop(&mut self) {
        *self.shared.stopping.lock() = true;
        self.shared.stopped.notify_all();
        // A thread's panic has been reported where it happened.
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Log for KafkaLog {
    fn append(&self, append: Append) -> Result<Receipt> {
        let Append { stream, events, rejects, key, reply } = append;
        if key.is_some() {
            return Err(Error::invalid(
                "Idempotency-Key is not supported for events on Kafka, and nothing was stored: leave it out, and \
                 give the stream a unique_key so that a repeated event counts once",
            ));
        }
        let mut parts = Vec::new();
        for (stream, batches) in [(stream, &events[..]), (StreamId::REJECTS, rejects.as_slice())] {
            if batches.iter().any(|batch| batch.num_rows() > 0) {
                let source = self.source(stream)?;
                self.shared.check(&source)?;
                if source.stream.options.format.is_some() {
                    return Err(Error::invalid(
                        "the stream's topic holds Avro, which JSON would spoil for its other readers: produce to the topic, or \
                         send a load",
                    ));
                }
                parts.push(Part::new(source, batches)?);
            }
        }
        let mut position = self.end().borrow().only(|id| id == stream);
        if !parts.is_empty() {
            position = position.latest(&self.writer.write(&self.shared, parts)?);
            // A commit is acknowledged before its markers are written. After them, every process can read it.
            let (shared, is_unread) =
                (&self.shared, |_: &mut Cache| !self.shared.end.borrow().covers(&position));
            shared.cached.wait_while_for(&mut shared.cache.lock(), is_unread, READ_BACK_TIME);
        }
        Ok(Receipt { position, reply, repeated: false })
    }

    fn end(&self) -> watch::Receiver<Position> {
        self.shared.end()
    }

    fn acknowledged_in_full(&self, streams: &[StreamId]) -> Result<Position> {
        let stable = patiently(|| self.shared.survey_in_full(streams))?;
        Ok(stable.latest(&self.end().borrow()))
    }

    fn read(
        &self,
        manifest: &Manifest,
        stream: StreamId,
        partition: Partition,
        offsets: Range<u64>,
    ) -> Result<Stretches> {
        // The topic of `system.rejects` may be newer than the reader's manifest.
        let source =
            Source::of(manifest, stream).or_else(|| Source::of(&self.shared.manifests.latest(), stream));
        let source = source.ok_or_else(|| Error::conflict("the stream was dropped"))?;
        Ok(Box::new(Reader { shared: self.shared.clone(), source, partition, offsets }))
    }

    fn count(&self, from: &Position, to: &Position) -> u64 {
        let cache = self.shared.cache.lock();
        let count =
            |(stream, partition, end)| cache.count(stream, partition, from.offset(stream, partition)..end);
        to.logged().iter().map(count).sum()
    }

    fn check(&self, manifest: &Manifest, stream: StreamId) -> Result<()> {
        Source::of(manifest, stream).map_or(Ok(()), |source| self.shared.check(&source))
    }

    fn delay(&self, stream: StreamId) -> Option<Error> {
        self.shared.delay(stream)
    }

    fn within_reach(&self, wanted: &Position) -> Position {
        let (manifest, mut reach) = (self.shared.manifests.latest(), wanted.clone());
        let archived = manifest.archived();
        let is_stuck =
            |source: &&Source| self.shared.check(source).is_err() || self.delay(source.stream.id).is_some();
        for source in Source::all(&manifest).iter().filter(is_stuck) {
            let cache = self.shared.cache.lock();
            for (stream, partition, end) in wanted.iter().filter(|&(stream, ..)| stream == source.stream.id) {
                let cached =
                    cache.reach(stream, &source.topic, partition, archived.offset(stream, partition));
                reach.set(stream, partition, cached.min(end));
            }
        }
        reach
    }

    /// Space is freed by the topics' retention, since others may read them too.
    fn trim(&self, unneeded: &Position) -> Result<()> {
        self.trim_erased(unneeded)
    }

    fn seal(&self) -> Result<()> {
        Ok(())
    }

    fn now(&self) -> i64 {
        self.shared.clock.now()
    }

    fn checkpoint(
        &self,
        manifest: &Manifest,
        stream: StreamId,
        partition: Partition,
        offset: u64,
    ) -> Option<Checkpoint> {
        let source = Source::of(manifest, stream)?;
        let offset = offset.checked_sub(source.topic.base(partition))?;
        self.shared.look(&source, |seen| seen.epochs.get(&partition)?.checkpoint(offset))
    }

    fn attach(&self, manifest: &mut Manifest) -> Result<()> {
        let is_new_avro =
            |stream: &Arc<Stream>| stream.options.format.is_some() && manifest.topic(stream.id).is_none();
        if self.shared.registry.is_none() && manifest.catalog.streams.values().any(is_new_avro) {
            return Err(needs_registry());
        }
        self.attach_topics(manifest)
    }

    fn delete_dropped(&self, earlier: &Manifest, later: &Manifest) {
        self.delete_topics(earlier, later);
    }

    fn accept_gap(&self, stream: StreamId) -> Result<Arc<Manifest>> {
        self.resume(stream)
    }

    fn create_changelog(&self, topic: &str) -> Result<()> {
        self.create_compacted(topic)
    }

    fn changelog(&self, topic: &str) -> Result<Box<dyn Changelog>> {
        Ok(Box::new(self.publisher(topic)?))
    }

    fn join_workers(&self) -> Result<Box<dyn Membership>> {
        Ok(Box::new(group::Group::join(&self.shared.cluster, &self.namespace, &self.identity)?))
    }

    fn confine(&self, share: &Arc<Share>) {
        self.shared.share.iter().for_each(|own| *own.lock() = share.clone());
    }

    fn name(&self) -> &'static str {
        "kafka"
    }
}

fn needs_registry() -> Error {
    Error::invalid("format = 'avro' needs a schema registry: start every process with --schema-registry")
}
