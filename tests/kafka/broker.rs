//! A topic on the real broker, as another team's programs would use it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

use crate::harness::{Deployment, eventually};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Topic {
    pub name: String,
    config: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
}

impl Topic {
    pub fn named(deployment: &Deployment, name: &str) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", deployment.variable("DOVETAIL_KAFKA"));
        config.set("allow.auto.create.topics", "false");
        Self { name: name.into(), admin: config.create().unwrap(), config }
    }

    /// One of the deployment's own, which does not exist yet.
    pub fn absent(deployment: &Deployment, suffix: &str) -> Self {
        Self::named(deployment, &format!("{}-{suffix}", deployment.variable("DOVETAIL_NAMESPACE")))
    }

    pub fn new(deployment: &Deployment, partitions: i32) -> Self {
        let topic = Self::absent(deployment, "in");
        topic.create(partitions, "delete");
        topic
    }

    pub fn create(&self, partitions: i32, policy: &str) {
        let new =
            NewTopic::new(&self.name, partitions, TopicReplication::Fixed(1)).set("cleanup.policy", policy);
        block_on(self.admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the topic exists", || self.partitions() == partitions as usize);
    }

    /// Creates it with one partition on each of `brokers`.
    pub fn create_on(&self, brokers: &[&[i32]]) {
        let new = NewTopic::new(&self.name, brokers.len() as i32, TopicReplication::Variable(brokers));
        block_on(self.admin.create_topics([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the topic exists", || self.partitions() == brokers.len());
    }

    pub fn delete(&self) {
        block_on(self.admin.delete_topics(&[&self.name], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the topic is gone", || self.partitions() == 0);
    }

    pub fn grow(&self, partitions: usize) {
        let new = NewPartitions::new(&self.name, partitions);
        block_on(self.admin.create_partitions([&new], &AdminOptions::new())).unwrap().remove(0).unwrap();
        eventually("the partitions exist", || self.partitions() == partitions);
    }

    pub fn partitions(&self) -> usize {
        self.admin.inner().fetch_metadata(Some(&self.name), TIMEOUT).unwrap().topics()[0].partitions().len()
    }

    /// Does to the first partition what retention does.
    pub fn delete_before(&self, offset: i64) {
        let mut before = TopicPartitionList::new();
        before.add_partition_offset(&self.name, 0, Offset::Offset(offset)).unwrap();
        block_on(self.admin.delete_records(&before, &AdminOptions::new())).unwrap();
    }

    /// Sends records with the given keys and values, outside any transaction.
    pub fn send_keyed(&self, partition: i32, records: &[(Option<&str>, Option<&[u8]>)]) {
        let producer: BaseProducer = self.config.clone().set("enable.idempotence", "true").create().unwrap();
        for &(key, payload) in records {
            producer
                .send(BaseRecord { key, payload, ..BaseRecord::to(&self.name).partition(partition) })
                .unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    }

    /// Sends records with a key, a value and a timestamp in milliseconds.
    pub fn send_stamped(&self, partition: i32, records: &[(&str, Option<Value>, i64)]) {
        let producer: BaseProducer = self.config.clone().set("enable.idempotence", "true").create().unwrap();
        for (key, value, time) in records {
            let value = value.as_ref().map(Value::to_string);
            let record = BaseRecord::to(&self.name).partition(partition).key(*key).timestamp(*time);
            producer.send(BaseRecord { payload: value.as_ref(), ..record }).unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    }

    /// Sends an event for each value of the field `v`.
    pub fn send(&self, partition: i32, values: &[i64]) {
        let events: Vec<_> = values.iter().map(|v| format!(r#"{{"v": {v}}}"#)).collect();
        self.send_keyed(
            partition,
            &events.iter().map(|event| (None, Some(event.as_bytes()))).collect::<Vec<_>>(),
        );
    }

    /// Sends one event in a transaction, which is left open.
    pub fn begin(&self, v: i64) -> Transaction {
        let id = format!("{}-{v}", self.name);
        let producer: BaseProducer = self.config.clone().set("transactional.id", id).create().unwrap();
        producer.init_transactions(TIMEOUT).unwrap();
        producer.begin_transaction().unwrap();
        producer.send(BaseRecord::<(), _>::to(&self.name).payload(&format!(r#"{{"v": {v}}}"#))).unwrap();
        producer.flush(TIMEOUT).unwrap();
        Transaction(producer)
    }

    /// The key and the value of each committed record of the first partition.
    pub fn records(&self) -> Vec<(String, Option<Value>)> {
        let mut config = self.config.clone();
        config.set("group.id", &self.name).set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        let consumer: BaseConsumer = config.set("enable.auto.commit", "false").create().unwrap();
        let mut first = TopicPartitionList::new();
        first.add_partition_offset(&self.name, 0, Offset::Beginning).unwrap();
        consumer.assign(&first).unwrap();
        let next = || match consumer.poll(TIMEOUT).unwrap() {
            Err(KafkaError::PartitionEOF(_)) => None,
            record => {
                let record = record.unwrap();
                let key = String::from_utf8_lossy(record.key().unwrap_or_default()).into_owned();
                Some((key, record.payload().map(|value| serde_json::from_slice(value).unwrap())))
            }
        };
        std::iter::from_fn(next).collect()
    }

    /// What compaction would leave, tombstones aside.
    pub fn table(&self) -> Value {
        let last: BTreeMap<_, _> = self.records().into_iter().collect();
        last.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

pub struct Transaction(BaseProducer);

impl Transaction {
    pub fn commit(self) {
        self.0.commit_transaction(TIMEOUT).unwrap();
    }

    pub fn abort(self) {
        self.0.abort_transaction(TIMEOUT).unwrap();
    }
}
