//! What every [`Log`] must do. A backend runs it with `suite!([attribute] |scratch_folder| its_log)`. Opening
//! again with the same folder is a restart.
//!
//! The streams [`A`] and [`B`] have the `BIGINT` columns `n` and `added`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use dovetail_formats::{Reject, rejects_batch};
use dovetail_shared_logic::catalog::{StreamId, hidden};
use dovetail_shared_logic::{Partition, Result};
use itertools::Itertools;
use serde_json::json;

use super::{Append, Log};
use crate::manifest::Manifest;

macro_rules! suite {
    ([$($attribute:meta)?] $open:expr; $case:ident $(, $rest:ident)*) => {
        #[test]
        $(#[$attribute])?
        fn $case() {
            let folder = tempfile::tempdir().unwrap();
            $crate::log::conformance::$case(|| ($open)(folder.path()));
        }
        $crate::log::conformance::suite!([$($attribute)?] $open; $($rest),*);
    };
    ([$($attribute:meta)?] $open:expr;) => {};
    ([$($attribute:meta)?] $open:expr) => {
        $crate::log::conformance::suite!([$($attribute)?] $open;
            any_range_reads_back_with_its_offsets,
            events_from_both_sides_of_an_added_column_read_back,
            rejects_are_stored_with_their_events,
            concurrent_appends_keep_their_events_together_and_arrive_in_order,
            trimming_keeps_the_end_and_the_events_that_are_needed,
            a_key_is_honoured_or_refused_but_never_ignored
        );
    };
}
pub(crate) use suite;

pub const A: StreamId = StreamId(1);
pub const B: StreamId = StreamId(2);

pub fn batch(columns: &[&str], values: Range<i64>) -> RecordBatch {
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
    log.read(&Manifest::default(), stream, Partition::FIRST, offsets)?.map_ok(|read| read.events).collect()
}

pub fn end(log: &impl Log, stream: StreamId) -> u64 {
    log.end().borrow().offset(stream, Partition::FIRST)
}

pub fn column(batches: &[RecordBatch], name: &str) -> Vec<i64> {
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
    let times = read(&log, A, 0..end(&log, A)).unwrap().iter().flat_map(times).dedup().collect_vec();
    assert!(times.is_sorted() && times.last() < Some(&log.now()));
}

pub fn any_range_reads_back_with_its_offsets<L: Log>(open: impl Fn() -> L) {
    let log = open();
    assert_eq!(log.append(numbers(A, 0..3)).unwrap().position.to_string(), "1:0:3");
    log.append(numbers(B, 50..52)).unwrap();
    assert!(log.append(numbers(A, 3..3)).unwrap().position.offset(A, Partition::FIRST) >= 3);
    let events = [3..5, 5..5, 5..8].map(|values| batch(&["n"], values)).into();
    let last = log.append(Append { events, ..numbers(A, 0..0) }).unwrap().position;
    assert!(log.end().borrow().covers(&last) && log.acknowledged().unwrap().covers(&last));
    drop(log);

    let log = open();
    let last = end(&log, A);
    let offsets = column(&read(&log, A, 0..last).unwrap(), hidden::OFFSET);
    assert!(offsets.len() == 8 && offsets.is_sorted_by(|a, b| a < b), "{offsets:?}");
    for (start, end) in (0..=last).cartesian_product(0..=last) {
        let batches = read(&log, A, start..end).unwrap();
        let inside = (0..).zip(&offsets).filter(|(_, offset)| (start..end).contains(&offset.cast_unsigned()));
        let expected: (Vec<i64>, Vec<i64>) = inside.unzip();
        let [from, to] = [start, end].map(|offset| [(A, Partition::FIRST, offset)].into_iter().collect());
        assert_eq!(log.count(&from, &to), expected.0.len() as u64);
        assert_eq!((column(&batches, "n"), column(&batches, hidden::OFFSET)), expected);
    }
    assert_eq!(all(&log, B), [50, 51]);
    assert!(read(&log, A, last - 1..last + 1).is_err());
}

pub fn events_from_both_sides_of_an_added_column_read_back<L: Log>(open: impl Fn() -> L) {
    let log = open();
    log.append(numbers(A, 0..2)).unwrap();
    log.append(Append { events: vec![batch(&["n", "added"], 2..4)], ..numbers(A, 0..0) }).unwrap();
    let batches = read(&log, A, 0..end(&log, A)).unwrap();
    let added = batches.iter().filter_map(|batch| batch.column_by_name("added"));
    assert_eq!(
        added.flat_map(|values| values.as_primitive::<Int64Type>().iter().flatten()).collect_vec(),
        [2, 3]
    );
    assert_eq!(column(&batches, "n"), [0, 1, 2, 3]);
}

pub fn rejects_are_stored_with_their_events<L: Log>(open: impl Fn() -> L) {
    let on_lines = |lines: Range<u64>| {
        let reject = |line| Reject { line, column: None, message: "bad".into(), event: "{".into() };
        Some(rejects_batch("a", &lines.map(reject).collect_vec()).unwrap())
    };
    let log = open();
    log.append(Append { rejects: on_lines(7..8), ..numbers(A, 0..0) }).unwrap();
    let after = log.append(Append { rejects: on_lines(8..10), ..numbers(A, 0..1) }).unwrap().position;
    drop(log);
    let log = open();
    let before =
        |stream, name| column(&read(&log, stream, 0..after.offset(stream, Partition::FIRST)).unwrap(), name);
    assert_eq!((before(A, "n"), before(StreamId::REJECTS, "line")), (vec![0], vec![7, 8, 9]));
}

pub fn trimming_keeps_the_end_and_the_events_that_are_needed<L: Log>(open: impl Fn() -> L) {
    let log = open();
    let archived = log.append(numbers(A, 0..4)).unwrap().position;
    log.seal().unwrap();
    log.append(numbers(B, 0..1)).unwrap();
    log.trim(&archived).unwrap();
    drop(log);

    let log = open();
    log.append(numbers(A, 4..6)).unwrap();
    assert_eq!(column(&read(&log, A, 4..end(&log, A)).unwrap(), "n"), [4, 5]);
    assert_eq!(all(&log, B), [0]);
}

pub fn a_key_is_honoured_or_refused_but_never_ignored<L: Log>(open: impl Fn() -> L) {
    let log = open();
    match [0..2, 5..9].map(|values| log.append(keyed(A, values, "key"))) {
        [Ok(first), Ok(again)] => assert_eq!((again.reply, all(&log, A)), (first.reply, vec![0, 1])),
        [first, again] => {
            assert!(
                [first, again].iter().all(|outcome| outcome
                    .as_ref()
                    .unwrap_err()
                    .message
                    .contains("unique_key"))
            );
            assert_eq!(end(&log, A), 0);
        }
    }
}
