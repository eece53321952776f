//! Kafka clients: their settings, and the administrative calls.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::time::Duration;

use dovetail_shared_logic::{Error, Partition, Result};
use futures::executor::block_on;
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::native::{self, Description};
use crate::KafkaSettings;

/// How long the brokers get for one call.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// The largest record. It has room for the largest event that ingest takes.
pub const RECORD_BYTES: &str = "67108864";
/// The sizes of a record that a new topic is asked to take. Managed clusters cap it, so the last is their default.
const TOPIC_RECORD_BYTES: [Option<&str>; 4] = [Some(RECORD_BYTES), Some("20971520"), Some("8388608"), None];

/// The settings on which the guarantee rests, and which users therefore cannot change.
const FIXED: [&str; 13] = [
    "bootstrap.servers",
    "metadata.broker.list",
    "acks",
    "request.required.acks",
    "allow.auto.create.topics",
    "auto.offset.reset",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "isolation.level",
    "transactional.id",
];

pub fn failure(doing: impl Display, error: impl Display) -> Error {
    Error::unavailable(format!("Kafka failed to {doing}: {error}"))
}

/// Keeps the client's last complaint, which says more than the timeout that follows it.
#[derive(Default)]
pub struct Complaints(Mutex<Option<String>>);

impl ClientContext for Complaints {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility} {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.0.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for Complaints {}

/// A topic as the brokers have it now, in Kafka's own offsets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub id: String,
    /// From the first offset that is kept, to the first that an open transaction may hold.
    pub partitions: BTreeMap<Partition, Range<u64>>,
    /// The epochs of their leaders, where the brokers tell.
    pub epochs: BTreeMap<Partition, i32>,
    /// The other partitions, of which nothing is known.
    pub leaderless: BTreeSet<Partition>,
}

/// Says what is wrong if `topic` has `leaderless` partitions.
pub fn lack_of_leader(topic: &str, leaderless: &BTreeSet<Partition>) -> Option<String> {
    leaderless.first().map(|partition| format!("partition {} of {topic} has no leader", partition.0))
}

pub struct Cluster {
    settings: KafkaSettings,
    /// It never fetches, so its calls do not wait behind a long poll.
    control: BaseConsumer<Complaints>,
}

impl Cluster {
    pub fn connect(settings: &KafkaSettings) -> Result<Self> {
        let is_fixed =
            |name: &str, value: &str| FIXED.contains(&name) || name == "check.crcs" && value != "true";
        if let Some((name, _)) = settings.options.iter().find(|(name, value)| is_fixed(name, value)) {
            return Err(Error::invalid(format!(
                "Dovetail sets {name} itself: remove it from --kafka-option"
            )));
        }
        let control = config(settings, &[]).create_with_context(Complaints::default()).map_err(refused)?;
        let cluster = Self { settings: settings.clone(), control };
        match cluster.control.client().fetch_cluster_id(TIMEOUT) {
            Some(_) => Ok(cluster),
            None => Err(cluster.failure("answer", "check --kafka and --kafka-option")),
        }
    }

    /// `defaults` give way to the user's options.
    pub fn config(&self, defaults: &[(&str, &str)]) -> ClientConfig {
        config(&self.settings, defaults)
    }

    /// Empties the client's queue of logs and errors, and returns the last error.
    pub fn complaint(&self) -> Option<String> {
        while self.control.poll(Duration::from_millis(1)).is_some() {}
        self.control.context().0.lock().take()
    }

    fn failure(&self, doing: &str, error: impl Display) -> Error {
        match self.complaint() {
            Some(complaint) => failure(doing, format_args!("{error} ({complaint})")),
            None => failure(doing, error),
        }
    }

    /// Leaves out the topics that do not exist, or that this client may not read.
    pub fn describe(&self, topics: &[&str]) -> Result<BTreeMap<String, Description>> {
        native::describe(&self.control, topics).map_err(|error| self.failure("describe topics", error))
    }

    /// As [`Self::describe`].
    pub fn extents(&self, topics: &[&str]) -> Result<BTreeMap<String, Extent>> {
        let described = self.describe(topics)?;
        let offsets = |which| {
            let mut wanted = TopicPartitionList::new();
            for (name, description) in &described {
                description.led().for_each(|partition| _ = wanted.add_partition(name, partition.0));
            }
            wanted.set_all_offsets(which).map_err(|error| error.to_string())?;
            native::list_offsets(&self.control, &wanted)
        };
        let both = offsets(Offset::Beginning).and_then(|firsts| Ok((firsts, offsets(Offset::End)?)));
        let (firsts, ends) = both.map_err(|error| self.failure("list offsets", error))?;
        // Offsets are asked for by name, so they could be those of a successor.
        if self.describe(topics)? != described {
            return Err(failure("list offsets", "a topic changed meanwhile; try again"));
        }
        let extent = |(name, description): (String, Description)| {
            let (mut partitions, mut epochs) = (BTreeMap::new(), BTreeMap::new());
            for partition in description.led() {
                let place = (name.clone(), partition.0);
                let both = firsts.get(&place).zip(ends.get(&place));
                let (first, end) = both.ok_or_else(|| failure("list offsets", "a partition is missing"))?;
                partitions.insert(partition, first.offset..end.offset);
                epochs.extend((end.epoch >= 0).then_some((partition, end.epoch)));
            }
            Ok((name, Extent { id: description.id, partitions, epochs, leaderless: description.leaderless }))
        };
        described.into_iter().map(extent).collect()
    }

    /// Fails unless every partition has a leader.
    pub fn extent(&self, topic: &str) -> Result<Option<Extent>> {
        let extent = self.extents(&[topic])?.remove(topic);
        let lack = extent.as_ref().and_then(|extent| lack_of_leader(topic, &extent.leaderless));
        lack.map_or(Ok(extent), |lack| Err(failure("list offsets", lack)))
    }

    /// Makes the topic unless it exists, with the cluster's default partitions and replicas.
    pub fn create(&self, topic: &str, cleanup_policy: &str) -> Result<Extent> {
        self.create_with(topic, cleanup_policy, -1)
    }

    pub fn create_with(&self, topic: &str, cleanup_policy: &str, partitions: i32) -> Result<Extent> {
        if let Some(extent) = self.extent(topic)? {
            return Ok(extent);
        }
        let doing = format!("create the topic {topic}");
        let (admin, mut refusal) = (self.admin()?, None);
        for bytes in TOPIC_RECORD_BYTES {
            let mut new = NewTopic::new(topic, partitions, TopicReplication::Fixed(-1))
                .set("cleanup.policy", cleanup_policy)
                .set("message.timestamp.type", "CreateTime");
            new.config.extend(bytes.map(|bytes| ("max.message.bytes", bytes)));
            let outcomes = block_on(admin.create_topics([&new], &options()));
            let outcome = outcomes.map_err(|error| failure(&doing, error))?.pop();
            refusal = outcome.and_then(Result::err).map(|(_, code)| code);
            use RDKafkaErrorCode::{InvalidConfig, InvalidRequest, PolicyViolation};
            if !matches!(refusal, Some(PolicyViolation | InvalidConfig | InvalidRequest)) {
                break;
            }
        }
        match refusal {
            Some(code) if code != RDKafkaErrorCode::TopicAlreadyExists => Err(failure(doing, code)),
            // The brokers learn of it a moment after the controller.
            _ => patiently(|| self.extent(topic)?.ok_or_else(|| failure(&doing, "it did not appear"))),
        }
    }

    pub fn delete(&self, topic: &str) -> Result<()> {
        let doing = format!("delete the topic {topic}");
        let outcomes = block_on(self.admin()?.delete_topics(&[topic], &options()));
        match outcomes.map_err(|error| failure(&doing, error))?.pop() {
            Some(Err((_, code))) if code != RDKafkaErrorCode::UnknownTopicOrPartition => {
                Err(failure(doing, code))
            }
            _ => Ok(()),
        }
    }

    pub fn delete_before(&self, topic: &str, ends: impl Iterator<Item = (Partition, u64)>) -> Result<()> {
        let failed = |error| failure(format_args!("delete records of {topic}"), error);
        let mut before = TopicPartitionList::new();
        for (partition, end) in ends {
            before
                .add_partition_offset(topic, partition.0, Offset::Offset(end.cast_signed()))
                .map_err(failed)?;
        }
        if before.count() == 0 {
            return Ok(());
        }
        let outcomes = block_on(self.admin()?.delete_records(&before, &options())).map_err(failed)?;
        outcomes.elements().iter().try_for_each(|outcome| outcome.error().map_err(failed))
    }

    /// `None` if this client may not read the topic's settings.
    pub fn cleanup_policy(&self, topic: &str) -> Result<Option<String>> {
        let described =
            block_on(self.admin()?.describe_configs([&ResourceSpecifier::Topic(topic)], &options()));
        let described =
            described.map_err(|error| failure(format_args!("describe the topic {topic}"), error))?;
        let policy =
            described.iter().flatten().find_map(|settings| settings.get("cleanup.policy")?.value.clone());
        if policy.is_none() {
            tracing::warn!(
                "cannot check the cleanup.policy of {topic}: allow Dovetail DescribeConfigs on it"
            );
        }
        Ok(policy)
    }

    fn admin(&self) -> Result<AdminClient<Complaints>> {
        self.config(&[]).create_with_context(Complaints::default()).map_err(refused)
    }
}

/// Repeats a call that fails while leaders are being chosen.
pub fn patiently<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let started = std::time::Instant::now();
    loop {
        match call() {
            Err(_) if started.elapsed() < TIMEOUT => std::thread::sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

fn config(settings: &KafkaSettings, defaults: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("client.id", "dovetail").set("reconnect.backoff.max.ms", "1000").set("retry.backoff.ms", "20");
    // OpenSSL is built in, so it does not know where this system keeps its certificate authorities.
    config.set("ssl.ca.location", "probe");
    for (name, value) in defaults {
        config.set(*name, *value);
    }
    for (name, value) in &settings.options {
        config.set(name, value);
    }
    config.set("bootstrap.servers", &settings.brokers).set("allow.auto.create.topics", "false");
    config
}

/// The library's own message would repeat the value, which may be a password.
pub fn refused(error: KafkaError) -> Error {
    Error::invalid(match error {
        KafkaError::ClientConfig(_, _, name, _) => {
            format!("librdkafka has no setting {name}, or refuses its value: check --kafka-option")
        }
        other => format!("{other}: check --kafka-option"),
    })
}
