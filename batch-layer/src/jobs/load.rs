//! A load: a file decoded straight into the master dataset.
//!
//! Its files land together with batch views that already include them, so the events become visible all at
//! once and never pass through the log or the speed layer's memory.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};
use dovetail_formats::{Compression, Decoded, Decoder, Format, Reject, rejects_batch};
use dovetail_shared_logic::catalog::{Mode, Stream, StreamId, hidden, rejects, timestamp_type};
use dovetail_shared_logic::{Error, ErrorKind, Partition, Result};
use dovetail_storage::jobs::{Load, Task};
use dovetail_storage::manifest::{Manifest, MasterFile, Writer};
use dovetail_storage::master::MasterWriter;

use super::work::{check_no_landing, outdated, until_current};
use super::{Landing, Work};
use crate::compute::Target;

/// How many rejects the load's record lists. `system.rejects` has them all.
const LISTED_REJECTS: usize = 100;

pub(super) fn run(work: &Work, load: &Load) -> Result<Landing> {
    until_current(|| attempt(work, load))
}

fn attempt(work: &Work, load: &Load) -> Result<Landing> {
    let storage = &work.worker.storage;
    let dropped = || Error::conflict(format!("the stream {} was dropped", load.stream_name));
    // The stream's definition, which for a table is not yet in `manifest`.
    let define = |manifest: &mut Manifest| {
        load.table.iter().try_for_each(|table| manifest.apply(&storage.environment, table))?;
        manifest.catalog.stream(load.stream).cloned().ok_or_else(dropped)
    };
    let stream = define(&mut Manifest::clone(&storage.manifests.latest()))?;
    let writer = storage.manifests.writer()?;
    let arrival = storage.log.now();
    let mut events = Output::new(work, &writer, &stream, arrival);
    let mut skipped = Output::new(work, &writer, rejects(), arrival);
    let mut listed: Vec<Reject> = Vec::new();
    decode(work, load, &stream, &mut |decoded| {
        decoded.events.iter().try_for_each(|batch| events.write(batch))?;
        skipped.write(&rejects_batch(&stream.name, &decoded.rejects)?)?;
        // The events themselves stay out of the record, where DELETE could not reach them.
        let room = LISTED_REJECTS - listed.len();
        listed.extend(
            decoded.rejects.into_iter().take(room).map(|reject| Reject { event: String::new(), ..reject }),
        );
        Ok(())
    })?;
    let (accepted, rejected) = (events.rows, skipped.rows);
    let files = [(stream.id, events.master.finish()?), (StreamId::REJECTS, skipped.master.finish()?)];

    // The batch views hold the entries that the files take here, so the commit checks that they are still free.
    let current = work.archive()?;
    let mut staged = Manifest::clone(&current);
    if define(&mut staged)?.revision() != stream.revision() {
        return Err(outdated());
    }
    add_files(&mut staged, &files);
    let live = current.catalog.materialized().filter(|view| view.mode != Some(Mode::Batch));
    let targets =
        live.map(|view| Target { view: view.clone(), base: current.batch_views.get(&view.id).cloned() });
    let loaded = |stream| files.iter().any(|(id, files)| *id == stream && !files.is_empty());
    let targets = targets.filter(|target| target.reads(&current.catalog, loaded)).collect();
    let computed = work.compute(&Arc::new(staged), &writer, targets)?;
    // A view that fails on the new events is left to fail in the speed layer, as it would on any events.
    if let Some(error) =
        computed.iter().filter_map(|view| view.named_error()).find(|e| e.kind == ErrorKind::Unavailable)
    {
        return Err(error);
    }

    let record = |task: &mut Task| {
        if let Task::Load(load) = task {
            (load.accepted, load.rejected, load.rejects) = (accepted, rejected, listed.clone());
        }
    };
    let number = work.land(writer, record, |manifest| {
        if define(manifest)?.revision() != stream.revision() {
            return Err(outdated());
        }
        check_no_landing(&current, manifest)?;
        add_files(manifest, &files);
        if let Some(key) = &load.key
            && manifest
                .archive_mut(stream.id)
                .load_keys
                .insert(key.clone(), work.tracker.id.clone())
                .is_some()
        {
            return Err(Error::conflict(format!("a load with the key {key:?} has already landed")));
        }
        manifest
            .batch_views
            .extend(computed.iter().filter_map(|view| Some((view.view.id, view.batch.clone().ok()?))));
        Ok(())
    })?;
    Ok(Landing { manifest: number, error: None })
}

/// Makes each stream's files the next entry of its partition of loads.
fn add_files(manifest: &mut Manifest, files: &[(StreamId, Vec<MasterFile>)]) {
    for (stream, files) in files.iter().filter(|(_, files)| !files.is_empty()) {
        let archive = manifest.archive_mut(*stream);
        let entry = archive.offsets.get(&Partition::LOADS).copied().unwrap_or(0);
        archive.offsets.insert(Partition::LOADS, entry + 1);
        archive
            .files
            .extend(files.iter().map(|file| MasterFile { offsets: entry..entry + 1, ..file.clone() }));
    }
}

fn decode(
    work: &Work,
    load: &Load,
    stream: &Arc<Stream>,
    sink: &mut dyn FnMut(Decoded) -> Result<()>,
) -> Result<()> {
    let decoder = Decoder::new(stream.clone())?.within(load.limits);
    let file = work.worker.storage.store.open(&load.upload)?;
    work.tracker.expect(file.metadata()?.len());
    // A clone shares its place in the file, which tells how far the decoder has come.
    let (mut place, mut reported) = (file.try_clone()?, 0);
    let mut sink = |decoded| {
        let reached = place.stream_position()?.max(reported);
        work.tracker.advance(reached - std::mem::replace(&mut reported, reached))?;
        sink(decoded)
    };
    let mut sent = BufReader::with_capacity(1 << 20, file.try_clone()?);
    let mut plain: Box<dyn Read> = match Compression::of(sent.fill_buf()?) {
        Some(compression) => compression.reader(sent)?,
        None if load.format == Format::Parquet => {
            return decoder.decode_parquet(file, load.on_error, &mut sink);
        }
        None => Box::new(sent),
    };
    if load.format != Format::Parquet {
        return decoder.decode_reader(load.format, plain, load.on_error, &mut sink);
    }
    // Parquet is read from its end.
    let mut whole: File = tempfile::tempfile()?;
    std::io::copy(&mut plain, &mut whole)?;
    decoder.decode_parquet(whole, load.on_error, &mut sink)
}

/// One stream's share of a load.
struct Output<'a> {
    master: MasterWriter<'a>,
    load: &'a str,
    arrival: i64,
    rows: u64,
}

impl<'a> Output<'a> {
    fn new(work: &'a Work, writer: &'a Writer, stream: &Stream, arrival: i64) -> Self {
        let master = MasterWriter::new(&work.worker.storage.store, writer, stream, Partition::LOADS);
        Self { master, load: &work.tracker.id.0, arrival, rows: 0 }
    }

    fn write(&mut self, decoded: &RecordBatch) -> Result<()> {
        let rows = decoded.num_rows();
        let arrival =
            TimestampMicrosecondArray::from_value(self.arrival, rows).with_data_type(timestamp_type());
        let added: [(&str, ArrayRef); 3] = [
            (hidden::INGESTED_AT, Arc::new(arrival)),
            (hidden::LOAD_ID, Arc::new(StringArray::from_iter_values(std::iter::repeat_n(self.load, rows)))),
            (hidden::OFFSET, Arc::new(Int64Array::from_iter_values((self.rows as i64..).take(rows)))),
        ];
        self.rows += rows as u64;
        let names = decoded.schema_ref().fields().iter().map(|field| field.name().as_str());
        let columns = names.zip(decoded.columns().iter().cloned()).chain(added);
        self.master.write(&RecordBatch::try_from_iter_with_nullable(
            columns.map(|(name, column)| (name, column, true)),
        )?)
    }
}
