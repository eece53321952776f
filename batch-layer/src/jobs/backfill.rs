//! A backfill: the history of new or changed views, computed before their definitions take effect.
//!
//! The definitions and their batch views land in one commit. The speed layer then catches up from the cut, as
//! after any landing, and switches every view in one step.

use std::collections::BTreeMap;
use std::sync::Arc;

use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::Mode;
use dovetail_storage::jobs::Backfill;
use dovetail_storage::manifest::Manifest;

use super::work::{outdated, until_current};
use super::{Landing, Work};
use crate::compute::{Computed, Target};

/// If more events than this arrived meanwhile, they are added here, not left to the speed layer's memory.
const MOST_BEHIND: u64 = 500_000;

pub(super) fn run(work: &Work, backfill: &Backfill) -> Result<Landing> {
    until_current(|| attempt(work, backfill))
}

fn attempt(work: &Work, backfill: &Backfill) -> Result<Landing> {
    let storage = &work.worker.storage;
    let begun = work.archive()?;
    let catalog = begun.catalog.apply(&backfill.change)?;
    let writer = storage.manifests.writer()?;
    let build = |manifest: &Arc<Manifest>, targets| {
        let computed = work.compute(manifest, &catalog, &writer, targets)?;
        let batch = |computed: Computed| match computed.named_error() {
            Some(error) => Err(error),
            None => Ok((computed.view.id, computed.batch?)),
        };
        computed.into_iter().map(batch).collect::<Result<BTreeMap<_, _>>>()
    };
    let views = backfill.change.backfills();

    work.tracker.throttle(backfill.events_per_second);
    let mut batches =
        build(&begun, views.iter().map(|view| Target { view: view.clone(), base: None }).collect())?;
    work.tracker.throttle(None);
    if storage.log.end().borrow().since(&begun.archived()) > MOST_BEHIND {
        let live = views.iter().filter(|view| view.mode != Some(Mode::Batch));
        let targets =
            live.map(|view| Target { view: view.clone(), base: batches.get(&view.id).cloned() }).collect();
        batches.extend(build(&work.archive()?, targets)?);
    }

    let number = work.land(
        writer,
        |_| (),
        |manifest| {
            manifest.catalog = Arc::new(manifest.catalog.apply(&backfill.change)?);
            let erasures = |manifest: &Manifest, stream| {
                manifest.archives.get(&stream).map_or(0, |archive| archive.erasures)
            };
            let mut read = batches.values().flat_map(|batch| batch.cut.iter());
            if read.any(|(stream, ..)| erasures(manifest, stream) != erasures(&begun, stream)) {
                return Err(outdated());
            }
            manifest.batch_views.extend(batches.clone());
            Ok(())
        },
    )?;
    Ok(Landing { manifest: number, error: None })
}
