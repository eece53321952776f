//! Appending: each request is within one transaction, which it shares with those that waited beside it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use chrono::Utc;
use dovetail_formats::records::Encoded;
use dovetail_shared_logic::{Error, ErrorKind, Partition, Position, Result};
use itertools::Itertools;
use parking_lot::Mutex;
use rdkafka::message::{self, OwnedHeaders};
use uuid::Uuid;

use super::Shared;
use super::chunk::Source;
use super::client::{failure, lack_of_leader};
use super::header::{self, Header};
use super::native::Description;
use super::producer::{Outgoing, Producer};

/// How far the arrival clock may be ahead of this host's, and still give records their timestamps.
const MOST_AHEAD_MILLIS: i64 = 1000;

/// What a request has for one stream.
pub struct Part {
    source: Source,
    encoded: Encoded,
}

impl Part {
    pub fn new(source: Source, events: &[RecordBatch]) -> Result<Self> {
        Ok(Self { encoded: Encoded::new(&source.stream, events)?, source })
    }

    /// Fails if the topic cannot take it. A record that waited for a leader would hold up every other request.
    fn check(&self, topics: &Topics) -> Result<()> {
        let Source { stream, topic } = &self.source;
        let Some(now) = topics.get(&topic.name).filter(|now| now.id == topic.id) else {
            return Err(Error::conflict(format!("the topic {} was deleted; nothing was stored", topic.name)));
        };
        match lack_of_leader(&topic.name, &now.leaderless) {
            Some(lack) if !stream.key().is_empty() || now.led().next().is_none() => {
                Err(failure("take the records, and stored none", lack))
            }
            _ => Ok(()),
        }
    }

    /// Records without a key stay together in `partition`, so that they keep their order.
    fn records(
        &self,
        number: usize,
        partition: i32,
        stamp: i64,
        arrival: i64,
    ) -> impl Iterator<Item = Outgoing<'_>> {
        let name = header::NAME.to_str().unwrap_or_default();
        let header = Header {
            mark: &self.source.topic.mark,
            revision: self.encoded.revision,
            columns: self.encoded.columns,
            quoted: self.encoded.quoted,
            request: Uuid::new_v4().as_u64_pair().1,
            records: self.encoded.records().len(),
            arrival: (arrival != stamp).then_some(arrival),
        };
        let header = header.to_string();
        self.encoded.records().map(move |(key, value)| Outgoing {
            topic: &self.source.topic.name,
            partition: key.is_none().then_some(partition),
            payload: Some(value),
            key,
            timestamp: Some(stamp),
            headers: Some(
                OwnedHeaders::new_with_capacity(1)
                    .insert(message::Header { key: name, value: Some(&header) }),
            ),
            delivery_opaque: number,
        })
    }
}

type Topics = BTreeMap<String, Description>;

struct Request {
    parts: Vec<Part>,
    outcome: OnceLock<Result<Position>>,
}

pub struct Writer {
    /// The transactional id. It lasts as long as the data folder, so a restart aborts what a crash left open.
    id: String,
    waiting: Mutex<Vec<Arc<Request>>>,
    turn: Mutex<Turn>,
}

#[derive(Default)]
struct Turn {
    producer: Option<Producer>,
    transactions: u32,
    /// The topics as they were when they were last written to.
    topics: Topics,
}

impl Writer {
    pub fn new(id: String) -> Self {
        Self { id, waiting: Mutex::default(), turn: Mutex::default() }
    }

    /// Ends any transaction of an earlier process.
    pub fn start(&self, shared: &Shared) -> Result<()> {
        self.turn.lock().producer = Some(Producer::start(&shared.cluster, &self.id)?);
        Ok(())
    }

    /// Returns the position just after the request's records, once they are committed.
    pub fn write(&self, shared: &Shared, parts: Vec<Part>) -> Result<Position> {
        let request = Arc::new(Request { parts, outcome: OnceLock::new() });
        self.waiting.lock().push(request.clone());
        let mut turn = self.turn.lock();
        if request.outcome.get().is_none() {
            let mut group = std::mem::take(&mut *self.waiting.lock());
            let parts = group.iter().flat_map(|request| &request.parts);
            let topics =
                shared.cluster.describe(&parts.map(|part| part.source.topic.name.as_str()).collect_vec());
            group.retain(|request| {
                let check = |topics| request.parts.iter().try_for_each(|part| part.check(topics));
                let checked = topics.as_ref().map_err(Clone::clone).and_then(check);
                checked.map_err(|error| _ = request.outcome.set(Err(error))).is_ok()
            });
            if let Ok(topics) = &topics
                && !group.is_empty()
            {
                self.settle(shared, &mut turn, topics, &group);
            }
        }
        request
            .outcome
            .get()
            .cloned()
            .unwrap_or_else(|| Err(Error::internal("a request was left unanswered")))
    }

    /// Each part of `group` has passed its check against `topics`.
    fn settle(&self, shared: &Shared, turn: &mut Turn, topics: &Topics, group: &[Arc<Request>]) {
        match self.commit(shared, turn, topics, group) {
            Ok(positions) => {
                group.iter().zip(positions).for_each(|(request, end)| _ = request.outcome.set(Ok(end)))
            }
            // One request is at fault, and the others must not fail with it.
            Err(error) if group.len() > 1 && error.kind == ErrorKind::TooLarge => {
                group.chunks(1).for_each(|alone| self.settle(shared, turn, topics, alone));
            }
            Err(error) => group.iter().for_each(|request| _ = request.outcome.set(Err(error.clone()))),
        }
    }

    fn commit(
        &self,
        shared: &Shared,
        turn: &mut Turn,
        topics: &Topics,
        group: &[Arc<Request>],
    ) -> Result<Vec<Position>> {
        let parts =
            group.iter().enumerate().flat_map(|(n, request)| request.parts.iter().map(move |part| (n, part)));
        let parts = parts.collect_vec();
        turn.transactions = turn.transactions.wrapping_add(1);
        let mut partitions = Vec::new();
        for (_, Part { source: Source { topic, .. }, .. }) in &parts {
            let now = &topics[&topic.name];
            // The producer would take a while to learn of new partitions, or of a new topic under the old
            // name.
            if turn.topics.insert(topic.name.clone(), now.clone()).is_some_and(|earlier| earlier != *now) {
                turn.producer = None;
            }
            let led = now.led().collect_vec();
            partitions.push(
                led.get(turn.transactions as usize % led.len().max(1)).map_or(0, |partition| partition.0),
            );
        }
        let producer = turn.producer.take().map_or_else(|| Producer::start(&shared.cluster, &self.id), Ok)?;
        // Kafka keeps milliseconds. Rounding up keeps each transaction later than everything before it.
        let wall = Utc::now().timestamp_millis();
        let arrival = wall.max(shared.clock.last() / 1000) + 1;
        // Brokers refuse a timestamp far in the future, where another host's clock may have put the arrival clock.
        let stamp = if arrival - wall > MOST_AHEAD_MILLIS { wall } else { arrival };
        let records = parts.iter().zip(partitions).enumerate();
        let ends = producer.commit(
            records.flat_map(|(n, ((_, part), partition))| part.records(n, partition, stamp, arrival)),
        )?;
        shared.clock.raise(arrival * 1000);
        turn.producer = Some(producer);

        let mut positions = vec![Position::default(); group.len()];
        for ((number, partition), end) in ends {
            let ((request, Part { source, .. }), partition) = (parts[number], Partition(partition));
            positions[request].set(source.stream.id, partition, source.topic.base(partition) + end);
        }
        Ok(positions)
    }
}
