//! A backfill: the work that a change of definitions needs before it takes effect.
//!
//! The history of new or changed views is computed, after the events of an altered stream have been checked and
//! rewritten. All of it lands with the definitions in one commit. The speed layer then catches up from the cut, as after
//! any landing, and switches every view in one step.

use std::collections::BTreeMap;
use std::sync::Arc;

use dovetail_formats::Decoder;
use dovetail_shared_logic::catalog::{Mode, Stream};
use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::jobs::Backfill;
use dovetail_storage::manifest::{Manifest, MasterFile, Writer};
use dovetail_storage::master::MasterReader;
use itertools::Itertools;
use rayon::prelude::*;

use super::rewrite::{Copier, Rewrite};
use super::work::{outdated, until_current};
use super::{Landing, Work};
use crate::compute::{Computed, Target};

/// If more events than this arrived meanwhile, they are added here, not left to the speed layer's memory.
const MOST_BEHIND: u64 = 500_000;

pub(super) fn run(work: &Work, backfill: &Backfill) -> Result<Landing> {
    let _no_compaction = backfill.change.rewritten.map(|_| work.worker.archiver.rewriting.read());
    until_current(|| attempt(work, backfill))
}

fn attempt(work: &Work, backfill: &Backfill) -> Result<Landing> {
    let (storage, change) = (&work.worker.storage, &backfill.change);
    let archive =
        || work.worker.archiver.archive(&storage.log.acknowledged_in_full(change.rewritten.as_slice())?);
    let begun = archive()?;
    let writer = storage.manifests.writer()?;
    let mut rewrite = change.rewritten.map(Rewrite::new);
    // What `manifest` would be with the change.
    let mut stage = |manifest: &Arc<Manifest>| -> Result<Arc<Manifest>> {
        let mut staged = Manifest::clone(manifest);
        staged.apply(&storage.environment, change)?;
        if let Some(rewrite) = &mut rewrite {
            storage.log.check(manifest, rewrite.stream)?;
            revise(work, &Arc::new(staged.clone()), &writer, rewrite)?;
            rewrite.apply(&mut staged)?;
        }
        Ok(Arc::new(staged))
    };
    let build = |staged: Arc<Manifest>, targets| {
        let batch = |computed: Computed| match computed.named_error() {
            Some(error) => Err(error),
            None => Ok((computed.view.id, computed.batch?)),
        };
        work.compute(&staged, &writer, targets)?.into_iter().map(batch).collect::<Result<BTreeMap<_, _>>>()
    };

    let views = change.backfills();
    work.tracker.throttle(backfill.events_per_second);
    let targets = views.iter().map(|view| Target { view: view.clone(), base: None });
    let mut batches = build(stage(&begun)?, targets.collect())?;
    work.tracker.throttle(None);
    if storage.log.end().borrow().since(&begun.archived()) > MOST_BEHIND {
        let live = views.iter().filter(|view| view.mode != Some(Mode::Batch));
        let targets = live.map(|view| Target { view: view.clone(), base: batches.get(&view.id).cloned() });
        let targets = targets.collect();
        batches.extend(build(stage(&archive()?)?, targets)?);
    }
    // The events that arrived meanwhile are checked too, and no more are archived in their old form.
    let _no_archiving = match change.rewritten {
        Some(_) => {
            stage(&archive()?)?;
            archive()?;
            let paused = work.worker.archiver.pause();
            stage(&storage.manifests.latest())?;
            Some(paused)
        }
        None => None,
    };

    let number = work.land(
        writer,
        |_| (),
        |manifest| {
            let is_revised =
                |it: &Rewrite| manifest.files(it.stream).all(|file| it.removed.contains(&file.path));
            if !rewrite.iter().all(is_revised) {
                return Err(outdated());
            }
            manifest.apply(&storage.environment, change)?;
            let mut read = views.iter().flat_map(|view| manifest.catalog.read_by(view));
            if read.any(|stream| manifest.removals(stream) != begun.removals(stream)) {
                return Err(outdated());
            }
            rewrite.iter().try_for_each(|rewrite| rewrite.apply(manifest))?;
            manifest.batch_views.extend(batches.clone());
            storage.log.attach(manifest)
        },
    )?;
    Ok(Landing { manifest: number, error: None })
}

/// Brings the stream's files that `rewrite` does not have yet to its revision in `staged`.
fn revise(work: &Work, staged: &Arc<Manifest>, writer: &Writer, rewrite: &mut Rewrite) -> Result<()> {
    let stream: &Arc<Stream> =
        staged.catalog.stream(rewrite.stream).ok_or_else(|| Error::conflict("the stream was dropped"))?;
    let (copier, decoder) = (Copier::new(work, staged, writer, stream)?, Decoder::new(stream.clone())?);
    let files = staged.files(stream.id).filter(|file| !rewrite.removed.contains(&file.path)).collect_vec();
    work.tracker.expect(files.iter().map(|file| file.rows).sum());
    let revised = |file: &&MasterFile| {
        let events = MasterReader::open(&work.worker.storage.store, file)?.all().map(|events| {
            let events = events?;
            work.tracker.advance(events.num_rows() as u64)?;
            decoder.complete_strictly(&events)
        });
        copier.write(file, events)
    };
    let revised =
        files.par_iter().map(revised).collect::<Result<Vec<_>>>().map_err(|error| match error.kind {
            ErrorKind::Invalid => {
                error.within(format_args!("{} stays as it is, for one of its events", stream.name))
            }
            _ => error,
        })?;
    files.into_iter().zip(revised).for_each(|(file, revised)| rewrite.replace(file, revised));
    Ok(())
}
