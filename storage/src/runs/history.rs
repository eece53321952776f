//! The files of expired history: `history/<view id>/<writer>-<n>.arrow`, each one sorted run of one part.
//!
//! Nothing can rebuild them, so unlike those of batch views they hold no encoded key, whose form is Arrow's to change.
//! Each is an Arrow IPC file of entries, with zstd and the format version in its footer. The manifest has its CRC-32.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::CompressionType;
use arrow::ipc::reader::FileReader;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::ViewId;
use dovetail_shared_logic::state::{Block, BlockList, Fence, Merger, Run, Stack};
use dovetail_shared_logic::view::CompiledView;
use itertools::Itertools;
use parking_lot::Mutex;

use super::{Checksummed, trimmed};
use crate::manifest::{FreshPaths, History, RunFile};
use crate::store::{Store, read_at};
use crate::{FORMAT, check_format, damage};

pub const FOLDER: &str = "history";
const FORMAT_KEY: &str = "dovetail.format";

/// Writes a run durably. An empty one needs no file.
pub fn write(
    store: &dyn Store,
    writer: &dyn FreshPaths,
    view: ViewId,
    blocks: impl Iterator<Item = Result<Block>>,
) -> Result<Option<RunFile>> {
    let mut blocks = blocks.filter_ok(|block| !block.is_empty());
    let Some(first) = blocks.next().transpose()? else { return Ok(None) };
    let (path, schema) = (writer.path(&format!("{FOLDER}/{view}"), "arrow"), first.entries.schema());
    let mut file = Checksummed { upload: store.create(&path)?, crc: crc32fast::Hasher::new() };
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD))?;
    let (mut arrow, mut rows) = (FileWriter::try_new_with_options(&mut file, &schema, options)?, 0);
    arrow.write_metadata(FORMAT_KEY, FORMAT.to_string());
    for block in [Ok(first)].into_iter().chain(blocks) {
        let block = block?;
        arrow.write(&RecordBatch::try_new(
            schema.clone(),
            block.entries.columns().iter().map(trimmed).collect(),
        )?)?;
        rows += block.len() as u64;
    }
    arrow.finish()?;
    drop(arrow);
    file.finish(path, rows).map(Some)
}

/// For each part of `view`, what expired events have added to it.
pub fn stacks(store: &dyn Store, view: &CompiledView, history: &History) -> Result<Vec<Stack>> {
    history.check(view)?;
    let mut stacks = view.empty();
    for intake in &view.intakes {
        let (stack, files) =
            (&mut stacks[intake.part], history.share(intake.recipe).map(|share| &share.files));
        for file in files.into_iter().flatten() {
            stack.runs.push(open(store, file, &stack.merger)?);
        }
    }
    Ok(stacks)
}

pub fn open(store: &dyn Store, file: &RunFile, merger: &Arc<dyn Merger>) -> Result<Arc<dyn Run>> {
    let reader = FileReader::try_new_buffered(open_checked(store, file)?, None);
    let reader = reader.map_err(|error| damage(&file.path, error))?;
    let format = reader.custom_metadata().get(FORMAT_KEY).and_then(|format| format.parse().ok());
    check_format(&file.path, format.unwrap_or(0))?;
    let blocks = 0..reader.num_batches();
    let mut run =
        HistoryRun { file: file.clone(), reader: reader.into(), merger: merger.clone(), fences: Vec::new() };
    run.fences =
        blocks.map(|number| run.block(number)).map_ok(|block| Fence::around(&block)).try_collect()?;
    Ok(Arc::new(run))
}

pub(crate) fn open_checked(store: &dyn Store, file: &RunFile) -> Result<File> {
    const STRIDE: u64 = 1 << 20;
    store.blob(&file.path, file.bytes)?.checked(|| {
        let (mut handle, mut crc) = (store.open(&file.path)?, crc32fast::Hasher::new());
        for start in (0..file.bytes).step_by(STRIDE as usize) {
            crc.update(&read_at(&handle, &file.path, start, STRIDE.min(file.bytes - start))?);
        }
        if crc.finalize() != file.checksum {
            return Err(damage(&file.path, "it does not match its checksum"));
        }
        handle.rewind()?;
        Ok(handle)
    })
}

struct HistoryRun {
    file: RunFile,
    reader: Mutex<FileReader<BufReader<File>>>,
    merger: Arc<dyn Merger>,
    fences: Vec<Fence>,
}

impl BlockList for HistoryRun {
    fn entries(&self) -> u64 {
        self.file.rows
    }

    fn memory(&self) -> usize {
        0
    }

    fn fences(&self) -> &[Fence] {
        &self.fences
    }

    fn block(&self, number: usize) -> Result<Block> {
        let (path, mut reader) = (&self.file.path, self.reader.lock());
        let entries = reader.set_index(number).and_then(|()| reader.next().transpose());
        let entries =
            entries.map_err(|error| damage(path, error))?.ok_or_else(|| damage(path, "it ends early"))?;
        self.merger.layout().block(entries.columns().to_vec(), entries.num_rows())
    }
}
