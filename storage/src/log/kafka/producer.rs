//! A transactional producer.
//!
//! Starting one aborts whatever an earlier one with the same id left open, and fences that one. So a producer
//! that has failed is simply dropped, and the next starts clean.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{DeliveryResult, Message};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, ProducerContext, PurgeConfig};

use super::client::{Cluster, RECORD_BYTES, TIMEOUT, failure, refused};

const POLL: Duration = Duration::from_millis(1);

/// Its opaque number is the sender's own, and comes back in [`Ends`].
pub type Outgoing<'a> = BaseRecord<'a, [u8], [u8], usize>;
/// The offset after the last record of each opaque number and partition.
pub type Ends = BTreeMap<(usize, i32), u64>;

#[derive(Default)]
struct Deliveries(Mutex<(Ends, Option<KafkaError>)>);

impl ClientContext for Deliveries {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility} {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = usize;

    fn delivery(&self, delivery: &DeliveryResult<'_>, number: usize) {
        let (ends, failure) = &mut *self.0.lock();
        match delivery.as_ref().map(|record| (record.partition(), u64::try_from(record.offset()))) {
            Ok((partition, Ok(offset))) => {
                let end = ends.entry((number, partition)).or_default();
                *end = (offset + 1).max(*end);
            }
            Ok(_) => _ = failure.get_or_insert(KafkaError::MessageProduction(RDKafkaErrorCode::NoOffset)),
            Err((error, _)) => _ = failure.get_or_insert(error.clone()),
        }
    }
}

pub struct Producer(BaseProducer<Deliveries>);

impl Producer {
    pub fn start(cluster: &Cluster, id: &str) -> Result<Self> {
        let producer: BaseProducer<_> = cluster
            .config(&[
                ("transactional.id", id),
                ("enable.idempotence", "true"),
                ("partitioner", "murmur2_random"),
                ("compression.type", "zstd"),
                ("compression.level", "1"),
                ("linger.ms", "2"),
                ("message.max.bytes", RECORD_BYTES),
                // This is how long a replica that dies for good can hold up readers.
                ("transaction.timeout.ms", "30000"),
                ("topic.metadata.refresh.interval.ms", "30000"),
            ])
            .create_with_context(Deliveries::default())
            .map_err(refused)?;
        // Otherwise the coordinator is looked for only on a timer.
        producer.client().fetch_cluster_id(TIMEOUT);
        producer.init_transactions(TIMEOUT).map_err(|error| failure("start transactions", error))?;
        Ok(Self(producer))
    }

    /// Commits all of `records` or none. Only an error of kind `Internal` leaves open which.
    pub fn commit<'a>(&self, records: impl Iterator<Item = Outgoing<'a>>) -> Result<Ends> {
        let ends = self.deliver(records).map_err(|error| self.abort(&error))?;
        let started = Instant::now();
        loop {
            match self.0.commit_transaction(TIMEOUT) {
                Ok(()) => return Ok(ends),
                Err(KafkaError::Transaction(error)) if error.txn_requires_abort() => {
                    return Err(self.abort(&KafkaError::Transaction(error)));
                }
                Err(KafkaError::Transaction(error))
                    if error.is_retriable() && started.elapsed() < 2 * TIMEOUT => {}
                Err(error) => {
                    let message =
                        format!("the records may or may not be stored: Kafka left the commit open: {error}");
                    return Err(Error::internal(message));
                }
            }
        }
    }

    fn deliver<'a>(&self, records: impl Iterator<Item = Outgoing<'a>>) -> Result<Ends, KafkaError> {
        let deliveries = &self.0.context().0;
        // Every record is reported on within the transaction's timeout, so no wait is endless.
        let wait = || {
            self.0.poll(POLL);
            deliveries.lock().1.take().map_or(Ok(()), Err)
        };
        self.0.begin_transaction()?;
        for mut record in records {
            while let Err((error, returned)) = self.0.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    return Err(error);
                }
                record = returned;
                wait()?;
            }
        }
        loop {
            wait()?;
            if self.0.in_flight_count() == 0 {
                return Ok(std::mem::take(&mut deliveries.lock().0));
            }
        }
    }

    /// If the abort fails too, the next start or the transaction's timeout does it.
    fn abort(&self, cause: &KafkaError) -> Error {
        self.0.purge(PurgeConfig::default().queue().inflight());
        let _ = self.0.flush(TIMEOUT / 10).and_then(|()| self.0.abort_transaction(TIMEOUT / 10));
        match cause.rdkafka_error_code() {
            Some(RDKafkaErrorCode::MessageSizeTooLarge) => Error::new(
                ErrorKind::TooLarge,
                "an event is larger than the topic takes: split it, or raise the topic's max.message.bytes",
            ),
            Some(RDKafkaErrorCode::InvalidTimestamp) => failure(
                "take the records, and stored none",
                "it refuses their timestamp; check this host's clock",
            ),
            _ => failure("take the records, and stored none", cause),
        }
    }
}
