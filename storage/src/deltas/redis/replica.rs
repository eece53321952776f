//! Building one worker's piece from its messages: batch views from the store, and deltas in this process's memory, or
//! in its data folder where they outgrow that.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use arrow::array::RecordBatch;
use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::state::{Block, MemoryRun, Run};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Environment, Error, ErrorKind, Result};
use itertools::Itertools;

use super::message::{Header, Inbox, read_run};
use super::spawn;
use crate::Trail;
use crate::deltas::{Compaction, INLINE_COMPACTION_BYTES};
use crate::manifest::{BatchView, Manifest, Manifests};
use crate::runs::RunFiles;
use crate::snapshot::{Kept, Snapshot, States, ViewState};

type Merged = (Compaction, Result<Arc<dyn Run>>);

#[derive(Clone)]
pub struct Context {
    pub environment: Environment,
    pub manifests: Arc<Manifests>,
    pub run_files: Arc<RunFiles>,
    /// For the pieces of all workers.
    pub memory_bytes: usize,
}

/// After an error it must be dropped, as it may have taken half a message.
pub struct Replica<'a> {
    context: &'a Context,
    pub current: Option<Arc<Snapshot>>,
    /// What the worker's updates of each view have taken.
    pub work: BTreeMap<ViewId, Duration>,
    merging: Option<JoinHandle<Merged>>,
}

impl<'a> Replica<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, current: None, work: BTreeMap::new(), merging: None }
    }

    /// Applies the next messages of a chain and any finished merge, and says whether there were any. It is one of so
    /// many `replicas`.
    pub fn advance(&mut self, inbox: &mut Inbox, replicas: usize) -> Result<bool> {
        let merged = self.merging.take_if(|merging| merging.is_finished()).map(JoinHandle::join).transpose();
        let merged = merged.map_err(|_| Error::internal("a merge of deltas panicked"))?;
        let mut snapshot = match (inbox.ends(), &self.current) {
            (Some((first, last)), _) => self.base(first, self.manifest(last)?)?,
            (None, Some(current)) if merged.is_some() => Snapshot::clone(current),
            (None, _) => return Ok(false),
        };
        if let Some((compaction, run)) = merged {
            compaction.apply(run, &mut snapshot);
        }
        self.apply_all(inbox, &mut snapshot, replicas)?;
        if self.merging.is_none()
            && let Some(compaction) = Compaction::due(snapshot.views.iter())
        {
            self.merging = Some(spawn("redis-merge", move || {
                let run = compaction.merge();
                (compaction, run)
            })?);
        }
        self.current = Some(Arc::new(snapshot));
        Ok(true)
    }

    /// The piece that the one reset in `inbox` describes, on the batch views of `manifest`.
    pub fn of_reset(
        mut self,
        mut inbox: Inbox,
        manifest: &Arc<Manifest>,
        replicas: usize,
    ) -> Result<Snapshot> {
        let mut snapshot = self.base(inbox.ends().ok_or_else(mismatch)?.0, manifest.clone())?;
        self.apply_all(&mut inbox, &mut snapshot, replicas)?;
        Ok(snapshot)
    }

    fn manifest(&self, header: &Header) -> Result<Arc<Manifest>> {
        let manifest =
            match self.current.as_ref().filter(|current| current.manifest.number == header.manifest) {
                Some(current) => current.manifest.clone(),
                None => self.context.manifests.load(header.manifest)?,
            };
        if manifest.commits.last() != header.commit.as_ref() {
            return Err(Error::conflict(
                "the deltas in Redis belong to another store; give each deployment its own --namespace",
            ));
        }
        Ok(manifest)
    }

    /// What `first` is applied to. The views and their batch views stay the same throughout an epoch, so the
    /// manifest of any of its messages will do.
    fn base(&self, first: &Header, manifest: Arc<Manifest>) -> Result<Snapshot> {
        let Some(share) = first.share.clone() else {
            return Ok(Snapshot { manifest, ..Snapshot::clone(self.current.as_ref().ok_or_else(mismatch)?) });
        };
        let (mut views, defined) =
            (States::new(), BTreeMap::from_iter(manifest.catalog.materialized().map(|view| (view.id, view))));
        for listed in &first.views {
            let view = *defined.get(&listed.id).ok_or_else(mismatch)?;
            let batch = manifest.batch_views.get(&view.id).cloned().unwrap_or_default();
            let current =
                self.current.as_ref().filter(|current| !manifest.redefines(&current.manifest, view));
            let kept = match &listed.runs {
                Err(error) => Err(error.clone()),
                // A store that is away will be back. Any other fault must not stop the other views.
                Ok(_) => {
                    match self.open(&manifest, view, &batch, current.and_then(|it| it.views.get(&view.id))) {
                        Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                        opened => opened,
                    }
                }
            };
            views.insert(view.id, ViewState { batch, kept });
        }
        Ok(Snapshot { manifest, position: first.to.clone(), views, share })
    }

    /// Opens the results of a batch view. Its other parts may be far larger, and are never fetched.
    fn open(
        &self,
        manifest: &Manifest,
        view: &Arc<View>,
        batch: &BatchView,
        known: Option<&ViewState>,
    ) -> Result<Kept> {
        let compiled = match known.and_then(|known| known.kept.as_ref().ok()) {
            Some(kept) => kept.compiled.clone(),
            None => Arc::new(CompiledView::new(&self.context.environment, &manifest.catalog, view)?),
        };
        let mut results = batch.clone();
        for (files, part) in results.parts.iter_mut().zip(&compiled.parts) {
            files.retain(|_| part.is_served());
        }
        let stacks = self.context.run_files.stacks(&compiled, &results)?;
        Ok(Kept::new(compiled, stacks))
    }

    fn apply_all(&mut self, inbox: &mut Inbox, snapshot: &mut Snapshot, replicas: usize) -> Result<()> {
        let files = &*self.context.run_files;
        // The last epoch is served while a reset is read, and a merge holds its inputs and its output.
        let most = self.context.memory_bytes / 2 / replicas;
        let mut filling = Filling {
            held: snapshot.views.values().map(ViewState::memory).sum(),
            most,
            files,
            views: &mut snapshot.views,
        };
        inbox.drain(files, |header, runs| {
            if header.from.is_none() {
                self.work.clear();
            }
            self.work.extend(header.views.iter().map(|view| (view.id, view.work)));
            snapshot.position = header.to.clone();
            filling.apply(header, runs)
        })
    }
}

/// Deltas that are gaining entries, within a bound on their memory.
struct Filling<'a> {
    views: &'a mut States,
    files: &'a RunFiles,
    held: usize,
    most: usize,
}

impl Filling<'_> {
    fn apply(&mut self, header: &Header, runs: &mut dyn Read) -> Result<()> {
        for view in &header.views {
            self.views.get(&view.id).filter(|state| state.batch.cut == view.cut).ok_or_else(mismatch)?;
            for &part in view.runs.iter().flatten() {
                let mut blocks = Vec::new();
                for batch in read_run(runs)? {
                    let (batch, Ok(kept)) = (batch?, &self.views[&view.id].kept) else { continue };
                    let block = block(kept, part, &batch)?;
                    self.held += block.memory();
                    blocks.push(block);
                    if self.held > self.most {
                        self.add(header, view.id, part, std::mem::take(&mut blocks));
                        self.spill()?;
                    }
                }
                self.add(header, view.id, part, blocks);
            }
        }
        Trail::limit(self.views.values_mut().flat_map(|state| &mut state.kept).map(|kept| &mut kept.trail));
        Ok(())
    }

    fn add(&mut self, header: &Header, view: ViewId, part: usize, blocks: Vec<Block>) {
        let Some(state) = self.views.get_mut(&view).filter(|_| !blocks.is_empty()) else { return };
        let Ok(kept) = &mut state.kept else { return };
        if header.from.is_none() {
            kept.stacks[part].runs.push(MemoryRun::new(blocks));
        } else if let Err(error) = kept.add(part, MemoryRun::new(blocks), INLINE_COMPACTION_BYTES) {
            state.kept = Err(error);
        }
    }

    /// Moves the largest deltas to files, until half of the memory is free.
    fn spill(&mut self) -> Result<()> {
        self.held = self.views.values().map(ViewState::memory).sum();
        for kept in self
            .views
            .values_mut()
            .flat_map(|state| &mut state.kept)
            .sorted_by_key(|kept| Reverse(kept.memory()))
        {
            if self.held > self.most / 2 {
                self.held -= kept.memory();
                kept.spill_all(self.files)?;
            }
        }
        Ok(())
    }
}

/// The columns of a batch that was read all lie in one buffer, which each would count as its own.
fn block(kept: &Kept, part: usize, batch: &RecordBatch) -> Result<Block> {
    let layout = kept.stacks.get(part).ok_or_else(mismatch)?.merger.layout();
    if *batch.schema_ref() != layout.schema {
        return Err(mismatch());
    }
    let rows = arrow::array::UInt32Array::from_iter_values(0..batch.num_rows() as u32);
    layout.block(arrow::compute::take_arrays(batch.columns(), &rows, None)?, batch.num_rows())
}

fn mismatch() -> Error {
    Error::damaged("the deltas in Redis do not fit the views of the manifest that they name")
}
