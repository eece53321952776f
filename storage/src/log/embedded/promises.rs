//! What the embedded log promises beyond the conformance suite: dense offsets, trimming and keys.

use std::path::Path;

use arrow::array::RecordBatch;
use dovetail_shared_logic::catalog::hidden;
use itertools::Itertools;

use super::*;
use crate::log::conformance::{A, B, all, batch, column, end, keyed, numbers, read, trim_everything};

fn open(folder: &Path) -> EmbeddedLog {
    EmbeddedLog::open(LocalStore::open(folder).unwrap(), Arc::default()).unwrap()
}

#[test]
fn small_records_are_joined_unless_their_schemas_differ() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    for n in 0..5 {
        let columns: &[&str] = if n < 3 { &["n"] } else { &["n", "added"] };
        log.append(Append { events: vec![batch(columns, n..n + 1)], ..numbers(A, 0..0) }).unwrap();
    }
    let batches = read(&log, A, 0..5).unwrap();
    assert_eq!(batches.iter().map(RecordBatch::num_rows).collect_vec(), [3, 2]);
    let names = batches[1].schema_ref().fields().iter().map(|field| field.name()).collect_vec();
    assert_eq!(names, ["n", "added", hidden::INGESTED_AT, hidden::PARTITION, hidden::OFFSET]);
}

#[test]
fn the_latest_records_are_read_alike_from_memory_and_from_their_file() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    for (stream, values) in [(A, 0..9_000), (B, 50..7_000), (A, 9_000..9_001), (A, 9_001..20_000)] {
        log.append(numbers(stream, values)).unwrap();
    }
    assert_eq!((all(&log, A), all(&log, B)), ((0..20_000).collect(), (50..7_000).collect()));
    let from_memory = read(&log, A, 8_000..12_000).unwrap();
    drop(log);
    assert_eq!(from_memory, read(&open(folder.path()), A, 8_000..12_000).unwrap());
}

#[test]
fn trimming_keeps_offsets_and_unarchived_events_and_reads_under_way() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    let archived = log.append(numbers(A, 0..4)).unwrap().position;
    log.append(numbers(B, 0..1)).unwrap();
    log.seal().unwrap();
    log.trim(&archived).unwrap();
    assert_eq!(all(&log, B), [0]);

    let under_way = log.read(&Manifest::default(), A, Partition::FIRST, 0..4).unwrap();
    trim_everything(&log);
    assert_eq!(column(&under_way.map(|read| read.unwrap().events).collect_vec(), "n"), [0, 1, 2, 3]);
    drop(log);

    let log = open(folder.path());
    assert_eq!(*log.end().borrow(), "1:0:4,2:0:1".parse::<Position>().unwrap());
    log.append(numbers(A, 4..6)).unwrap();
    assert_eq!(column(&read(&log, A, 4..6).unwrap(), "n"), [4, 5]);
    assert!(read(&log, A, 3..6).unwrap_err().message.contains("trimmed"));
}

#[test]
fn a_key_gets_its_first_reply_through_restarts_and_trims() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = open(folder.path());
    let first = log.append(keyed(A, 0..2, "key")).unwrap();
    assert!(!first.repeated && !log.append(keyed(B, 0..1, "key")).unwrap().repeated);
    for step in 0..6 {
        let again = log.append(keyed(A, 5..9, "key")).unwrap();
        assert_eq!((again.repeated, &again.position, &again.reply), (true, &first.position, &first.reply));
        if step % 2 == 0 {
            drop(log);
            log = open(folder.path());
        } else {
            trim_everything(&log);
        }
    }
    assert_eq!(end(&log, A), 2);
}

#[test]
fn concurrent_repeats_store_once() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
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
