//! What every [`Log`] must do. A backend runs it with `suite!(|scratch_folder| its_log)`; opening again with
//! the same folder is a restart.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use dovetail_shared_logic::catalog::{StreamId, hidden};
use dovetail_shared_logic::{Partition, Position, Result};
use itertools::Itertools;
use serde_json::json;

use super::{Append, Log};

macro_rules! suite {
    ($open:expr) => {
        $crate::log::conformance::suite!($open;
            any_range_reads_back_with_its_offsets,
            small_records_are_joined_unless_their_schemas_differ,
            rejects_are_stored_with_their_events,
            concurrent_appends_keep_their_events_together_and_arrive_in_order,
            trimming_keeps_offsets_and_unarchived_events_and_reads_under_way,
            a_key_gets_its_first_reply_through_restarts_and_trims,
            concurrent_repeats_store_once
        );
    };
    ($open:expr; $($case:ident),*) => {$(
        #[test]
        fn $case() {
            let folder = tempfile::tempdir().unwrap();
            $crate::log::conformance::$case(|| ($open)(folder.path()));
        }
    )*};
}
pub(crate) use suite;

pub const A: StreamId = StreamId(1);
pub const B: StreamId = StreamId(2);

fn batch(columns: &[&str], values: Range<i64>) -> RecordBatch {
    let values: ArrayRef = Arc::new(Int64Array::from_iter_values(values));
    RecordBatch::try_from_iter(columns.iter().map(|name| (name, values.clone()))).unwrap()
}

/// Events whose column `n` holds `values`.
pub fn numbers(stream: StreamId, values: Range<i64>) -> Append {
    Append { stream, events: vec![batch(&["n"], values)], rejects: None, key: None, reply: json!(null) }
}

pub fn keyed(stream: StreamId, values: Range<i64>, key: &str) -> Append {
    Append { key: Some(key.into()), reply: json!({"first": values.start}), ..numbers(stream, values) }
}

pub fn read(log: &impl Log, stream: StreamId, offsets: Range<u64>) -> Result<Vec<RecordBatch>> {
    log.read(stream, Partition::FIRST, offsets)?.collect()
}

pub fn end(log: &impl Log, stream: StreamId) -> u64 {
    log.end().borrow().offset(stream, Partition::FIRST)
}

fn column(batches: &[RecordBatch], name: &str) -> Vec<i64> {
    batches.iter().flat_map(|batch| batch[name].as_primitive::<Int64Type>().values().to_vec()).collect()
}

/// The column `n` of a stream that has not been trimmed.
pub fn all(log: &impl Log, stream: StreamId) -> Vec<i64> {
    column(&read(log, stream, 0..end(log, stream)).unwrap(), "n")
}

pub fn trim_everything(log: &impl Log) {
    log.seal().unwrap();
    let end = log.end().borrow().clone();
    log.trim(&end).unwrap();
}

pub fn any_range_reads_back_with_its_offsets<L: Log>(open: impl Fn() -> L) {
    let log = open();
    assert_eq!(log.append(numbers(A, 0..3)).unwrap().position.to_string(), "1:0:3");
    log.append(numbers(B, 50..52)).unwrap();
    assert_eq!(log.append(numbers(A, 3..3)).unwrap().position.to_string(), "1:0:3");
    let events = [3..5, 5..5, 5..8].map(|values| batch(&["n"], values)).into();
    assert_eq!(log.append(Append { events, ..numbers(A, 0..0) }).unwrap().position.to_string(), "1:0:8");
    drop(log);

    let log = open();
    for (start, end) in (0..=8).cartesian_product(0..=8) {
        let batches = read(&log, A, start as u64..end as u64).unwrap();
        assert_eq!(column(&batches, "n"), (start..end).collect_vec());
        assert_eq!(column(&batches, hidden::OFFSET), (start..end).collect_vec());
    }
    assert_eq!(all(&log, B), [50, 51]);
    assert!(read(&log, A, 7..9).is_err());
}

pub fn small_records_are_joined_unless_their_schemas_differ<L: Log>(open: impl Fn() -> L) {
    let log = open();
    for n in 0..5 {
        let columns: &[&str] = if n < 3 { &["n"] } else { &["n", "added"] };
        log.append(Append { events: vec![batch(columns, n..n + 1)], ..numbers(A, 0..0) }).unwrap();
    }
    let batches = read(&log, A, 0..5).unwrap();
    assert_eq!(batches.iter().map(RecordBatch::num_rows).collect_vec(), [3, 2]);
    let names = batches[1].schema_ref().fields().iter().map(|field| field.name()).collect_vec();
    assert_eq!(names, ["n", "added", hidden::INGESTED_AT, hidden::PARTITION, hidden::OFFSET]);
}

pub fn rejects_are_stored_with_their_events<L: Log>(open: impl Fn() -> L) {
    let log = open();
    log.append(Append { rejects: Some(batch(&["n"], 7..8)), ..numbers(A, 0..0) }).unwrap();
    let receipt = log.append(Append { rejects: Some(batch(&["n"], 8..10)), ..numbers(A, 0..1) }).unwrap();
    assert_eq!(receipt.position.to_string(), "0:0:3,1:0:1");
    drop(log);
    let log = open();
    assert_eq!((all(&log, A), all(&log, StreamId::REJECTS)), (vec![0], vec![7, 8, 9]));
}

pub fn concurrent_appends_keep_their_events_together_and_arrive_in_order<L: Log>(open: impl Fn() -> L) {
    let log = open();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let log = &log;
            scope.spawn(move || {
                for first in (thread * 50..(thread + 1) * 50).step_by(2) {
                    let position = log.append(numbers(A, first..first + 2)).unwrap().position;
                    let end = position.offset(A, Partition::FIRST);
                    assert_eq!(column(&read(log, A, end - 2..end).unwrap(), "n"), [first, first + 1]);
                    if first % 20 == 0 {
                        log.seal().unwrap();
                    }
                }
            });
        }
    });
    drop(log);
    let log = open();
    assert_eq!(all(&log, A).into_iter().sorted().collect_vec(), (0..200).collect_vec());
    let times = |batch: &RecordBatch| {
        batch[hidden::INGESTED_AT].as_primitive::<TimestampMicrosecondType>().values().to_vec()
    };
    let times = read(&log, A, 0..200).unwrap().iter().flat_map(times).dedup().collect_vec();
    assert!(times.len() == 100 && times.is_sorted() && times[99] < log.now());
}

pub fn trimming_keeps_offsets_and_unarchived_events_and_reads_under_way<L: Log>(open: impl Fn() -> L) {
    let log = open();
    let archived = log.append(numbers(A, 0..4)).unwrap().position;
    log.append(numbers(B, 0..1)).unwrap();
    log.seal().unwrap();
    log.trim(&archived).unwrap();
    assert_eq!(all(&log, B), [0]);

    let under_way = log.read(A, Partition::FIRST, 0..4).unwrap();
    trim_everything(&log);
    assert_eq!(column(&under_way.map(Result::unwrap).collect_vec(), "n"), [0, 1, 2, 3]);
    drop(log);

    let log = open();
    assert_eq!(*log.end().borrow(), "1:0:4,2:0:1".parse::<Position>().unwrap());
    log.append(numbers(A, 4..6)).unwrap();
    assert_eq!(column(&read(&log, A, 4..6).unwrap(), "n"), [4, 5]);
    assert!(read(&log, A, 3..6).unwrap_err().message.contains("trimmed"));
}

pub fn a_key_gets_its_first_reply_through_restarts_and_trims<L: Log>(open: impl Fn() -> L) {
    let mut log = open();
    let first = log.append(keyed(A, 0..2, "key")).unwrap();
    assert!(!first.repeated && !log.append(keyed(B, 0..1, "key")).unwrap().repeated);
    for step in 0..6 {
        let again = log.append(keyed(A, 5..9, "key")).unwrap();
        assert_eq!((again.repeated, &again.position, &again.reply), (true, &first.position, &first.reply));
        if step % 2 == 0 {
            drop(log);
            log = open();
        } else {
            trim_everything(&log);
        }
    }
    assert_eq!(end(&log, A), 2);
}

pub fn concurrent_repeats_store_once<L: Log>(open: impl Fn() -> L) {
    let log = open();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for n in 0..20 {
                    let receipt = log.append(keyed(A, n..n + 1, &n.to_string())).unwrap();
                    assert!(log.end().borrow().covers(&receipt.position));
                }
            });
        }
    });
    assert_eq!(all(&log, A), (0..20).collect_vec());
}
