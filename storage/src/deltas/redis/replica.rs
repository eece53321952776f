//! Building snapshots from messages: batch views from the store, and deltas in this process's memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;

use arrow::array::RecordBatch;
use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::state::{Block, MemoryRun, Run};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Environment, Error, ErrorKind, Result};
use itertools::Itertools;

use super::message::{Header, Message};
use super::spawn;
use crate::Trail;
use crate::deltas::{Compaction, INLINE_COMPACTION_BYTES};
use crate::manifest::{BatchView, Manifest, Manifests};
use crate::runs::RunFiles;
use crate::snapshot::{Kept, Snapshot, ViewState};

type Merged = (Compaction, Result<Arc<dyn Run>>);

/// After an error it must be dropped, as it may have taken half a message.
pub struct Replica<'a> {
    environment: &'a Environment,
    manifests: &'a Manifests,
    run_files: &'a RunFiles,
    current: Option<Arc<Snapshot>>,
    merging: Option<JoinHandle<Merged>>,
}

impl<'a> Replica<'a> {
    pub fn new(environment: &'a Environment, manifests: &'a Manifests, run_files: &'a RunFiles) -> Self {
        Self { environment, manifests, run_files, current: None, merging: None }
    }

    /// Applies the next messages of a chain and any finished merge. Returns the snapshot if it has changed.
    pub fn advance(&mut self, messages: Vec<Message>) -> Result<Option<Arc<Snapshot>>> {
        let merged = self.merging.take_if(|merging| merging.is_finished()).map(JoinHandle::join).transpose();
        let merged = merged.map_err(|_| Error::internal("a merge of deltas panicked"))?;
        let mut snapshot = match (messages.first().zip(messages.last()), &self.current) {
            (Some((first, last)), _) => self.base(&first.header, self.manifest(&last.header)?)?,
            (None, Some(current)) if merged.is_some() => Snapshot::clone(current),
            (None, _) => return Ok(None),
        };
        if let Some((compaction, run)) = merged {
            compaction.apply(run, &mut snapshot);
        }
        for message in messages {
            apply(&message, &mut snapshot)?;
        }
        if self.merging.is_none()
            && let Some(compaction) = Compaction::due(snapshot.views.iter())
        {
            self.merging = Some(spawn("redis-merge", move || {
                let run = compaction.merge();
                (compaction, run)
            })?);
        }
        self.current = Some(Arc::new(snapshot));
        Ok(self.current.clone())
    }

    fn manifest(&self, header: &Header) -> Result<Arc<Manifest>> {
        let manifest =
            match self.current.as_ref().filter(|current| current.manifest.number == header.manifest) {
                Some(current) => current.manifest.clone(),
                None => self.manifests.load(header.manifest)?,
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
        let mut views = BTreeMap::new();
        for view in manifest.catalog.materialized() {
            let batch = manifest.batch_views.get(&view.id).cloned().unwrap_or_default();
            let known = self.current.as_ref().and_then(|current| current.views.get(&view.id));
            let known = known
                .filter(|_| self.current.as_ref().is_some_and(|it| !manifest.redefines(&it.manifest, view)));
            let kept = if first.from.is_some() {
                known.filter(|known| known.batch == batch).ok_or_else(mismatch)?.kept.clone()
            } else {
                match &first.views.iter().find(|listed| listed.id == view.id).ok_or_else(mismatch)?.runs {
                    Err(error) => Err(error.clone()),
                    // A store that is away will be back. Any other fault must not stop the other views.
                    Ok(_) => match self.open(&manifest, view, &batch, known) {
                        Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                        opened => opened,
                    },
                }
            };
            views.insert(view.id, ViewState { batch, kept });
        }
        Ok(Snapshot { manifest, position: first.to.clone(), views })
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
            None => Arc::new(CompiledView::new(self.environment, &manifest.catalog, view)?),
        };
        let mut results = batch.clone();
        for (files, part) in results.parts.iter_mut().zip(&compiled.parts) {
            files.retain(|_| part.is_served());
        }
        let stacks = self.run_files.stacks(&compiled, &results)?;
        Ok(Kept::new(compiled, stacks))
    }
}

fn apply(message: &Message, snapshot: &mut Snapshot) -> Result<()> {
    let mut runs = message.runs();
    for view in &message.header.views {
        let state = snapshot.views.get_mut(&view.id).filter(|state| state.batch.cut == view.cut);
        let state = state.ok_or_else(mismatch)?;
        state.kept.iter().for_each(|kept| kept.compiled.work.set(view.work));
        for &part in view.runs.iter().flatten() {
            let batches = runs.read()?;
            let Ok(kept) = &mut state.kept else { continue };
            let blocks = blocks(kept, part, batches)?;
            if message.header.from.is_none() {
                kept.stacks[part].runs.push(MemoryRun::new(blocks));
            } else if let Err(error) = blocks
                .into_iter()
                .try_for_each(|block| kept.add(part, MemoryRun::new(vec![block]), INLINE_COMPACTION_BYTES))
            {
                state.kept = Err(error);
            }
        }
    }
    Trail::limit(snapshot.views.values_mut().flat_map(|state| &mut state.kept).map(|kept| &mut kept.trail));
    snapshot.position = message.header.to.clone();
    Ok(())
}

fn blocks(kept: &Kept, part: usize, batches: Vec<RecordBatch>) -> Result<Vec<Block>> {
    let layout = kept.stacks.get(part).ok_or_else(mismatch)?.merger.layout();
    let block = |batch: RecordBatch| match *batch.schema_ref() == layout.schema {
        true => layout.block(batch.columns().to_vec(), batch.num_rows()),
        false => Err(mismatch()),
    };
    batches.into_iter().map(block).try_collect()
}

fn mismatch() -> Error {
    Error::damaged("the deltas in Redis do not fit the views of the manifest that they name")
}
