//! One view on its way to a batch view.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dovetail_query::update::{self, Scan};
use dovetail_shared_logic::state::{Blocks, LAYOUT_VERSION, Run, batch_tier};
use dovetail_shared_logic::view::{Collectors, CompiledView, Part, Room, Spill};
use dovetail_shared_logic::{Error, ErrorKind, Position, Result};
use dovetail_storage::manifest::{BatchView, RunFile};
use dovetail_storage::runs::history;
use dovetail_storage::snapshot::Kept;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::{Context, scan};

pub(crate) struct State {
    /// The batch view that is being extended.
    pub base: Arc<BatchView>,
    /// For each part, the files of the first runs of its stack.
    listed: Vec<Vec<RunFile>>,
    pub kept: Kept,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Finished {
    pub batch: BatchView,
    /// The entries of its results.
    pub rows: u64,
    /// The error of a row on which the view's SQL fails. The batch view holds it too.
    pub failure: Option<Error>,
    /// The time that all its steps took.
    pub work: Duration,
}

impl Finished {
    /// `kept` is the state that the files of `parts` hold.
    pub fn new(kept: &Kept, cut: Position, parts: Vec<Vec<RunFile>>, work: Duration) -> Result<Self> {
        let view = &kept.compiled;
        let failure = match kept.check() {
            Err(error) if error.kind != ErrorKind::Invalid => return Err(error),
            checked => checked.err(),
        };
        let results = view.parts.iter().zip(&kept.stacks).filter(|(part, _)| part.result().is_some());
        let batch =
            BatchView { layout: LAYOUT_VERSION, fingerprint: view.fingerprint, cut, parts, error: None };
        Ok(Self { batch, rows: results.map(|(_, stack)| stack.entries()).sum(), failure, work })
    }
}

impl Spill for Context<'_> {
    /// No manifest will name the file, so clean-up removes it.
    fn spill(&self, view: &CompiledView, part: &Part, blocks: Blocks) -> Result<Option<Arc<dyn Run>>> {
        let files = &self.storage.run_files;
        files.write(self.writer, view, part, blocks)?.map(|file| files.open(&file, part)).transpose()
    }
}

impl Context<'_> {
    /// What one thread's collectors may use.
    pub fn room<'a>(&'a self, check: &'a (dyn Fn() -> Result<()> + Sync)) -> Room<'a> {
        Room { bytes: self.thread_bytes, files: self, check }
    }
}

impl State {
    pub fn new(context: &Context, view: CompiledView, base: Option<Arc<BatchView>>) -> Self {
        let files = &context.storage.run_files;
        let opened = base.and_then(|base| Some((files.stacks(&view, &base).ok()?, base)));
        let (mut stacks, base) = opened.unwrap_or_default();
        let mut listed = base.parts.clone();
        // With no events behind it, a base may still hold constants and totals, which would be computed again.
        if base.cut == Position::default() {
            (stacks, listed) = (view.empty(), vec![Vec::new(); view.parts.len()]);
        }
        Self { base, listed, kept: Kept::new(Arc::new(view), stacks) }
    }

    /// False if `base` could not be read, so that the view starts from nothing.
    pub fn extends(&self, base: &Arc<BatchView>) -> bool {
        Arc::ptr_eq(base, &self.base)
    }

    /// Whether its events come from the shared scan.
    pub fn is_scanned(&self) -> bool {
        scan::suffices(&self.kept.compiled, &self.base.cut)
    }

    pub fn finish(mut self, context: &Context) -> Result<Finished> {
        let (view, check) = (self.kept.compiled.clone(), || context.pace.advance(0));
        let (scanning, started) = (view.work.total(), Instant::now());
        let cut = context.manifest.archived().only(|stream| view.reads(stream));
        if !view.is_live() {
            self.run_query(context, &cut)?;
        } else if !self.is_scanned() {
            self.update(context, &cut)?;
        } else if self.base.cut == Position::default() {
            let expired =
                history::stacks(&*context.storage.store, &view, &context.manifest.history(view.view.id))?;
            self.kept
                .stacks
                .iter_mut()
                .zip(expired)
                .for_each(|(stack, expired)| stack.runs.extend(expired.runs));
        }
        // What the scan has left in memory is written part by part, so the collectors get half.
        let room = Room { bytes: context.thread_bytes / 2, ..context.room(&check) };
        let mut collectors = Collectors::new(&view, room);
        for number in 0..view.parts.len() {
            if self.is_scanned() {
                collectors.recompute(number, &self.kept.stacks)?;
                self.kept.stacks[number].runs.extend(collectors.close(number)?.runs);
            }
            self.write(context, number)?;
        }
        Finished::new(&self.kept, cut, self.listed, scanning + started.elapsed())
    }

    /// Keeps the rows of a batch-mode view's query.
    fn run_query(&mut self, context: &Context, cut: &Position) -> Result<()> {
        let (Context { engine, runtime, stop, pace, manifest, .. }, view) =
            (context, self.kept.compiled.clone());
        let Some(plan) = view.plain.clone() else { return Ok(()) };
        let mut rows = if manifest.histories.contains_key(&view.view.id) {
            let live = CompiledView::live(engine.environment(), &manifest.catalog, &view.view)?;
            let finish = live.finish.plan.clone();
            let rebuilding = stop.run_until_cancelled(engine.rebuild(manifest, cut, live, finish));
            runtime.block_on(rebuilding).unwrap_or_else(|| Err(Error::unavailable("the job was stopped")))?
        } else {
            runtime.block_on(engine.recompute(manifest, cut, plan))?
        };
        let mut count = 0;
        while let Some(rows) =
            runtime.block_on(stop.run_until_cancelled(rows.try_next())).transpose()?.flatten()
        {
            self.kept.stacks[0].push(view.numbered(count, &rows)?);
            count += rows.num_rows() as i64;
            self.limit_memory(context)?;
            pace.advance(0)?;
        }
        pace.advance(0)
    }

    /// Adds the events after the base's cut a micro-batch at a time.
    fn update(&mut self, context: &Context, cut: &Position) -> Result<()> {
        let (pace, view) = (context.pace, self.kept.compiled.clone());
        let scan = Scan::new(context.storage, context.manifest, [view.as_ref()], &self.base.cut, cut)?;
        pace.expect(scan.events());
        for batch in scan.micro_batches() {
            let (events, count) = batch?;
            let check = || pace.advance(0);
            let room = Room { bytes: context.thread_bytes / 4, ..context.room(&check) };
            update::apply(&mut self.kept, &events, room, usize::MAX)?;
            self.limit_memory(context)?;
            pace.advance(count as u64)?;
        }
        Ok(())
    }

    /// If the runs in memory are too large, merges those of each part into a file.
    fn limit_memory(&mut self, context: &Context) -> Result<()> {
        if self.kept.memory() > context.thread_bytes / 2 {
            (0..self.kept.stacks.len()).try_for_each(|part| self.kept.spill(part, context))?;
        }
        Ok(())
    }

    /// Writes a part's new runs as one file, with any older ones of their tier.
    fn write(&mut self, context: &Context, number: usize) -> Result<()> {
        let (files, view) = (&context.storage.run_files, &self.kept.compiled);
        let (part, stack, listed) =
            (&view.parts[number], &mut self.kept.stacks[number], &mut self.listed[number]);
        let written = RunFile::runs(listed).count();
        if stack.runs.len() > written {
            let tier = batch_tier(&stack.runs, written);
            let merged = stack.merge(tier.clone()).map(|block| context.pace.advance(0).and(block));
            let file = files.write(context.writer, view, part, merged)?;
            let kept = RunFile::runs(listed).take(tier.start).map(<[_]>::len).sum();
            listed.truncate(kept);
            stack.runs.truncate(tier.start);
            stack.runs.extend(file.as_ref().map(|file| files.open(file, part)).transpose()?);
            listed.extend(file);
        }
        Ok(())
    }
}
