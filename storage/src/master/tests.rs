use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::Int64Type;
use dovetail_shared_logic::catalog::{Column, ColumnType, Stream, StreamId, StreamOptions};
use dovetail_shared_logic::{ErrorKind, Partition, Result};
use itertools::Itertools;
use tempfile::TempDir;

use super::*;
use crate::manifest::{Manifests, MasterFile};
use crate::store::{LocalStore, Store};

const DAY: i64 = 86_400_000_000;

fn store() -> (TempDir, Arc<dyn Store>) {
    let folder = tempfile::tempdir().unwrap();
    let store = Arc::new(LocalStore::open(folder.path()).unwrap());
    (folder, store)
}

fn stream(columns: &[(&str, ColumnType)]) -> Stream {
    let column =
        |&(name, kind): &(&str, _)| Column { name: name.into(), kind, not_null: false, computed: None };
    let options = StreamOptions { event_time: Some("ts".into()), ..StreamOptions::default() };
    Stream::new(StreamId(3), "e", columns.iter().map(column).collect(), options)
}

fn wide() -> Stream {
    stream(&[("ts", ColumnType::Timestamp), ("a.b", ColumnType::Text), ("added", ColumnType::Int)])
}

/// Events of [`wide`] from before its last column, at offsets from 0.
fn events(times: impl IntoIterator<Item = i64>) -> RecordBatch {
    let times: ArrayRef = Arc::new(TimestampMicrosecondArray::from_iter_values(times).with_timezone("UTC"));
    let offsets = 0..times.len() as i64;
    RecordBatch::try_from_iter([
        (hidden::OFFSET, Arc::new(Int64Array::from_iter_values(offsets.clone())) as ArrayRef),
        ("a.b", Arc::new(StringArray::from_iter_values(offsets.map(|n| (n % 7).to_string())))),
        (hidden::INGESTED_AT, times.clone()),
        ("ts", times),
    ])
    .unwrap()
}

fn write(store: &Arc<dyn Store>, stream: &Stream, events: &RecordBatch) -> Result<Vec<MasterFile>> {
    let writer = Manifests::open(store.clone(), Arc::default())?.writer()?;
    let mut master = MasterWriter::new(store, &writer, stream, Partition::FIRST);
    for start in (0..events.num_rows()).step_by(16_384) {
        master.write(&events.slice(start, 16_384.min(events.num_rows() - start)))?;
    }
    master.finish()
}

fn read(store: &Arc<dyn Store>, file: &MasterFile, columns: &[&str]) -> Result<Vec<RecordBatch>> {
    let reader = MasterReader::open(store, file)?;
    let mut batches = Vec::new();
    for row_group in 0..reader.row_groups() {
        batches.extend(reader.read(row_group, columns)?.collect::<Result<Vec<_>>>()?);
    }
    Ok(batches)
}

fn offsets(store: &Arc<dyn Store>, file: &MasterFile) -> Vec<i64> {
    let batches = read(store, file, &[hidden::OFFSET]).unwrap();
    batches.iter().flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values().to_vec()).collect()
}

#[test]
fn events_are_filed_by_utc_date() {
    let (_folder, store) = store();
    let files = write(&store, &wide(), &events([5, -1, DAY - 1, i64::MAX, i64::MIN, 0])).unwrap();
    let folders = files.iter().map(|file| file.path.rsplit_once('/').unwrap().0).collect_vec();
    let expected = ["mixed", "1969-12-31", "1970-01-01"].map(|date| format!("master/stream=3/date={date}"));
    assert_eq!(folders, expected);
    assert_eq!(files.iter().map(|file| offsets(&store, file)).collect_vec(), [&[3, 4][..], &[1], &[0, 2, 5]]);
    let MasterFile { offsets, rows, min_time, max_time, .. } = files[2].clone();
    assert_eq!((offsets, rows, min_time, max_time), (0..6, 3, 0, DAY - 1));
}

#[test]
fn a_read_gives_the_named_columns_that_the_file_has() {
    let (_folder, store) = store();
    let events = events([1, 2]);
    let file = write(&store, &wide(), &events).unwrap().remove(0);
    let older = Stream { columns: wide().columns[..2].to_vec(), ..wide() };
    assert_eq!(MasterReader::open(&store, &file).unwrap().schema(), older.schema_with(&HIDDEN));
    let batch = read(&store, &file, &["added", "a.b"]).unwrap().remove(0);
    assert_eq!(batch.columns(), [events["a.b"].clone()]);
    assert_eq!(read(&store, &file, &[]).unwrap()[0].num_rows(), 2);
}

#[test]
fn a_column_that_the_stream_does_not_know_is_refused_not_dropped() {
    let (_folder, store) = store();
    let error = write(&store, &stream(&[("ts", ColumnType::Timestamp)]), &events([1])).unwrap_err();
    assert!(error.message.contains("a.b"), "{error}");
}

#[test]
fn wild_dates_make_few_files_and_ordered_history_one_a_day() {
    let (_folder, store) = store();
    let files = write(&store, &wide(), &events((0..20_000).map(|n| n * 7 % 5_000 * DAY))).unwrap();
    assert_eq!(files.len(), 33);
    assert!(files.iter().flat_map(|file| offsets(&store, file)).sorted().eq(0..20_000));

    let files = write(&store, &wide(), &events((0..40 * 2_048).map(|n| n / 2_048 * DAY))).unwrap();
    assert_eq!(files.iter().filter_map(|file| file.date).count(), 40);
}

#[test]
fn row_groups_are_bounded_and_know_their_offsets() {
    let (_folder, store) = store();
    let file = write(&store, &wide(), &events(0..300_000)).unwrap().remove(0);
    let reader = MasterReader::open(&store, &file).unwrap();
    let bounds = (0..reader.row_groups()).map(|group| reader.bounds(group, hidden::OFFSET).unwrap());
    assert_eq!(bounds.collect_vec(), [0..=262_143, 262_144..=299_999]);
    assert!(offsets(&store, &file).into_iter().eq(0..300_000));
}

#[test]
fn a_change_to_any_byte_that_is_read_is_reported_by_name() {
    let (folder, store) = store();
    let file = write(&store, &wide(), &events([1, 2, 3])).unwrap().remove(0);
    let (path, bytes) = (folder.path().join(&file.path), store.get(&file.path).unwrap().unwrap());
    let columns = [&["ts", "a.b"], &HIDDEN[..]].concat();
    // Nothing reads the four magic bytes at the start.
    for at in 4..=bytes.len() {
        let mut changed = bytes.clone();
        match changed.get_mut(at) {
            Some(byte) => *byte ^= 1,
            None => changed.truncate(at - 1),
        }
        std::fs::write(&path, changed).unwrap();
        let error = read(&store, &file, &columns).unwrap_err();
        assert!(error.kind == ErrorKind::Damaged && error.message.contains(&file.path), "{at}: {error}");
    }
}
