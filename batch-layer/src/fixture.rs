//! A data folder with one stream, for the tests of archiving, compaction and clean-up.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use dovetail_formats::{Decoder, Format, OnError};
use dovetail_shared_logic::Position;
use dovetail_shared_logic::catalog::{Column, ColumnType, Stream, StreamId, StreamOptions};
use dovetail_storage::Storage;
use dovetail_storage::log::Append;
use dovetail_storage::manifest::{Manifest, MasterFile};
use dovetail_storage::master::MasterReader;
use tempfile::TempDir;

use crate::archive::Archiver;

pub const STREAM: StreamId = StreamId(1);

pub struct Fixture {
    pub storage: Storage,
    _folder: TempDir,
}

impl Fixture {
    /// Defines the stream `e (ts, n)`.
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let fixture = Self { storage: Storage::open(folder.path(), 0).unwrap(), _folder: folder };
        fixture.define(&[("ts", ColumnType::Timestamp), ("n", ColumnType::BigInt)]);
        fixture
    }

    /// Declares the field `double`, which every event carries.
    pub fn add_column(&self) {
        self.define(&[
            ("ts", ColumnType::Timestamp),
            ("n", ColumnType::BigInt),
            ("double", ColumnType::BigInt),
        ]);
    }

    fn define(&self, columns: &[(&str, ColumnType)]) {
        let column =
            |&(name, kind): &(&str, _)| Column { name: name.into(), kind, not_null: false, computed: None };
        let options = StreamOptions { event_time: Some("ts".into()), ..StreamOptions::default() };
        let columns = columns.iter().map(column).collect();
        let stream = Arc::new(Stream::new(STREAM, "e", columns, options));
        self.commit(|manifest| {
            Arc::make_mut(&mut manifest.catalog).streams.insert("e".into(), stream.clone());
        });
    }

    pub fn commit(&self, edit: impl Fn(&mut Manifest)) {
        let edit = |manifest: &mut Manifest| {
            edit(manifest);
            Ok(())
        };
        self.storage.manifests.commit(edit).unwrap();
    }

    /// Appends events of one date.
    pub fn send(&self, numbers: Range<i64>) -> Position {
        let event = |n| format!("{{\"ts\": \"2026-03-01\", \"n\": {n}, \"double\": {}}}\n", 2 * n);
        let decoder = Decoder::new(self.storage.manifests.latest().catalog.streams["e"].clone()).unwrap();
        let body: String = numbers.map(event).collect();
        let events = decoder.decode(Format::Json, body.into(), OnError::Refuse).unwrap().events;
        let append = Append { stream: STREAM, events, rejects: None, key: None, reply: ().into() };
        self.storage.log.append(append).unwrap().position
    }

    pub fn send_and_archive(&self, numbers: Range<i64>) {
        Archiver::new(self.storage.clone()).archive(&self.send(numbers)).unwrap();
    }

    pub fn files(&self) -> Vec<MasterFile> {
        self.storage.manifests.latest().files(STREAM).cloned().collect()
    }

    /// The sorted values of `column` in the master dataset.
    pub fn archived(&self, column: &str) -> Vec<i64> {
        let mut values = Vec::new();
        for file in self.files() {
            let reader = MasterReader::open(&self.storage.store, &file).unwrap();
            for batch in (0..reader.row_groups()).flat_map(|group| reader.read(group, &[column]).unwrap()) {
                values.extend(batch.unwrap()[column].as_primitive::<Int64Type>().iter().flatten());
            }
        }
        values.sort_unstable();
        values
    }
}
