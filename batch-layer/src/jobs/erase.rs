//! `DELETE FROM`: master files rewritten without some events, and every view of them recomputed, as one landing.
//!
//! Skipped events of the stream go too, if they meet the condition as far as they can be read. What else may
//! quote the events is left to [`crate::purge`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::compute::{filter_record_batch, not};
use dovetail_formats::Decoder;
use dovetail_query::events::{EventReader, Piece};
use dovetail_shared_logic::catalog::{Stream, StreamId, hidden, rejects};
use dovetail_shared_logic::sql::Condition;
use dovetail_shared_logic::{Error, ErrorKind, Partition, Result};
use dovetail_storage::jobs::{Erase, Task};
use dovetail_storage::manifest::{BatchView, Manifest, MasterFile, Writer};
use dovetail_storage::master::{HIDDEN, MasterWriter};
use itertools::Itertools;
use rayon::prelude::*;
use serde_json::value::RawValue;

use super::work::{check_no_landing, outdated, until_current};
use super::{Landing, Work};
use crate::compute::Target;

pub(super) fn run(work: &Work, erase: &Erase) -> Result<Landing> {
    // A bucket that will not give up old versions must refuse the job, not only its clean-up. The job's own record
    // has such a version by now.
    work.worker.storage.store.delete_old_versions(dovetail_storage::jobs::FOLDER)?;
    until_current(|| attempt(work, erase))
}

fn attempt(work: &Work, erase: &Erase) -> Result<Landing> {
    let current =
        work.worker.archiver.archive(&work.worker.storage.log.acknowledged_in_full(&[erase.stream])?)?;
    let stream =
        current.catalog.stream(erase.stream).ok_or_else(|| Error::conflict("the stream was dropped"))?;
    // Events beyond a gap are not archived, and would outlive the erasure.
    work.worker.storage.log.check(&current, stream.id)?;
    let condition =
        Condition::new(erase.predicate.as_deref().unwrap_or("true"), stream, &stream.schema_with(&HIDDEN))?;
    let writer = work.worker.storage.manifests.writer()?;
    let mut rewrites =
        vec![Rewrite::new(work, &current, &writer, stream, &|events| meets(&condition, events))?];
    if stream.id != StreamId::REJECTS {
        let decoder = Decoder::new(stream.clone())?;
        let doomed = |skipped: &RecordBatch| rejects_meeting(&condition, &decoder, skipped);
        rewrites.push(Rewrite::new(work, &current, &writer, rejects(), &doomed)?);
    }
    let deleted = rewrites[0].deleted;
    rewrites.retain(|rewrite| rewrite.deleted > 0);

    let mut staged = Manifest::clone(&current);
    rewrites.iter().try_for_each(|rewrite| rewrite.apply(&mut staged))?;
    let affected = |manifest: &Manifest| {
        let targets = manifest.catalog.materialized().map(|view| Target { view: view.clone(), base: None });
        let rewritten = |stream| rewrites.iter().any(|rewrite| rewrite.stream == stream);
        targets.filter(|target| target.reads(&manifest.catalog, rewritten)).collect_vec()
    };
    let mut batches = BTreeMap::new();
    for computed in work.compute(&Arc::new(staged), &current.catalog, &writer, affected(&current))? {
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
            (erase.deleted, erase.arrival) = (deleted, Some(work.worker.storage.log.now()));
        }
    };
    let number = work.land(writer, record, |manifest| {
        check_no_landing(&current, manifest)?;
        if affected(manifest).iter().any(|target| !batches.contains_key(&target.view.id)) {
            return Err(outdated());
        }
        rewrites.iter().try_for_each(|rewrite| rewrite.apply(manifest))?;
        manifest.batch_views.extend(batches.clone());
        Ok(())
    })?;
    Ok(Landing { manifest: number, error: None })
}

/// Marks the events to remove. It has no NULLs.
type Doomed<'a> = &'a (dyn Fn(&RecordBatch) -> Result<BooleanArray> + Sync);

/// The files of one stream that hold doomed events, and those that take their place.
struct Rewrite {
    stream: StreamId,
    removed: BTreeSet<String>,
    added: Vec<MasterFile>,
    deleted: u64,
}

impl Rewrite {
    fn new(
        work: &Work,
        manifest: &Arc<Manifest>,
        writer: &Writer,
        stream: &Stream,
        doomed: Doomed,
    ) -> Result<Self> {
        let storage = &work.worker.storage;
        let schema = stream.schema_with(&HIDDEN);
        let reader = EventReader::new(
            storage,
            manifest,
            stream.id,
            schema.fields().iter().map(|f| f.name().as_str()),
        )?;
        let files = manifest.archives.get(&stream.id).map_or(&[][..], |archive| &archive.files);
        work.tracker.expect(files.iter().map(|file| file.rows).sum());
        let rewrite = |file: &MasterFile| -> Result<Option<(String, Vec<MasterFile>, u64)>> {
            let mut deleted = 0;
            for events in reader.read(&Piece::whole(file)) {
                let events = events?;
                deleted += doomed(&events)?.true_count() as u64;
                work.tracker.advance(events.num_rows() as u64)?;
            }
            if deleted == 0 {
                return Ok(None);
            }
            let mut master =
                MasterWriter::new(&storage.store, writer, stream, file.partition).mixed(file.date.is_none());
            for events in reader.read(&Piece::whole(file)) {
                let events = events?;
                master.write(&filter_record_batch(&events, &not(&doomed(&events)?)?)?)?;
            }
            let mut kept = master.finish()?;
            if file.partition == Partition::LOADS {
                kept.iter_mut().for_each(|kept| kept.offsets = file.offsets.clone());
            }
            Ok(Some((file.path.clone(), kept, deleted)))
        };
        let mut all = Self { stream: stream.id, removed: BTreeSet::new(), added: Vec::new(), deleted: 0 };
        for (path, kept, deleted) in
            files.par_iter().map(rewrite).collect::<Result<Vec<_>>>()?.into_iter().flatten()
        {
            all.removed.insert(path);
            all.added.extend(kept);
            all.deleted += deleted;
        }
        Ok(all)
    }

    fn apply(&self, manifest: &mut Manifest) -> Result<()> {
        let archive = manifest.archive_mut(self.stream);
        let before = archive.files.len();
        archive.files.retain(|file| !self.removed.contains(&file.path));
        // Compaction has copied doomed events into another file.
        if before - archive.files.len() != self.removed.len() {
            return Err(outdated());
        }
        archive.files.extend(self.added.iter().cloned());
        archive.erasures += 1;
        Ok(())
    }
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
    let events = decoder.complete(&RecordBatch::try_from_iter(stored)?)?;
    let schema = decoder.stream().schema_with(&HIDDEN);
    let indices: Vec<usize> =
        schema.fields().iter().map(|field| events.schema_ref().index_of(field.name())).try_collect()?;
    let events = events.project(&indices)?;
    let doomed = |row: usize| {
        let (text, mut constants) = (texts.value(row), condition.constants.iter());
        match outcomes(condition, &events.slice(row, 1)).ok().and_then(|met| met.iter().next()?) {
            Some(true) => true,
            _ if objects.is_null(row) => constants.any(|constant| text.contains(constant)),
            Some(false) => false,
            None => constants.any(|constant| has_word(text, constant)),
        }
    };
    Ok((0..skipped.num_rows())
        .map(|row| Some(streams.value(row) == decoder.stream().name && doomed(row)))
        .collect())
}

fn has_word(text: &str, word: &str) -> bool {
    let stands_alone = |(at, _): (usize, &str)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + word.len()..].starts_with(char::is_alphanumeric)
    };
    !word.is_empty() && text.match_indices(word).any(stands_alone)
}
