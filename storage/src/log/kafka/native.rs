//! The calls of librdkafka that its Rust wrapper lacks: topic ids, leader epochs, many offsets in one request,
//! and records in batches, with the topic and the offset at which a partition ends. All of Dovetail's use of it
//! is here.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::time::{Duration, Instant};

use dovetail_shared_logic::{Partition, Result};
use rdkafka::TopicPartitionList;
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use rdkafka::bindings::*;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;

use super::client::{Cluster, Complaints, TIMEOUT, failure, refused};
use crate::manifest::Checkpoint;

/// One fetch hands over at most this many records, or a little more than this many bytes.
const FETCH_RECORDS: usize = 65_536;
const FETCH_BYTES: usize = 32 << 20;
/// How long an administrative request waits before the brokers are asked who should get it.
const REDIRECT_MILLIS: c_int = 500;

/// A pointer that is not NULL, and the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    fn new(pointer: *mut T, free: unsafe extern "C" fn(*mut T)) -> Result<Self, String> {
        if pointer.is_null() { Err("librdkafka refused the call".into()) } else { Ok(Self(pointer, free)) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else frees the pointer.
        unsafe { (self.1)(self.0) }
    }
}

/// # Safety
/// `start` is NULL, or points to `count` values that outlive `'a`.
unsafe fn slice<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// # Safety
/// `start` is NULL, or points to a C string.
unsafe fn text(start: *const c_char) -> String {
    if start.is_null() { String::new() } else { unsafe { CStr::from_ptr(start) }.to_string_lossy().into() }
}

/// Sends an administrative request, and waits for its successful result.
fn call(
    client: &BaseConsumer<Complaints>,
    kind: rd_kafka_admin_op_t,
    send: impl FnOnce(*mut rd_kafka_t, *mut rd_kafka_AdminOptions_t, *mut rd_kafka_queue_t),
) -> Result<Owned<rd_kafka_event_t>, String> {
    let (client, millis) = (client.client().native_ptr(), TIMEOUT.as_millis() as c_int);
    let mut complaint = [0; 128];
    // SAFETY: the client outlives the call, and the request copies the options.
    unsafe {
        let queue = Owned::new(rd_kafka_queue_new(client), rd_kafka_queue_destroy)?;
        let options = Owned::new(rd_kafka_AdminOptions_new(client, kind), rd_kafka_AdminOptions_destroy)?;
        rd_kafka_AdminOptions_set_request_timeout(options.0, millis, complaint.as_mut_ptr(), complaint.len());
        send(client, options.0, queue.0);
        let started = Instant::now();
        let event = loop {
            let event = rd_kafka_queue_poll(queue.0, REDIRECT_MILLIS);
            if !event.is_null() || started.elapsed() > 2 * TIMEOUT {
                break Owned::new(event, rd_kafka_event_destroy)?;
            }
            // The request waits for the broker last named as the controller, even if that is gone. Any other
            // broker's answer names a live one.
            let mut metadata = ptr::null();
            if rd_kafka_metadata(client, 0, ptr::null_mut(), &mut metadata, REDIRECT_MILLIS)
                == RD_KAFKA_RESP_ERR_NO_ERROR
            {
                rd_kafka_metadata_destroy(metadata);
            }
        };
        match rd_kafka_event_error(event.0) {
            RD_KAFKA_RESP_ERR_NO_ERROR => Ok(event),
            _ => Err(text(rd_kafka_event_error_string(event.0))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub id: String,
    pub partitions: i32,
    /// The partitions that no broker serves.
    pub leaderless: BTreeSet<Partition>,
}

impl Description {
    pub fn led(&self) -> impl Iterator<Item = Partition> + '_ {
        (0..self.partitions).map(Partition).filter(|partition| !self.leaderless.contains(partition))
    }
}

pub fn describe(
    client: &BaseConsumer<Complaints>,
    topics: &[&str],
) -> Result<BTreeMap<String, Description>, String> {
    // librdkafka refuses a name that is given twice.
    let names: BTreeSet<_> = topics.iter().filter_map(|&name| CString::new(name).ok()).collect();
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let (mut described, mut count) = (BTreeMap::new(), 0);
    if names.is_empty() {
        return Ok(described);
    }
    // SAFETY: the names outlive the request, and what is read of the result lives as long as `event`.
    unsafe {
        let collection = rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let collection = Owned::new(collection, rd_kafka_TopicCollection_destroy)?;
        let kind = rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let event = call(client, kind, |client, options, queue| {
            let refusal = rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
            drop(Owned::new(refusal, rd_kafka_error_destroy));
            rd_kafka_DescribeTopics(client, collection.0, options, queue);
        })?;
        let all =
            rd_kafka_DescribeTopics_result_topics(rd_kafka_event_DescribeTopics_result(event.0), &mut count);
        for &topic in slice(all, count) {
            match rd_kafka_error_code(rd_kafka_TopicDescription_error(topic)) {
                RD_KAFKA_RESP_ERR_NO_ERROR => {}
                RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED => {
                    continue;
                }
                other => return Err(RDKafkaErrorCode::from(other).to_string()),
            }
            let mut allowed = 0;
            let operations = rd_kafka_TopicDescription_authorized_operations(topic, &mut allowed);
            // A broker that does not say gives no list at all.
            let read = rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_READ;
            if !operations.is_null() && !slice(operations, allowed).contains(&read) {
                continue;
            }
            let (id, mut partitions) = (rd_kafka_TopicDescription_topic_id(topic), 0);
            let infos = rd_kafka_TopicDescription_partitions(topic, &mut partitions);
            let leaderless = (slice(infos, partitions).iter())
                .filter(|&&info| rd_kafka_TopicPartitionInfo_leader(info).is_null())
                .map(|&info| Partition(rd_kafka_TopicPartitionInfo_partition(info)))
                .collect();
            let halves = [rd_kafka_Uuid_most_significant_bits(id), rd_kafka_Uuid_least_significant_bits(id)];
            let id = format!("{:016x}{:016x}", halves[0], halves[1]);
            let description = Description { id, partitions: partitions as i32, leaderless };
            described.insert(text(rd_kafka_TopicDescription_name(topic)), description);
        }
    }
    Ok(described)
}

/// The first or the last stable offset of each partition, as `wanted` says. The last comes with the leader's epoch,
/// which is negative if the broker does not say.
pub fn list_offsets(
    client: &BaseConsumer<Complaints>,
    wanted: &TopicPartitionList,
) -> Result<BTreeMap<(String, i32), Checkpoint>, String> {
    let (mut offsets, mut count) = (BTreeMap::new(), 0);
    if wanted.count() == 0 {
        return Ok(offsets);
    }
    // SAFETY: the request copies `wanted`, and what is read of the result lives as long as `event`.
    unsafe {
        let event =
            call(client, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_LISTOFFSETS, |client, options, queue| {
                let committed = rd_kafka_IsolationLevel_t::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED;
                drop(Owned::new(
                    rd_kafka_AdminOptions_set_isolation_level(options, committed),
                    rd_kafka_error_destroy,
                ));
                rd_kafka_ListOffsets(client, wanted.ptr(), options, queue);
            })?;
        let all = rd_kafka_ListOffsets_result_infos(rd_kafka_event_ListOffsets_result(event.0), &mut count);
        for &info in slice(all, count) {
            let found = &*rd_kafka_ListOffsetsResultInfo_topic_partition(info);
            let place = (text(found.topic), found.partition);
            match (found.err, u64::try_from(found.offset)) {
                (RD_KAFKA_RESP_ERR_NO_ERROR, Ok(offset)) => offsets.insert(
                    place,
                    Checkpoint { epoch: rd_kafka_topic_partition_get_leader_epoch(found), offset },
                ),
                (error, _) => return Err(format!("{}: {}", place.0, RDKafkaErrorCode::from(error))),
            };
        }
    }
    Ok(offsets)
}

/// Reads committed records of fixed partitions. It joins no group, and stores no offset in Kafka.
pub struct Fetcher {
    // In the order in which they must be freed.
    started: Vec<(Owned<rd_kafka_topic_t>, i32)>,
    queue: Owned<rd_kafka_queue_t>,
    consumer: BaseConsumer<Complaints>,
}

// SAFETY: librdkafka's handles may be used from any thread.
unsafe impl Send for Fetcher {}

impl Fetcher {
    /// Each of `starts` names another partition. The end of one is noticed `poll_ms` after its last record.
    pub fn open(cluster: &Cluster, starts: &[(&str, Partition, u64)], poll_ms: &str) -> Result<Self> {
        let consumer: BaseConsumer<_> = cluster
            .config(&[
                ("isolation.level", "read_committed"),
                ("auto.offset.reset", "error"),
                ("check.crcs", "true"),
                ("enable.auto.commit", "false"),
                ("enable.auto.offset.store", "false"),
                ("enable.partition.eof", "true"),
                ("fetch.wait.max.ms", poll_ms),
                ("fetch.queue.backoff.ms", "10"),
                ("fetch.error.backoff.ms", "100"),
                ("queued.max.messages.kbytes", "32768"),
            ])
            .create_with_context(Complaints::default())
            .map_err(refused)?;
        let (client, failed) = (consumer.client().native_ptr(), |error| failure("start reading", error));
        // SAFETY: the client is alive.
        let queue =
            Owned::new(unsafe { rd_kafka_queue_new(client) }, rd_kafka_queue_destroy).map_err(failed)?;
        let mut fetcher = Self { started: Vec::new(), queue, consumer };
        for partitions in starts.chunk_by(|a, b| a.0 == b.0) {
            let name = partitions[0].0;
            // Otherwise the leaders are looked up only on a timer.
            fetcher
                .consumer
                .fetch_metadata(Some(name), TIMEOUT)
                .map_err(|error| failed(error.to_string()))?;
            let name = CString::new(name).map_err(|error| failed(error.to_string()))?;
            for &(_, Partition(partition), offset) in partitions {
                // SAFETY: the client and the queue outlive the topic, whose reading `drop` stops.
                unsafe {
                    let topic = rd_kafka_topic_new(client, name.as_ptr(), ptr::null_mut());
                    let topic = Owned::new(topic, rd_kafka_topic_destroy).map_err(failed)?;
                    if rd_kafka_consume_start_queue(topic.0, partition, offset.cast_signed(), fetcher.queue.0)
                        != 0
                    {
                        return Err(failed(RDKafkaErrorCode::from(rd_kafka_last_error()).to_string()));
                    }
                    fetcher.started.push((topic, partition));
                }
            }
        }
        Ok(fetcher)
    }

    /// Goes to each checkpoint, and has the leader confirm it. The partition's next message tells the outcome:
    /// see [`Message::truncation`].
    pub fn validate(&self, checkpoints: &[(&str, Partition, Checkpoint)]) -> Result<()> {
        let failed = |error: String| failure("check leader epochs", error);
        let list = TopicPartitionList::new();
        // SAFETY: the list copies each name, an element is set before the next is added, and the client is alive.
        unsafe {
            for &(topic, Partition(partition), Checkpoint { epoch, offset }) in checkpoints {
                let topic = CString::new(topic).map_err(|error| failed(error.to_string()))?;
                let element = rd_kafka_topic_partition_list_add(list.ptr(), topic.as_ptr(), partition);
                (*element).offset = offset.cast_signed();
                rd_kafka_topic_partition_set_leader_epoch(element, epoch);
            }
            let client = self.consumer.client().native_ptr();
            let error = rd_kafka_seek_partitions(client, list.ptr(), TIMEOUT.as_millis() as c_int);
            if let Ok(error) = Owned::new(error, rd_kafka_error_destroy) {
                return Err(failed(text(rd_kafka_error_string(error.0))));
            }
        }
        list.elements()
            .iter()
            .try_for_each(|element| element.error().map_err(|error| failed(error.to_string())))
    }

    /// Waits for a message, then takes those that have come with it. They are listed by their places in
    /// `starts`.
    pub fn fetch(&self, wait: Duration) -> Vec<Vec<Message<'_>>> {
        while self.consumer.poll(Duration::ZERO).is_some() {}
        let mut by_start: Vec<Vec<Message>> = self.started.iter().map(|_| Vec::new()).collect();
        let (mut taken, mut records, mut bytes, mut place) = ([ptr::null_mut(); 256], 0, 0, 0);
        while records < FETCH_RECORDS && bytes < FETCH_BYTES {
            let (millis, room) = if records == 0 { (wait.as_millis() as c_int, 1) } else { (0, taken.len()) };
            // SAFETY: `taken` has room for as many, and each message that it gets is ours to free.
            let count =
                unsafe { rd_kafka_consume_batch_queue(self.queue.0, millis, taken.as_mut_ptr(), room) };
            if count <= 0 {
                break;
            }
            for &raw in &taken[..count.cast_unsigned()] {
                let message = Message(Owned(raw, rd_kafka_message_destroy), PhantomData);
                let fields = message.fields();
                (records, bytes) = (records + 1, bytes + fields.len);
                let is_its =
                    |(topic, number): &(Owned<_>, i32)| topic.0 == fields.rkt && *number == fields.partition;
                if !self.started.get(place).is_some_and(is_its) {
                    let Some(found) = self.started.iter().position(is_its) else { continue };
                    place = found;
                }
                by_start[place].push(message);
            }
        }
        by_start
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        for (topic, partition) in &self.started {
            // SAFETY: each was started, and no message outlives the fetcher.
            unsafe { rd_kafka_consume_stop(topic.0, *partition) };
        }
    }
}

pub struct Message<'a>(Owned<rd_kafka_message_t>, PhantomData<&'a Fetcher>);

pub enum Content {
    /// A record at this offset.
    Record(u64),
    /// Nothing can be read yet from this offset on.
    End(u64),
    Failure(RDKafkaErrorCode),
}

impl Message<'_> {
    fn fields(&self) -> &rd_kafka_message_t {
        // SAFETY: the message is alive until `self` is dropped.
        unsafe { &*self.0.0 }
    }

    pub fn content(&self) -> Content {
        match (self.fields().err, self.fields().offset.cast_unsigned()) {
            (RD_KAFKA_RESP_ERR_NO_ERROR, offset) => Content::Record(offset),
            (RD_KAFKA_RESP_ERR__PARTITION_EOF, offset) => Content::End(offset),
            (error, _) => Content::Failure(error.into()),
        }
    }

    /// Whether it is a record before `offset`, or the end of the partition there.
    pub fn is_before(&self, offset: u64) -> bool {
        matches!(self.content(), Content::Record(at) | Content::End(at) if at < offset)
    }

    /// The epoch of the leader that wrote the record, or a negative number.
    pub fn epoch(&self) -> i32 {
        // SAFETY: the message is alive.
        unsafe { rd_kafka_message_leader_epoch(self.0.0) }
    }

    /// If this says that the partition was cut back, the offset at which. librdkafka has that only in its text.
    pub fn truncation(&self) -> Option<u64> {
        let Content::Failure(RDKafkaErrorCode::AutoOffsetReset) = self.content() else { return None };
        // SAFETY: the message is alive, and is an error.
        let reason = unsafe { text(rd_kafka_message_errstr(self.0.0)) };
        let (_, rest) = reason.split_once("broker end offset is ")?;
        rest.split(' ').next()?.parse().ok()
    }

    pub fn key(&self) -> &[u8] {
        // SAFETY: the key lives as long as the message.
        unsafe { slice(self.fields().key.cast_const().cast(), self.fields().key_len) }
    }

    /// `None` for a tombstone.
    pub fn value(&self) -> Option<&[u8]> {
        let rd_kafka_message_t { payload, len, .. } = *self.fields();
        // SAFETY: the value lives as long as the message.
        (!payload.is_null()).then(|| unsafe { slice(payload.cast_const().cast(), len) })
    }

    /// In microseconds.
    pub fn time(&self) -> i64 {
        // SAFETY: the message is alive, and the kind of timestamp need not be asked for.
        unsafe { rd_kafka_message_timestamp(self.0.0, ptr::null_mut()) }.saturating_mul(1000)
    }

    pub fn header(&self, name: &CStr) -> Option<&[u8]> {
        let (mut headers, mut value, mut length) = (ptr::null_mut(), ptr::null::<c_void>(), 0);
        // SAFETY: the headers belong to the message, and are looked into only if it has some.
        unsafe {
            (rd_kafka_message_headers(self.0.0, &mut headers) == RD_KAFKA_RESP_ERR_NO_ERROR
                && rd_kafka_header_get_last(headers, name.as_ptr(), &mut value, &mut length)
                    == RD_KAFKA_RESP_ERR_NO_ERROR)
                .then(|| slice(value.cast(), length))
        }
    }
}
