//! `DELETE FROM view`: its expired history rewritten without some entries. So is that of the views which read it.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::buffer::BooleanBuffer;
use dovetail_shared_logic::catalog::{View, ViewId};
use dovetail_shared_logic::state::{Block, Stack};
use dovetail_shared_logic::view::{CompiledView, Tests};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::manifest::{History, Manifest, Share, Writer};
use dovetail_storage::runs::history;
use itertools::Itertools;

use super::Work;
use super::erase::Removal;

/// With no condition, all of it goes.
pub(super) fn removal(
    work: &Work,
    manifest: &Manifest,
    writer: &Writer,
    id: ViewId,
    condition: Option<&str>,
) -> Result<Removal> {
    let (storage, catalog) = (&work.worker.storage, &manifest.catalog);
    let view = catalog.materialized().find(|view| view.id == id);
    let view = view.ok_or_else(|| Error::conflict("the view was replaced or dropped"))?;
    let compiled = CompiledView::live(&storage.environment, catalog, view)?;
    let tests =
        condition.map(|condition| compiled.trace(&storage.environment, catalog, condition)).transpose()?;
    manifest.history(id).check(&compiled)?;

    let mut removal = Removal::default();
    let reads_it = |reader: &&Arc<View>| catalog.below(reader).iter().any(|lower| lower.id == id);
    for reader in catalog.materialized().filter(|it| manifest.histories.contains_key(&it.id)).filter(reads_it)
    {
        let mut kept = History::clone(&manifest.history(reader.id));
        let mut removed = 0;
        // A share that the reader also comes by in another way is its own affair.
        let besides =
            if reader.id == id { BTreeSet::new() } else { catalog.sources(reader, |it| it.id == id).0 };
        for intake in compiled
            .intakes
            .iter()
            .filter(|it| tests.as_ref().is_none_or(|tests| tests.contains_key(&it.part)))
        {
            let Some(share) = kept.share(intake.recipe).filter(|share| !besides.contains(&share.stream))
            else {
                continue;
            };
            let mut stack = Stack::new(compiled.parts[intake.part].merger.clone());
            stack.runs = share
                .files
                .iter()
                .map(|file| history::open(&*storage.store, file, &stack.merger))
                .try_collect()?;
            let before = removed;
            let spared = stack.merge_change().map(|block| {
                work.tracker.advance(0)?;
                let block = block?;
                let spared = spared(&block, tests.as_ref(), intake.part)?;
                removed += spared.false_count() as u64;
                block.filter(&spared)
            });
            let files = Vec::from_iter(history::write(&*storage.store, writer, reader.id, spared)?);
            if removed > before {
                kept.set(Share { files, erased: share.erased + removed - before, ..share.clone() });
            }
        }
        if removed > 0 {
            removal.histories.insert(reader.id, Arc::new(kept));
        }
        removal.count += if reader.id == id { removed } else { 0 };
    }
    Ok(removal)
}

fn spared(block: &Block, tests: Option<&Tests>, part: usize) -> Result<BooleanArray> {
    let Some(tests) = tests else { return Ok(BooleanBuffer::new_unset(block.len()).into()) };
    let mut spared = BooleanBuffer::new_set(block.len());
    for test in tests.get(&part).into_iter().flatten() {
        // A traced condition is never NULL.
        spared = &spared & &!test.evaluate(&block.entries)?.into_array(block.len())?.as_boolean().values();
    }
    Ok(spared.into())
}
