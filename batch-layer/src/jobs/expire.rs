//! Retention: a full run folds the events that are too old into each view's history, and removes them in its commit.
//!
//! ```text
//! before    master: 10 (old), 1       history: none          batch view: sum 11
//! after     master: 1                 history: sum 10        batch view: sum 11
//! ```
//!
//! A batch view is the same either way, so nothing is recomputed for it. But none may stand before an expired event,
//! since that could not be replayed. So a stream's events expire only if all its views land with the run.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{and, and_not, prep_null_mask_filter};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use dovetail_shared_logic::catalog::{Stream, StreamId, View, ViewId, hidden};
use dovetail_shared_logic::state::{Stack, batch_tier};
use dovetail_shared_logic::view::{CompiledView, Spill, Winners};
use dovetail_shared_logic::{Error, Partition, Position, Result};
use dovetail_storage::manifest::{Manifest, MasterFile, Share, Writer};
use dovetail_storage::runs::history;
use itertools::Itertools;
use rayon::prelude::*;

use super::Work;
use super::rewrite::{Copier, Rewrite};
use crate::compute::scan::{self, PartRuns};

/// The events of one stream that go, and what views keep of them.
pub(super) struct Expiry {
    pub stream: Arc<Stream>,
    pub events: u64,
    horizon: i64,
    rewrite: Rewrite,
    /// For each view of the stream, its new shares.
    shares: BTreeMap<ViewId, Vec<Share>>,
}

impl Expiry {
    /// Whether it still holds. A view may have landed meanwhile, or the stream may have been altered.
    pub fn fits(&self, manifest: &Manifest) -> bool {
        let is_alike = |now: &Arc<Stream>| now.options == self.stream.options;
        manifest.catalog.stream(self.stream.id).is_some_and(is_alike)
            && self.rewrite.fits(manifest)
            && readers(manifest, self.stream.id).all(|view| self.shares.contains_key(&view.id))
    }

    pub fn apply(&self, manifest: &mut Manifest) -> Result<()> {
        self.rewrite.apply(manifest)?;
        let archive = manifest.archive_mut(self.stream.id);
        archive.expired = archive.expired.and(&self.stream, self.events, self.horizon);
        for (&view, shares) in &self.shares {
            for share in shares {
                Arc::make_mut(manifest.histories.entry(view).or_default()).set(share.clone());
            }
        }
        Ok(())
    }
}

fn readers(manifest: &Manifest, stream: StreamId) -> impl Iterator<Item = &Arc<View>> {
    manifest.catalog.materialized().filter(move |view| manifest.catalog.read_by(view).contains(&stream))
}

pub(super) struct Expiring<'a> {
    pub work: &'a Work<'a>,
    pub writer: &'a Writer,
    /// The run has computed its views from this one.
    pub computed: &'a Arc<Manifest>,
    /// Files may have been merged since, and no more are while the run goes on.
    pub latest: Arc<Manifest>,
    /// The views that land with the run.
    pub landing: &'a (dyn Fn(ViewId) -> bool + Sync),
}

impl Expiring<'_> {
    /// For each stream with events that are due, their expiry, or why they must wait.
    pub fn all(&self) -> Vec<Result<Expiry>> {
        let now = self.work.worker.storage.log.now();
        let expiry = |stream: &Arc<Stream>| {
            let held_up =
                |error: Error| error.within(format_args!("the old events of {} cannot expire", stream.name));
            self.of(stream, now).map_err(held_up).transpose()
        };
        self.latest.catalog.all_streams().filter_map(expiry).collect()
    }

    fn of(&self, stream: &Arc<Stream>, now: i64) -> Result<Option<Expiry>> {
        let catalog = &self.latest.catalog;
        let horizon_of = |stream: &Arc<Stream>| Some(stream.options.retention?.horizon(now));
        let is_rejects = stream.id == StreamId::REJECTS;
        let horizon = if is_rejects {
            catalog.streams.values().filter_map(horizon_of).max()
        } else {
            horizon_of(stream)
        };
        let (Some(horizon), cut) = (horizon, self.computed.archived()) else { return Ok(None) };
        let end = |file: &MasterFile| cut.offset(stream.id, file.partition);
        let files = self
            .latest
            .files(stream.id)
            .filter(|file| file.min_time < horizon && file.offsets.start < end(file));
        let files = files.collect_vec();
        if files.is_empty() {
            return Ok(None);
        }

        let current = (!stream.options.primary_key.is_empty()).then(|| self.winners(stream)).transpose()?;
        let due = |file: &MasterFile, events: &RecordBatch| -> Result<BooleanArray> {
            let times = events[stream.event_time()].as_primitive::<TimestampMicrosecondType>();
            let mut due = BooleanArray::from_unary(times, |time| time < horizon);
            if is_rejects {
                // A skipped event lasts as long as those of its stream, by its arrival.
                let horizons = events["stream"]
                    .as_string::<i32>()
                    .iter()
                    .map(|name| horizon_of(catalog.once_named(name?)?));
                due = times.iter().zip(horizons).map(|(time, horizon)| Some(time? < horizon?)).collect();
            }
            if file.partition != Partition::LOADS {
                let (offsets, end) = (events[hidden::OFFSET].as_primitive::<Int64Type>(), end(file));
                due = and(&due, &BooleanArray::from_unary(offsets, |offset| offset.cast_unsigned() < end))?;
            }
            if let Some((winners, part)) = &current {
                due = and_not(&due, &winners.among(part, events)?)?;
            }
            Ok(if due.nulls().is_some() { prep_null_mask_filter(&due) } else { due })
        };
        let copier = Copier::new(self.work, &self.latest, self.writer, stream)?;
        // What stays of a file, and what goes.
        let split = |file: &MasterFile| -> Result<(Vec<MasterFile>, Vec<MasterFile>)> {
            let is_all =
                !is_rejects && current.is_none() && file.max_time < horizon && file.offsets.end <= end(file);
            let due = |events: &RecordBatch| due(file, events);
            self.work.tracker.expect(if is_all { 0 } else { file.rows });
            Ok(match if is_all { file.rows } else { copier.count(file, &due)? } {
                0 => (Vec::new(), Vec::new()),
                all if all == file.rows => (Vec::new(), vec![file.clone()]),
                _ => (copier.without(file, &due)?, copier.only(file, &due)?),
            })
        };
        let (mut rewrite, mut gone) = (Rewrite::new(stream.id), Vec::new());
        let splits = files.par_iter().map(|file| split(file)).collect::<Result<Vec<_>>>()?;
        for (file, (kept, due)) in files.into_iter().zip(splits).filter(|(_, (_, due))| !due.is_empty()) {
            rewrite.replace(file, kept);
            gone.extend(due);
        }
        let events = gone.iter().map(|file| file.rows).sum();
        if events == 0 {
            return Ok(None);
        }
        let shares = self.fold(stream.id, gone, events)?;
        Ok(Some(Expiry { stream: stream.clone(), events, horizon, rewrite, shares }))
    }

    /// What finds the current rows of a stream with a primary key, which never expire.
    fn winners(&self, stream: &Stream) -> Result<(Winners, Stack)> {
        let manifest =
            Arc::new(Manifest { catalog: self.latest.catalog.clone(), ..Manifest::clone(self.computed) });
        let context = self.work.context(&manifest, self.writer);
        let winners = Winners::new(&context.storage.environment, &manifest.catalog, stream)?;
        let (view, mut part) = (&winners.view, winners.view.empty().swap_remove(0));
        part.runs = scan::collect(&context, std::slice::from_ref(view), &Position::default())?
            .swap_remove(0)?
            .swap_remove(0);
        part.runs =
            Vec::from_iter(context.storage.run_files.spill(view, &view.parts[0], part.merge_change())?);
        Ok((winners, part))
    }

    /// Adds the events in `files` to the history of each view of their stream.
    fn fold(
        &self,
        stream: StreamId,
        files: Vec<MasterFile>,
        events: u64,
    ) -> Result<BTreeMap<ViewId, Vec<Share>>> {
        let mut alone = Manifest::clone(&self.latest);
        alone.archives.retain(|&id, _| id == stream);
        alone.archive_mut(stream).files = files.into_iter().collect();
        let alone = Arc::new(alone);
        let context = self.work.context(&alone, self.writer);
        let within = |view: &View| {
            let name = view.name.clone();
            move |error: Error| error.within(format_args!("view {name} cannot keep them"))
        };
        let compile = |view: &Arc<View>| match (self.landing)(view.id) {
            true => CompiledView::live(&context.storage.environment, &alone.catalog, view).map(Arc::new),
            false => Err(Error::conflict("this run has not computed it, so the next one will try again")),
        };
        let views: Vec<_> =
            readers(&alone, stream).map(|view| compile(view).map_err(within(view))).try_collect()?;
        let gained = scan::collect(&context, &views, &Position::default())?;
        let shares = |(view, gained): (&Arc<CompiledView>, Result<PartRuns>)| {
            let shares = gained.and_then(|gained| self.shares(view, stream, gained, events));
            Ok((view.view.id, shares.map_err(within(&view.view))?))
        };
        views.par_iter().zip(gained).map(shares).collect()
    }

    fn shares(
        &self,
        view: &CompiledView,
        stream: StreamId,
        gained: PartRuns,
        events: u64,
    ) -> Result<Vec<Share>> {
        let (store, known) = (&*self.work.worker.storage.store, self.latest.history(view.view.id));
        known.check(view)?;
        let stack = |part: usize, runs| Stack { merger: view.parts[part].merger.clone(), runs };
        // Once an event is gone, its error could never be mended.
        CompiledView::check(&stack(view.errors_part(), gained[view.errors_part()].clone()))?;
        let mut shares = Vec::new();
        for intake in
            view.intakes.iter().filter(|intake| intake.stream == stream).unique_by(|intake| intake.recipe)
        {
            let empty = Share { stream, recipe: intake.recipe, events: 0, erased: 0, files: Vec::new() };
            let mut share = known.share(intake.recipe).cloned().unwrap_or(empty);
            share.events += events;
            if !gained[intake.part].is_empty() {
                let mut stack = stack(intake.part, Vec::new());
                stack.runs =
                    share.files.iter().map(|file| history::open(store, file, &stack.merger)).try_collect()?;
                stack.runs.extend(gained[intake.part].iter().cloned());
                let tier = batch_tier(&stack.runs, share.files.len());
                let merged = stack.merge(tier.clone()).map(|block| self.work.tracker.advance(0).and(block));
                share.files.truncate(tier.start);
                share.files.extend(history::write(store, self.writer, view.view.id, merged)?);
            }
            shares.push(share);
        }
        Ok(shares)
    }
}
