//! A topic that benchmarks fill with events.

use std::time::Duration;

use futures::executor::block_on;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::harness::Deployment;

/// It is deleted on drop.
pub struct Topic {
    pub name: String,
    partitions: usize,
    kafka: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
}

impl Topic {
    pub fn new(deployment: &Deployment, partitions: usize) -> Self {
        let (name, mut kafka) = (deployment.variable("DOVETAIL_NAMESPACE").to_owned(), ClientConfig::new());
        kafka.set("bootstrap.servers", deployment.variable("DOVETAIL_KAFKA"));
        let admin: AdminClient<_> = kafka.create().unwrap();
        let new = NewTopic::new(&name, partitions as i32, TopicReplication::Fixed(1));
        block_on(admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        Self { name, partitions, kafka, admin }
    }

    /// Sends each line to the partition that `choose` gives for its number and its text. Partitions go round.
    pub fn produce(&self, lines: &[u8], choose: impl Fn(usize, &[u8]) -> usize) {
        let producer: BaseProducer = (self.kafka.clone())
            .set("compression.type", "zstd")
            .set("compression.level", "1")
            .set("enable.idempotence", "true")
            .set("delivery.report.only.error", "true")
            .set("linger.ms", "20")
            .create()
            .unwrap();
        let mut start = 0;
        for (number, end) in memchr::memchr_iter(b'\n', lines).enumerate() {
            let partition = (choose(number, &lines[start..end]) % self.partitions) as i32;
            let mut record =
                BaseRecord::<(), _>::to(&self.name).partition(partition).payload(&lines[start..end]);
            while let Err((error, returned)) = producer.send(record) {
                assert_eq!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::QueueFull), "{error}");
                producer.poll(Duration::from_millis(5));
                record = returned;
            }
            start = end + 1;
        }
        producer.flush(Duration::from_secs(120)).unwrap();
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        block_on(self.admin.delete_topics(&[&self.name], &AdminOptions::new())).ok();
    }
}

/// Moves to the next partition after so many events, as a sticky partitioner does.
pub fn sticky(number: usize, _: &[u8]) -> usize {
    number / 10_000
}
