//! The files of batch views: `views/<view id>/<writer>-<n>.<format>`, each one run of one part.
//!
//! Queries scan ranges of a part's results, so those are Parquet, read through a bounded cache of blocks.
//! Updates look up scattered keys in an index, so those are small pages, each read on its own: a lookup then
//! costs the same however large the index is.

mod columnar;
mod damage;
mod paged;

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, Weak};

pub use damage::Damage;
use dovetail_shared_logic::state::{Block, LAYOUT_VERSION, Run, Stack};
use dovetail_shared_logic::view::{CompiledView, Part};
use dovetail_shared_logic::{Error, Result};
use parking_lot::Mutex;

use crate::manifest::{BatchView, FreshPaths, RunFile};
use crate::store::{Store, Upload};

/// The store's folder for batch views.
pub const FOLDER: &str = "views";

pub struct RunFiles {
    pub damage: Damage,
    store: Arc<dyn Store>,
    cache: Arc<columnar::Cache>,
    /// Successive batch views share files, and so should share their cached blocks.
    open: Mutex<HashMap<String, Weak<dyn Run>>>,
}

impl RunFiles {
    pub fn new(store: Arc<dyn Store>, cache_bytes: u64) -> Self {
        let cache = Arc::new(columnar::cache(cache_bytes));
        Self { damage: Damage::default(), store, cache, open: Mutex::default() }
    }

    /// Writes a run of `part` durably. An empty run needs no file.
    pub fn write(
        &self,
        writer: &dyn FreshPaths,
        view: &CompiledView,
        part: &Part,
        blocks: impl Iterator<Item = Result<Block>>,
    ) -> Result<Option<RunFile>> {
        let mut blocks =
            blocks.filter(|block| !block.as_ref().is_ok_and(|block| block.is_empty())).peekable();
        if blocks.peek().is_none() {
            return Ok(None);
        }
        let layout = part.keeper.layout();
        let is_columnar = part.result.is_some() && columnar::can_hold(layout);
        let extension = if is_columnar { columnar::EXTENSION } else { paged::EXTENSION };
        let path = writer.path(&format!("{FOLDER}/{}", view.view.id), extension);
        let mut file = Checksummed { upload: self.store.create(&path)?, crc: crc32fast::Hasher::new() };
        let rows = if is_columnar {
            columnar::write(&mut file, layout, blocks)?
        } else {
            paged::write(&mut file, layout, blocks)?
        };
        Ok(Some(RunFile { path, rows, checksum: file.crc.finalize(), bytes: file.upload.finish()? }))
    }

    pub fn open(&self, file: &RunFile, part: &Part) -> Result<Arc<dyn Run>> {
        if let Some(run) = self.open.lock().get(&file.path).and_then(Weak::upgrade) {
            return Ok(run);
        }
        let run = self.open_anew(file, part).inspect_err(|error| self.damage.note(&file.path, error))?;
        let mut open = self.open.lock();
        open.retain(|_, run| run.strong_count() > 0);
        open.insert(file.path.clone(), Arc::downgrade(&run));
        Ok(run)
    }

    fn open_anew(&self, file: &RunFile, part: &Part) -> Result<Arc<dyn Run>> {
        let (handle, keeper, damage) =
            (self.store.open(&file.path)?, part.keeper.clone(), self.damage.clone());
        Ok(if file.path.ends_with(columnar::EXTENSION) {
            Arc::new(columnar::ColumnarRun::open(handle, file, keeper, self.cache.clone(), damage)?)
        } else {
            Arc::new(paged::PagedRun::open(handle, file, keeper, damage)?)
        })
    }

    /// The state that a batch view holds. `Damaged` means that it must be recomputed.
    pub fn stacks(&self, view: &CompiledView, batch: &BatchView) -> Result<Vec<Stack>> {
        if let Some(error) = &batch.error {
            return Err(Error::invalid(error));
        }
        if batch.layout != LAYOUT_VERSION || batch.parts.len() != view.parts.len() {
            return Err(Error::damaged("its batch view is in the layout of another release"));
        }
        let mut stacks = view.empty();
        for ((stack, part), files) in stacks.iter_mut().zip(&view.parts).zip(&batch.parts) {
            stack.runs = files.iter().map(|file| self.open(file, part)).collect::<Result<_>>()?;
        }
        Ok(stacks)
    }
}

/// Keeps the checksum of what was written since `crc` was last reset.
struct Checksummed {
    upload: Box<dyn Upload>,
    crc: crc32fast::Hasher,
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
