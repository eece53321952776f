//! Decoded chunks, which the speed layer, the archiver and queries share. The oldest go first.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use dovetail_shared_logic::catalog::StreamId;
use dovetail_shared_logic::{Partition, Position};

use super::chunk::Chunk;
use crate::manifest::Topic;

/// How long an archived chunk stays for those who still hold an earlier manifest.
const LINGER: Duration = Duration::from_secs(20);

type Start = (StreamId, Partition, u64);

pub struct Cache {
    chunks: BTreeMap<Start, Arc<Chunk>>,
    by_age: VecDeque<Start>,
    bytes: usize,
    budget: usize,
    /// The next offset of each partition that the follower is reading.
    pub followed: BTreeMap<(StreamId, Partition), u64>,
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        Self { chunks: BTreeMap::new(), by_age: VecDeque::new(), bytes: 0, budget, followed: BTreeMap::new() }
    }

    pub fn insert(&mut self, stream: StreamId, partition: Partition, chunk: Arc<Chunk>) {
        let start = (stream, partition, chunk.offsets.start);
        self.bytes += chunk.bytes();
        match self.chunks.insert(start, chunk) {
            Some(replaced) => self.bytes -= replaced.bytes(),
            None => self.by_age.push_back(start),
        }
        while self.bytes > self.budget
            && let Some(oldest) = self.by_age.pop_front()
        {
            self.bytes -= self.chunks.remove(&oldest).map_or(0, |chunk| chunk.bytes());
        }
    }

    /// A chunk that holds `offset`, decoded as `topic` would have it.
    pub fn get(
        &self,
        stream: StreamId,
        topic: &Topic,
        partition: Partition,
        offset: u64,
    ) -> Option<&Arc<Chunk>> {
        let (_, chunk) =
            self.chunks.range((stream, partition, 0)..=(stream, partition, offset)).next_back()?;
        (offset < chunk.offsets.end && topic.upholds(&chunk.topic, partition, chunk.offsets.end))
            .then_some(chunk)
    }

    /// How far the chunks reach from `offset` without a hole.
    pub fn reach(&self, stream: StreamId, topic: &Topic, partition: Partition, mut offset: u64) -> u64 {
        while let Some(chunk) = self.get(stream, topic, partition, offset) {
            offset = chunk.offsets.end;
        }
        offset
    }

    /// The events at `offsets`. Each offset that is not cached counts as one.
    pub fn count(&self, stream: StreamId, partition: Partition, mut offsets: Range<u64>) -> u64 {
        let last = (stream, partition, offsets.end);
        let before =
            self.chunks.range((stream, partition, 0)..=(stream, partition, offsets.start)).next_back();
        let first = before.map_or((stream, partition, offsets.start), |(start, _)| *start).min(last);
        let mut events = 0;
        for (_, chunk) in self.chunks.range(first..last) {
            let shared = offsets.start.max(chunk.offsets.start)..offsets.end.min(chunk.offsets.end);
            if !shared.is_empty() {
                events += shared.start - offsets.start + chunk.count(&shared) as u64;
                offsets.start = shared.end;
            }
        }
        events + offsets.end.saturating_sub(offsets.start)
    }

    /// Drops the chunks that are archived, or whose stream is gone, once they have lingered.
    pub fn expire(&mut self, archived: &Position, exists: impl Fn(StreamId) -> bool) {
        self.chunks.retain(|&(stream, partition, _), chunk| {
            let needed = exists(stream) && archived.offset(stream, partition) < chunk.offsets.end;
            let kept = needed || chunk.fetched.elapsed() < LINGER;
            self.bytes -= if kept { 0 } else { chunk.bytes() };
            kept
        });
        self.by_age.retain(|start| self.chunks.contains_key(start));
    }
}
