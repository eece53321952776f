//! The events of a stream between two positions: from the master dataset where they are archived, and from
//! the log where not. They come in no particular order, since no view depends on one.

use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, OnceLock};

use arrow::array::{
    ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int32Type, Int64Type, Schema, SchemaRef, TimestampMicrosecondType};
use dovetail_formats::Decoder;
use dovetail_shared_logic::catalog::{Stream, StreamId, hidden, revision_of};
use dovetail_shared_logic::{Error, Partition, Position, Result};
use dovetail_storage::Storage;
use dovetail_storage::log::Batches;
use dovetail_storage::manifest::{Manifest, MasterFile};
use dovetail_storage::master::MasterReader;
use itertools::Itertools;

use crate::bounds::Times;

/// Larger stretches are cut into pieces of about this many events.
const PIECE_EVENTS: u64 = 1 << 19;

/// Events that one thread reads.
#[derive(Clone, Debug)]
pub enum Piece {
    /// Every `of`-th row group of a file, from number `first`.
    Master {
        file: MasterFile,
        first: usize,
        of: usize,
        offsets: Option<Range<u64>>,
    },
    Log {
        partition: Partition,
        offsets: Range<u64>,
    },
}

impl Piece {
    pub fn whole(file: &MasterFile) -> Self {
        Self::Master { file: file.clone(), first: 0, of: 1, offsets: None }
    }

    /// The number of its events, or more if it takes only some of a file.
    pub fn events(&self) -> u64 {
        match self {
            Self::Master { file, first, of, .. } => (file.rows + (of - 1 - first) as u64) / *of as u64,
            Self::Log { offsets, .. } => offsets.end - offsets.start,
        }
    }
}

pub struct EventReader {
    storage: Storage,
    /// Also the lease on what is read.
    manifest: Arc<Manifest>,
    stream: Arc<Stream>,
    schema: SchemaRef,
    /// Finds the values of columns that were added or retyped after an event was stored.
    decoder: OnceLock<Result<Decoder>>,
}

impl EventReader {
    /// `columns` may name hidden ones.
    pub fn new<'a>(
        storage: &Storage,
        manifest: &Arc<Manifest>,
        stream: StreamId,
        columns: impl IntoIterator<Item = &'a str>,
    ) -> Result<Arc<Self>> {
        let stream =
            manifest.catalog.stream(stream).ok_or_else(|| Error::conflict("the stream was dropped"))?;
        let all = stream.schema_with(&hidden::ALL);
        let indices: Vec<usize> = columns.into_iter().map(|name| all.index_of(name)).try_collect()?;
        Ok(Arc::new(Self {
            storage: storage.clone(),
            manifest: manifest.clone(),
            stream: stream.clone(),
            schema: Arc::new(all.project(&indices)?),
            decoder: OnceLock::new(),
        }))
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Pieces that hold each event of `[from, to)` once. Those with no event time in `times` may be left out.
    pub fn pieces(&self, from: &Position, to: &Position, times: RangeInclusive<i64>) -> Vec<Piece> {
        let (id, mut pieces) = (self.stream.id, Vec::new());
        let archive = self.manifest.archives.get(&id);
        for (_, partition, end) in to.iter().filter(|&(stream, ..)| stream == id) {
            let start = from.offset(id, partition);
            let archived = archive.and_then(|archive| archive.offsets.get(&partition)).copied().unwrap_or(0);
            let files = self.manifest.files(id).take(if start < archived.min(end) { usize::MAX } else { 0 });
            let files = files.filter(|file| file.partition == partition && start < file.offsets.end);
            for file in files.sorted_by_key(|file| file.offsets.start) {
                if file.offsets.start < end
                    && file.min_time <= *times.end()
                    && *times.start() <= file.max_time
                {
                    let offsets =
                        (file.offsets.start < start || end < file.offsets.end).then_some(start..end);
                    let of = file.rows.div_ceil(PIECE_EVENTS) as usize;
                    pieces.extend((0..of).map(|first| Piece::Master {
                        file: file.clone(),
                        first,
                        of,
                        offsets: offsets.clone(),
                    }));
                }
            }
            for first in (start.max(archived)..end).step_by(PIECE_EVENTS as usize) {
                pieces.push(Piece::Log { partition, offsets: first..end.min(first + PIECE_EVENTS) });
            }
        }
        pieces
    }

    pub fn read(self: &Arc<Self>, piece: &Piece) -> Batches {
        self.read_during(piece, &Times::all())
    }

    /// Row groups with no event time in `times` are left out.
    pub(crate) fn read_during(self: &Arc<Self>, piece: &Piece, times: &Times) -> Batches {
        let stored = match piece {
            Piece::Log { partition, offsets } => {
                let read = self.storage.log.read(&self.manifest, self.stream.id, *partition, offsets.clone());
                read.map(|stretches| Box::new(stretches.map_ok(|stretch| stretch.events)) as Batches)
            }
            Piece::Master { file, first, of, offsets } => {
                self.archived(file, *first, *of, offsets.clone(), times)
            }
        };
        let reader = self.clone();
        Box::new(std::iter::once(stored).flatten_ok().map(move |stored| reader.conform(stored??)))
    }

    fn archived(
        &self,
        file: &MasterFile,
        first: usize,
        of: usize,
        offsets: Option<Range<u64>>,
        times: &Times,
    ) -> Result<Batches> {
        let reader = MasterReader::open(&self.storage.store, file)?;
        let stored = reader.schema();
        let names = self.stored_names(&stored);
        let mut columns = match &names {
            Some(names) => names.iter().map(|&name| name.to_owned()).collect_vec(),
            None => stored.fields().iter().map(|field| field.name().clone()).collect(),
        };
        if self.schema.fields().find(hidden::ORDER).is_some() {
            columns.extend([hidden::INGESTED_AT, hidden::PARTITION, hidden::OFFSET].map(String::from));
        }
        if offsets.is_some() || columns.is_empty() {
            columns.push(hidden::OFFSET.into());
        }
        let offsets = offsets.map(|offsets| offsets.start as i64..offsets.end as i64);
        let time = self.stored_name(&stored, self.stream.event_time());
        let may_hold = |group: &usize| {
            let bounds = offsets.as_ref().zip(reader.bounds(*group, hidden::OFFSET));
            bounds.is_none_or(|(wanted, held)| *held.start() < wanted.end && wanted.start <= *held.end())
                && time.and_then(|time| reader.bounds(*group, time)).is_none_or(|held| times.meet(&held))
        };
        let groups = (first..reader.row_groups()).step_by(of).filter(may_hold).collect_vec();
        let batches = groups
            .into_iter()
            .map(move |group| reader.read(group, &columns.iter().map(String::as_str).collect_vec()));
        Ok(Box::new(batches.flatten_ok().map(move |batch| {
            let batch = batch??;
            let Some(wanted) = &offsets else { return Ok(batch) };
            let held = stored_column(&batch, hidden::OFFSET)?.as_primitive::<Int64Type>();
            Ok(filter_record_batch(
                &batch,
                &BooleanArray::from_unary(held, |offset| wanted.contains(&offset)),
            )?)
        })))
    }

    /// What events with the `stored` schema call a column, if they hold its values as they are now.
    fn stored_name<'a>(&'a self, stored: &Schema, name: &'a str) -> Option<&'a str> {
        if hidden::ALL.contains(&name) {
            return Some(name);
        }
        self.stream.name_in(revision_of(stored), name).filter(|name| stored.fields().find(name).is_some())
    }

    fn stored_names(&self, stored: &Schema) -> Option<Vec<&str>> {
        // A change of type may move a value there.
        let is_stale = revision_of(stored) != self.stream.revision()
            && self.schema.fields().find(hidden::EXTRA).is_some();
        let names = self.schema.fields().iter().map(|field| self.stored_name(stored, field.name()));
        names.collect::<Option<_>>().filter(|_| !is_stale)
    }

    fn conform(&self, mut stored: RecordBatch) -> Result<RecordBatch> {
        let names = match self.stored_names(stored.schema_ref()) {
            Some(names) => names,
            None => {
                let decoder = self.decoder.get_or_init(|| Decoder::new(self.stream.clone()));
                stored = decoder.as_ref().map_err(Clone::clone)?.complete(&stored)?;
                self.schema.fields().iter().map(|field| field.name().as_str()).collect()
            }
        };
        let rows = stored.num_rows();
        let columns = self.schema.fields().iter().zip(names).map(|(field, name)| match name {
            hidden::ORDER => order(&stored),
            hidden::LOAD_ID if stored.column_by_name(name).is_none() => {
                Ok(new_null_array(field.data_type(), rows))
            }
            name => stored_column(&stored, name).cloned(),
        });
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns.try_collect()?, &options)?)
    }
}

fn stored_column<'a>(events: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef> {
    events
        .column_by_name(name)
        .ok_or_else(|| Error::internal(format!("stored events lack the column {name}")))
}

/// Arrival time, partition and offset as bytes that sort as they do.
fn order(events: &RecordBatch) -> Result<ArrayRef> {
    let times = stored_column(events, hidden::INGESTED_AT)?.as_primitive::<TimestampMicrosecondType>();
    let partitions = stored_column(events, hidden::PARTITION)?.as_primitive::<Int32Type>();
    let offsets = stored_column(events, hidden::OFFSET)?.as_primitive::<Int64Type>();
    let bytes = itertools::izip!(times.values(), partitions.values(), offsets.values()).map(
        |(time, partition, offset)| {
            let mut bytes = [0; 20];
            bytes[..8].copy_from_slice(&(time ^ i64::MIN).to_be_bytes());
            bytes[8..12].copy_from_slice(&(partition ^ i32::MIN).to_be_bytes());
            bytes[12..].copy_from_slice(&offset.to_be_bytes());
            bytes
        },
    );
    Ok(Arc::new(BinaryArray::from_iter_values(bytes)))
}
