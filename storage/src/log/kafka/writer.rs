//! Appending: each request is within one transaction, which it shares with those that waited beside it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use dovetail_shared_logic::decode::records::Encoded;
use dovetail_shared_logic::{Error, ErrorKind, Partition, Position, Result};
use itertools::Itertools;
use parking_lot::Mutex;
use rdkafka::message::{self, OwnedHeaders};
use uuid::Uuid;

use super::Shared;
use super::chunk::Source;
use super::header::{self, Header};
use super::native::Description;
use super::producer::{Outgoing, Producer};

/// What a request has for one stream.
pub struct Part {
    source: Source,
    encoded: Encoded,
    header: String,
}

impl Part {
    pub fn new(source: Source, events: &[RecordBatch]) -> Result<Self> {
        let encoded = Encoded::new(&source.stream, events)?;
        let header = Header {
            mark: &source.topic.mark,
            columns: encoded.columns,
            quoted: encoded.quoted,
            request: Uuid::new_v4().as_u64_pair().1,
            records: encoded.records().len(),
        };
        Ok(Self { header: header.to_string(), source, encoded })
    }

    /// Records without a key stay together in `partition`, so that they keep their order.
    fn records(&self, number: usize, partition: i32, millis: i64) -> impl Iterator<Item = Outgoing<'_>> {
        let name = header::NAME.to_str().unwrap_or_default();
        self.encoded.records().map(move |(key, value)| Outgoing {
            topic: &self.source.topic.name,
            partition: key.is_none().then_some(partition),
            payload: Some(value),
            key,
            timestamp: Some(millis),
            headers: Some(
                OwnedHeaders::new_with_capacity(1)
                    .insert(message::Header { key: name, value: Some(&self.header) }),
            ),
            delivery_opaque: number,
        })
    }
}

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
    topics: BTreeMap<String, Description>,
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
            let group = std::mem::take(&mut *self.waiting.lock());
            self.settle(shared, &mut turn, &group);
        }
        request
            .outcome
            .get()
            .cloned()
            .unwrap_or_else(|| Err(Error::internal("a request was left unanswered")))
    }

    fn settle(&self, shared: &Shared, turn: &mut Turn, group: &[Arc<Request>]) {
        match self.commit(shared, turn, group) {
            Ok(positions) => {
                group.iter().zip(positions).for_each(|(request, end)| _ = request.outcome.set(Ok(end)))
            }
            // One request is at fault, and the others must not fail with it.
            Err(error)
                if group.len() > 1 && matches!(error.kind, ErrorKind::TooLarge | ErrorKind::Conflict) =>
            {
                group.chunks(1).for_each(|alone| self.settle(shared, turn, alone));
            }
            Err(error) => group.iter().for_each(|request| _ = request.outcome.set(Err(error.clone()))),
        }
    }

    fn commit(&self, shared: &Shared, turn: &mut Turn, group: &[Arc<Request>]) -> Result<Vec<Position>> {
        let parts =
            group.iter().enumerate().flat_map(|(n, request)| request.parts.iter().map(move |part| (n, part)));
        let parts = parts.collect_vec();
        let names = parts.iter().map(|(_, part)| part.source.topic.name.as_str()).collect_vec();
        let described = shared.cluster.describe(&names)?;
        turn.transactions = turn.transactions.wrapping_add(1);
        let mut partitions = Vec::new();
        for (_, Part { source: Source { topic, .. }, .. }) in &parts {
            let Some(now) = described.get(&topic.name).filter(|now| now.id == topic.id) else {
                return Err(Error::conflict(format!(
                    "the topic {} was deleted; nothing was stored",
                    topic.name
                )));
            };
            // The producer would take a while to learn of new partitions, or of a new topic under the old
            // name.
            if turn.topics.insert(topic.name.clone(), now.clone()).is_some_and(|earlier| earlier != *now) {
                turn.producer = None;
            }
            partitions.push(turn.transactions.cast_signed().rem_euclid(now.partitions.max(1)));
        }
        let producer = turn.producer.take().map_or_else(|| Producer::start(&shared.cluster, &self.id), Ok)?;
        // Kafka keeps milliseconds. Rounding up keeps each transaction later than everything before it.
        let millis = shared.clock.now() / 1000 + 1;
        shared.clock.raise(millis * 1000);
        let records = parts.iter().zip(partitions).enumerate();
        let ends = producer
            .commit(records.flat_map(|(n, ((_, part), partition))| part.records(n, partition, millis)))?;
        turn.producer = Some(producer);

        let mut positions = vec![Position::default(); group.len()];
        for ((number, partition), end) in ends {
            let ((request, Part { source, .. }), partition) = (parts[number], Partition(partition));
            positions[request].set(source.stream.id, partition, source.topic.base(partition) + end);
        }
        Ok(positions)
    }
}
