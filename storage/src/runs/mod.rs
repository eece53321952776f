//! The files of batch views: `views/<view id>/<writer>-<n>.<format>`, each one run of one part, or one
//! range of its keys.
//!
//! Queries scan ranges of a part's results, so those are Parquet, read through a bounded cache of blocks.
//! Updates look up scattered keys in the other parts, so those are small pages, each read on its own: a lookup then
//! costs the same however large the part is. A delta that outgrows its memory spills in the same two formats.

mod columnar;
mod damage;
pub mod history;
mod paged;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
pub use damage::Damage;
use dovetail_shared_logic::state::{Block, Blocks, Concatenation, LAYOUT_VERSION, Run, Stack};
use dovetail_shared_logic::view::{CompiledView, Part, Spill};
use dovetail_shared_logic::{Error, Result};
use parking_lot::Mutex;

use crate::manifest::{BatchView, FreshPaths, RunFile};
use crate::store::{Blob, LocalBlob, Store, Upload};

/// The store's folder for batch views.
pub const FOLDER: &str = "views";

pub struct RunFiles {
    pub damage: Damage,
    store: Arc<dyn Store>,
    cache: Arc<columnar::Cache>,
    /// Successive batch views share files, and so should share their cached blocks.
    open: Mutex<HashMap<String, Weak<dyn Run>>>,
    spill_folder: PathBuf,
}

impl RunFiles {
    pub fn new(store: Arc<dyn Store>, cache_bytes: u64) -> Self {
        let cache = Arc::new(columnar::cache(cache_bytes));
        let spill_folder = std::env::temp_dir();
        Self { damage: Damage::default(), store, cache, open: Mutex::default(), spill_folder }
    }

    /// The usual folder for temporary files may itself be in memory.
    pub(crate) fn spilling_in(self, folder: &Path) -> Self {
        Self { spill_folder: folder.to_owned(), ..self }
    }

    /// Writes a run of `part` durably. An empty run needs no file.
    pub fn write(
        &self,
        writer: &dyn FreshPaths,
        view: &CompiledView,
        part: &Part,
        blocks: impl Iterator<Item = Result<Block>>,
    ) -> Result<Option<RunFile>> {
        encode(part, blocks, |extension| {
            let path = writer.path(&format!("{FOLDER}/{}", view.view.id), extension);
            Ok((self.store.create(&path)?, path))
        })
    }

    pub fn open(&self, file: &RunFile, part: &Part) -> Result<Arc<dyn Run>> {
        if let Some(run) = self.open.lock().get(&file.path).and_then(Weak::upgrade) {
            return Ok(run);
        }
        let run = self
            .store
            .blob(&file.path, file.bytes)
            .and_then(|handle| self.read(handle, file, part, self.damage.clone()));
        let run = run.inspect_err(|error| self.damage.note(&file.path, error))?;
        let mut open = self.open.lock();
        open.retain(|_, run| run.strong_count() > 0);
        open.insert(file.path.clone(), Arc::downgrade(&run));
        Ok(run)
    }

    /// The runs that `files` make up.
    pub fn runs(&self, files: &[RunFile], part: &Part) -> Result<Vec<Arc<dyn Run>>> {
        let run = |files: &[RunFile]| {
            files.iter().map(|file| self.open(file, part)).collect::<Result<_>>().map(Concatenation::of)
        };
        RunFile::runs(files).map(run).collect()
    }

    /// Room for bytes that move to a file without a name once they are many.
    #[cfg(feature = "redis")]
    pub(crate) fn spool(&self) -> tempfile::SpooledTempFile {
        tempfile::spooled_tempfile_in(4 << 20, &self.spill_folder)
    }

    fn read(
        &self,
        handle: Box<dyn Blob>,
        file: &RunFile,
        part: &Part,
        damage: Damage,
    ) -> Result<Arc<dyn Run>> {
        let merger = part.merger.clone();
        Ok(if file.path.ends_with(columnar::EXTENSION) {
            Arc::new(columnar::ColumnarRun::open(handle, file, merger, self.cache.clone(), damage)?)
        } else {
            Arc::new(paged::PagedRun::open(handle, file, merger, damage)?)
        })
    }

    /// The state that a batch view holds. `Damaged` means that it must be recomputed.
    pub fn stacks(&self, view: &CompiledView, batch: &BatchView) -> Result<Vec<Stack>> {
        if let Some(error) = &batch.error {
            return Err(Error::invalid(error));
        }
        if batch.layout != LAYOUT_VERSION
            || (batch.fingerprint, batch.parts.len()) != (view.fingerprint, view.parts.len())
        {
            return Err(Error::damaged(
                "its batch view is of another release, or of other versions of its functions",
            ));
        }
        let mut stacks = view.empty();
        for ((stack, part), files) in stacks.iter_mut().zip(&view.parts).zip(&batch.parts) {
            stack.runs = self.runs(files, part)?;
        }
        Ok(stacks)
    }
}

impl Spill for RunFiles {
    /// The file has no name, and goes with the run or with the process.
    fn spill(&self, _: &CompiledView, part: &Part, blocks: Blocks) -> Result<Option<Arc<dyn Run>>> {
        let handle = tempfile::tempfile_in(&self.spill_folder)?;
        let create = |extension: &str| {
            let upload: Box<dyn Upload> = Box::new(Unnamed(handle.try_clone()?));
            Ok((upload, format!("a spilled delta in .{extension}")))
        };
        // No run can rebuild this file, so its damage is only the error of those who read it.
        encode(part, blocks, create)?
            .map(|file| {
                let handle = Box::new(LocalBlob { file: handle, path: file.path.clone() });
                self.read(handle, &file, part, Damage::default())
            })
            .transpose()
    }
}

/// Writes the blocks, if there are any, to what `create` makes and names for the extension of their format.
fn encode(
    part: &Part,
    blocks: impl Iterator<Item = Result<Block>>,
    create: impl FnOnce(&str) -> Result<(Box<dyn Upload>, String)>,
) -> Result<Option<RunFile>> {
    let mut blocks = blocks.filter(|block| !block.as_ref().is_ok_and(|block| block.is_empty())).peekable();
    if blocks.peek().is_none() {
        return Ok(None);
    }
    let layout = part.merger.layout();
    let is_columnar = part.is_scanned() && columnar::can_hold(layout);
    let (upload, path) = create(if is_columnar { columnar::EXTENSION } else { paged::EXTENSION })?;
    let mut file = Checksummed { upload, crc: crc32fast::Hasher::new() };
    let rows = if is_columnar {
        columnar::write(&mut file, layout, blocks)?
    } else {
        paged::write(&mut file, layout, blocks)?
    };
    file.finish(path, rows).map(Some)
}

/// A column of views shares its text with the batches that it came from, and IPC would send all of it.
pub(crate) fn trimmed(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => column.clone(),
    }
}

/// Nothing reads it after a crash, so it is never synced.
struct Unnamed(File);

impl Write for Unnamed {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.0.flush()
    }
}

impl Upload for Unnamed {
    fn finish(self: Box<Self>) -> Result<u64> {
        Ok(self.0.metadata()?.len())
    }
}

/// Keeps the checksum of what was written since `crc` was last reset.
struct Checksummed {
    upload: Box<dyn Upload>,
    crc: crc32fast::Hasher,
}

impl Checksummed {
    fn finish(self, path: String, rows: u64) -> Result<RunFile> {
        Ok(RunFile {
            path,
            rows,
            checksum: self.crc.finalize(),
            bytes: self.upload.finish()?,
            continues: false,
        })
    }
}

impl Write for Checksummed {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let written = self.upload.write(bytes)?;
        self.crc.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.upload.flush()
    }
}
