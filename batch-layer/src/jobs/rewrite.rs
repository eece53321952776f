//! Replacing master files, for an erasure, an expiry or an alteration.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not};
use dovetail_query::events::{EventReader, Piece};
use dovetail_shared_logic::catalog::{Stream, StreamId, hidden};
use dovetail_shared_logic::{Partition, Result};
use dovetail_storage::manifest::{Manifest, MasterFile, Writer};
use dovetail_storage::master::MasterWriter;

use super::Work;
use super::work::outdated;

/// The files of one stream that go, and those that take their place.
pub(super) struct Rewrite {
    pub stream: StreamId,
    pub removed: BTreeSet<String>,
    pub added: Vec<MasterFile>,
}

impl Rewrite {
    pub fn new(stream: StreamId) -> Self {
        Self { stream, removed: BTreeSet::new(), added: Vec::new() }
    }

    pub fn replace(&mut self, file: &MasterFile, by: Vec<MasterFile>) {
        self.removed.insert(file.path.clone());
        self.added.extend(by);
    }

    /// Whether no other work has replaced any of its files.
    pub fn fits(&self, manifest: &Manifest) -> bool {
        let archive = manifest.archives.get(&self.stream);
        self.removed.iter().all(|path| archive.is_some_and(|archive| archive.files.contains(path)))
    }

    pub fn apply(&self, manifest: &mut Manifest) -> Result<()> {
        if !self.fits(manifest) {
            return Err(outdated());
        }
        let files = &mut manifest.archive_mut(self.stream).files;
        self.removed.iter().for_each(|path| _ = files.remove(path));
        files.extend(self.added.iter().cloned());
        Ok(())
    }
}

/// Marks some events. It gives no NULLs.
pub(super) type Marks<'a> = &'a (dyn Fn(&RecordBatch) -> Result<BooleanArray> + Sync);

/// Makes new master files of one stream from old ones.
pub(super) struct Copier<'a> {
    work: &'a Work<'a>,
    writer: &'a Writer,
    stream: &'a Stream,
    /// Reads every column, the hidden ones included.
    reader: Arc<EventReader>,
}

impl<'a> Copier<'a> {
    pub fn new(
        work: &'a Work,
        manifest: &Arc<Manifest>,
        writer: &'a Writer,
        stream: &'a Stream,
    ) -> Result<Self> {
        let columns = stream.columns.iter().map(|column| column.name.as_str()).chain(hidden::ALL);
        Ok(Self {
            work,
            writer,
            stream,
            reader: EventReader::new(&work.worker.storage, manifest, stream.id, columns)?,
        })
    }

    pub fn count(&self, file: &MasterFile, marks: Marks) -> Result<u64> {
        self.reader.read(&Piece::whole(file)).try_fold(0, |count, events| {
            let events = events?;
            self.work.tracker.advance(events.num_rows() as u64)?;
            Ok(count + marks(&events)?.true_count() as u64)
        })
    }

    /// Files with the events of `file` that are marked.
    pub fn only(&self, file: &MasterFile, marks: Marks) -> Result<Vec<MasterFile>> {
        let chosen =
            |events: Result<RecordBatch>| events.and_then(|it| Ok(filter_record_batch(&it, &marks(&it)?)?));
        self.write(file, self.reader.read(&Piece::whole(file)).map(chosen))
    }

    pub fn without(&self, file: &MasterFile, marks: Marks) -> Result<Vec<MasterFile>> {
        self.only(file, &|events| Ok(not(&marks(events)?)?))
    }

    /// Files with `events`, which stand where those of `file` did.
    pub fn write(
        &self,
        file: &MasterFile,
        events: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Vec<MasterFile>> {
        let store = &self.work.worker.storage.store;
        let mut master =
            MasterWriter::new(store, self.writer, self.stream, file.partition).mixed(file.date.is_none());
        for events in events {
            self.work.tracker.advance(0)?;
            master.write(&events?)?;
        }
        let mut files = master.finish()?;
        if file.partition == Partition::LOADS {
            files.iter_mut().for_each(|written| written.offsets = file.offsets.clone());
        }
        Ok(files)
    }
}
