//! Reading a range of offsets: from the cache, and from the brokers where it has a hole.
//!
//! What is fetched enters the cache, and those who fetch one partition take turns. So readers that go through
//! the same backlog share the work, and none fetches further ahead than it reads.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::compute::concat_batches;
use dovetail_formats::records::{RecordDecoder, Stretch};
use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Error, Partition, Result};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Shared;
use super::chunk::{self, Chunk, Source};
use super::client::{TIMEOUT, failure};
use super::native::Fetcher;

/// Chunks with fewer events than this are joined.
const SMALL_EVENTS: usize = 4096;
/// A reader waits this long for a follower that is about to bring what it wants.
const FOLLOWER_WAIT: Duration = Duration::from_millis(500);
const FOLLOWER_DISTANCE: u64 = 100_000;
const IDLE_CURSOR: Duration = Duration::from_secs(5);

/// A consumer that stands at an offset of one partition.
struct Cursor {
    source: Source,
    fetcher: Fetcher,
    decoder: RecordDecoder,
    next: u64,
    used: Instant,
}

type Parked = Arc<Mutex<Vec<Cursor>>>;

#[derive(Default)]
pub struct Cursors(Mutex<HashMap<(StreamId, Partition), Parked>>);

impl Cursors {
    pub fn close_idle(&self) {
        let all = self.0.lock().values().cloned().collect_vec();
        for mut parked in all.iter().filter_map(|parked| parked.try_lock()) {
            parked.retain(|cursor| cursor.used.elapsed() < IDLE_CURSOR);
        }
    }
}

pub struct Reader {
    pub shared: Arc<Shared>,
    pub source: Source,
    pub partition: Partition,
    pub offsets: Range<u64>,
}

impl Iterator for Reader {
    type Item = Result<Stretch>;

    fn next(&mut self) -> Option<Self::Item> {
        let stretch = self.stretch().transpose();
        if matches!(stretch, Some(Err(_))) {
            self.offsets.start = self.offsets.end;
        }
        stretch
    }
}

impl Reader {
    fn stretch(&mut self) -> Result<Option<Stretch>> {
        let (mut parts, mut events) = (Vec::<Stretch>::new(), 0);
        while !self.offsets.is_empty() && events < SMALL_EVENTS {
            let chunk = self.chunk()?;
            let part = chunk.slice(self.partition, &self.offsets);
            if parts.first().is_some_and(|first| {
                part.events.num_rows() >= SMALL_EVENTS || first.events.schema() != part.events.schema()
            }) {
                break;
            }
            self.offsets.start = chunk.offsets.end;
            let rows = part.events.num_rows() + part.rejects.as_ref().map_or(0, |rejects| rejects.num_rows());
            events += rows;
            parts.extend((rows > 0).then_some(part));
        }
        let Some(first) = parts.first() else { return Ok(None) };
        let rejects = parts.iter().flat_map(|part| &part.rejects).collect_vec();
        let rejects =
            rejects.first().map(|first| concat_batches(first.schema_ref(), rejects.iter().copied()));
        let events = concat_batches(first.events.schema_ref(), parts.iter().map(|part| &part.events))?;
        Ok(Some(Stretch { events, rejects: rejects.transpose()? }))
    }

    /// A chunk that holds the next offset.
    fn chunk(&self) -> Result<Arc<Chunk>> {
        if let Some(chunk) = self.cached(FOLLOWER_WAIT) {
            return Ok(chunk);
        }
        let (stream, shared) = (self.source.stream.id, &self.shared);
        let parked = shared.cursors.0.lock().entry((stream, self.partition)).or_default().clone();
        let mut parked = parked.lock();
        if let Some(chunk) = self.cached(Duration::ZERO) {
            return Ok(chunk);
        }
        shared.check(&self.source)?;
        let chunk = self.fetch(&mut parked).map_err(|error| {
            // A gap is the likely cause, and has the better message.
            let gap = shared.survey().ok().and_then(|_| shared.check(&self.source).err());
            gap.unwrap_or(error)
        })?;
        shared.cache.lock().insert(stream, self.partition, chunk.clone());
        Ok(chunk)
    }

    fn cached(&self, wait: Duration) -> Option<Arc<Chunk>> {
        let (stream, offset, deadline) = (self.source.stream.id, self.offsets.start, Instant::now() + wait);
        let mut cache = self.shared.cache.lock();
        loop {
            if let Some(chunk) = cache.get(stream, &self.source.topic, self.partition, offset) {
                return Some(chunk.clone());
            }
            let distance = offset.checked_sub(*cache.followed.get(&(stream, self.partition))?)?;
            if distance > FOLLOWER_DISTANCE || self.shared.cached.wait_until(&mut cache, deadline).timed_out()
            {
                return None;
            }
        }
    }

    fn fetch(&self, parked: &mut Vec<Cursor>) -> Result<Arc<Chunk>> {
        let (Source { stream, topic }, partition, next) = (&self.source, self.partition, self.offsets.start);
        let failed = |reason: &dyn std::fmt::Display| -> Error {
            failure(format_args!("read partition {} of {}", partition.0, topic.name), reason)
        };
        let mut cursor =
            match parked.iter().position(|cursor| cursor.next == next && cursor.source == self.source) {
                Some(index) => parked.swap_remove(index),
                None => {
                    let start = next.checked_sub(topic.base(partition));
                    let start = start.ok_or_else(|| failed(&"the offset is of an earlier topic"))?;
                    let fetcher =
                        Fetcher::open(&self.shared.cluster, &[(&topic.name, partition, start)], "10")?;
                    let decoder = self.shared.decoder(&self.source)?;
                    Cursor { source: self.source.clone(), fetcher, decoder, next, used: Instant::now() }
                }
            };
        let messages = cursor.fetcher.fetch(TIMEOUT).pop().unwrap_or_default();
        let fetched = chunk::decode(topic, &cursor.decoder, partition, next, &messages);
        let fetched = fetched.inspect_err(|_| _ = self.shared.postpone(&self.source))?;
        drop(messages);
        self.shared.vouch(&self.source, partition, &fetched)?;
        if fetched.chunk.offsets.is_empty() {
            return Err(match fetched.failure {
                Some(code) => failed(&code),
                None if fetched.at_end => failed(&"it ends before the offsets that are wanted"),
                None => failed(&"no broker answers"),
            });
        }
        if !self.shared.are_unchanged([&self.source])?.contains(&stream.id) {
            return Err(failed(&"the topic was deleted meanwhile"));
        }
        if !fetched.at_end && fetched.failure.is_none() {
            (cursor.next, cursor.used) = (fetched.chunk.offsets.end, Instant::now());
            parked.push(cursor);
        }
        Ok(Arc::new(fetched.chunk))
    }
}
