//! `DELETE FROM`: master files rewritten without some events, and every view of them recomputed, as one landing.
//!
//! Skipped events of the stream go too, if they meet the condition as far as they can be read. What else may
//! quote the events is left to [`crate::purge`].

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, StringArray};
use dovetail_formats::Decoder;
use dovetail_shared_logic::catalog::{Stream, StreamId, ViewId, hidden, of_revision, rejects};
use dovetail_shared_logic::sql::Condition;
use dovetail_shared_logic::{Error, ErrorKind, Result};
use dovetail_storage::jobs::{Erase, Task};
use dovetail_storage::manifest::{BatchView, History, Manifest, Writer};
use dovetail_storage::master::HIDDEN;
use itertools::Itertools;
use rayon::prelude::*;
use serde_json::value::RawValue;

use super::rewrite::{Copier, Marks, Rewrite};
use super::work::{check_no_landing, outdated, until_current};
use super::{Landing, Work, forget};
use crate::compute::Target;

pub(super) fn run(work: &Work, erase: &Erase) -> Result<Landing> {
    // A bucket that will not give up old versions must refuse the job, not only its clean-up. The job's own record
    // has such a version by now.
    work.worker.storage.store.delete_old_versions(dovetail_storage::jobs::FOLDER)?;
    let _no_compaction = work.worker.archiver.rewriting.read();
    until_current(|| attempt(work, erase))
}

/// What one `DELETE` removes.
#[derive(Default)]
pub(super) struct Removal {
    /// Events, or entries of history.
    pub count: u64,
    pub rewrites: Vec<Rewrite>,
    pub histories: BTreeMap<ViewId, Arc<History>>,
}

impl Removal {
    fn apply(&self, manifest: &mut Manifest) -> Result<()> {
        self.rewrites.iter().try_for_each(|rewrite| rewrite.apply(manifest))?;
        manifest.histories.extend(self.histories.clone());
        let of_histories =
            self.histories.values().flat_map(|history| &history.shares).map(|share| share.stream);
        for stream in self.rewrites.iter().map(|rewrite| rewrite.stream).chain(of_histories).unique() {
            manifest.archive_mut(stream).erasures += 1;
        }
        Ok(())
    }

    fn affected(&self, manifest: &Manifest) -> Vec<Target> {
        let targets = manifest.catalog.materialized().map(|view| Target { view: view.clone(), base: None });
        let rewritten = |stream| self.rewrites.iter().any(|rewrite| rewrite.stream == stream);
        let is_affected =
            |it: &Target| self.histories.contains_key(&it.view.id) || it.reads(&manifest.catalog, rewritten);
        targets.filter(is_affected).collect()
    }
}

fn attempt(work: &Work, erase: &Erase) -> Result<Landing> {
    let storage = &work.worker.storage;
    let current = work.worker.archiver.archive(&storage.log.acknowledged_in_full(&[erase.stream])?)?;
    let (writer, condition) = (storage.manifests.writer()?, erase.predicate.as_deref());
    let removal = match erase.view {
        Some(view) => forget::removal(work, &current, &writer, view, condition)?,
        None => of_events(work, &current, &writer, erase.stream, condition.unwrap_or("true"))?,
    };
    let mut staged = Manifest::clone(&current);
    removal.apply(&mut staged)?;

    let mut batches = BTreeMap::new();
    for computed in work.compute(&Arc::new(staged), &writer, removal.affected(&current))? {
        let batch = match computed.batch {
            Ok(batch) => batch,
            // The view's old state must go even so, since it holds what was erased.
            Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge) => {
                Arc::new(BatchView { error: Some(error.message), ..BatchView::default() })
            }
            Err(error) => return Err(error),
        };
        batches.insert(computed.view.id, batch);
    }

    let record = |task: &mut Task| {
        if let Task::Erase(erase) = task {
            (erase.deleted, erase.arrival) = (removal.count, Some(storage.log.now()));
        }
    };
    let number = work.land(writer, record, |manifest| {
        check_no_landing(&current, manifest)?;
        // A view that has landed meanwhile may have taken over history, or read the events.
        if manifest.histories != current.histories
            || removal.affected(manifest).iter().any(|target| !batches.contains_key(&target.view.id))
        {
            return Err(outdated());
        }
        removal.apply(manifest)?;
        manifest.batch_views.extend(batches.clone());
        Ok(())
    })?;
    Ok(Landing { manifest: number, error: None })
}

fn of_events(
    work: &Work,
    manifest: &Arc<Manifest>,
    writer: &Writer,
    stream: StreamId,
    text: &str,
) -> Result<Removal> {
    let stream = manifest.catalog.stream(stream).ok_or_else(|| Error::conflict("the stream was dropped"))?;
    // Events beyond a gap are not archived, and would outlive the erasure.
    work.worker.storage.log.check(manifest, stream.id)?;
    let condition = Condition::new(text, stream, &stream.schema_with(&HIDDEN))?;
    let without = |stream: &Stream, doomed: Marks| -> Result<(Rewrite, u64)> {
        let (copier, files) =
            (Copier::new(work, manifest, writer, stream)?, manifest.files(stream.id).collect_vec());
        work.tracker.expect(files.iter().map(|file| file.rows).sum());
        let sift = |&file: &_| match copier.count(file, doomed)? {
            0 => Ok(None),
            count => Ok(Some((file, copier.without(file, doomed)?, count))),
        };
        let (mut rewrite, mut deleted) = (Rewrite::new(stream.id), 0);
        for (file, kept, count) in
            files.par_iter().map(sift).collect::<Result<Vec<_>>>()?.into_iter().flatten()
        {
            rewrite.replace(file, kept);
            deleted += count;
        }
        Ok((rewrite, deleted))
    };
    let (events, count) = without(stream, &|events| meets(&condition, events))?;
    let mut rewrites = vec![events];
    if stream.id != StreamId::REJECTS && stream.frozen.is_none() {
        let decoder = Decoder::new(stream.clone())?;
        rewrites.push(without(rejects(), &|skipped| rejects_meeting(&condition, &decoder, skipped))?.0);
    }
    rewrites.retain(|rewrite| !rewrite.removed.is_empty());
    Ok(Removal { count, rewrites, ..Removal::default() })
}

fn meets(condition: &Condition, events: &RecordBatch) -> Result<BooleanArray> {
    Ok(outcomes(condition, events)?.iter().map(|met| Some(met == Some(true))).collect())
}

fn outcomes(condition: &Condition, events: &RecordBatch) -> Result<BooleanArray> {
    Ok(condition.test.evaluate(events)?.into_array(events.num_rows())?.as_boolean().clone())
}

/// A skipped JSON object is read with NULL for what does not convert. If that leaves the condition open, the object
/// goes if it has one of the condition's constants as a word. Any other text has no columns to test, so it goes if it
/// contains one anywhere: leaving personal data is the worse mistake.
fn rejects_meeting(condition: &Condition, decoder: &Decoder, skipped: &RecordBatch) -> Result<BooleanArray> {
    let column = |name: &str| {
        skipped.column_by_name(name).ok_or_else(|| Error::internal(format!("rejects lack {name}")))
    };
    let (streams, texts) = (column("stream")?.as_string::<i32>(), column("event")?.as_string::<i32>());
    // Without the sender's spaces, which have a meaning in `_extra`.
    let compact = |text: &str| {
        serde_json::to_string(&serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()?).ok()
    };
    let objects: StringArray = texts.iter().map(|text| text.and_then(compact)).collect();
    let mut stored = vec![(hidden::EXTRA, Arc::new(objects.clone()) as _)];
    for name in HIDDEN.into_iter().filter(|&name| name != hidden::EXTRA) {
        stored.push((name, column(name)?.clone()));
    }
    let stored = RecordBatch::try_from_iter(stored)?;
    // Each may have been sent under any revision, with the names that its columns had then.
    let readings = (0..=decoder.stream().revision()).map(|revision| {
        decoder.complete(&RecordBatch::try_new(
            of_revision(stored.schema_ref(), revision),
            stored.columns().to_vec(),
        )?)
    });
    let schema = decoder.stream().schema_with(&HIDDEN);
    let in_order = |events: Result<RecordBatch>| -> Result<RecordBatch> {
        let events = events?;
        let indices: Vec<usize> =
            schema.fields().iter().map(|field| events.schema_ref().index_of(field.name())).try_collect()?;
        Ok(events.project(&indices)?)
    };
    let readings: Vec<_> = readings.map(in_order).try_collect()?;
    let doomed = |events: &RecordBatch, row: usize| {
        let (text, mut constants) = (texts.value(row), condition.constants.iter());
        match outcomes(condition, &events.slice(row, 1)).ok().and_then(|met| met.iter().next()?) {
            Some(true) => true,
            _ if objects.is_null(row) => constants.any(|constant| text.contains(constant)),
            Some(false) => false,
            None => constants.any(|constant| has_word(text, constant)),
        }
    };
    let Stream { name, former_names, .. } = &**decoder.stream();
    let is_own = |row: usize| former_names.iter().chain([name]).any(|name| name == streams.value(row));
    Ok((0..skipped.num_rows())
        .map(|row| Some(is_own(row) && readings.iter().any(|it| doomed(it, row))))
        .collect())
}

fn has_word(text: &str, word: &str) -> bool {
    let stands_alone = |(at, _): (usize, &str)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + word.len()..].starts_with(char::is_alphanumeric)
    };
    !word.is_empty() && text.match_indices(word).any(stands_alone)
}
