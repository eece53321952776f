//! One view on its way to a batch view.

use std::sync::Arc;

use dovetail_query::update::{self, Scan};
use dovetail_shared_logic::state::{KeyRange, LAYOUT_VERSION, MemoryRun, Run, batch_tier, in_blocks};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Position, Result};
use dovetail_storage::manifest::{BatchView, RunFile};
use dovetail_storage::snapshot::Kept;
use futures::TryStreamExt;

use super::{Context, scan};

pub(crate) struct State {
    /// The batch view that is being extended. Its runs are the first of each stack.
    pub base: Arc<BatchView>,
    pub kept: Kept,
}

impl Context<'_> {
    /// Moves a run out of memory. No manifest will name its file, so clean-up removes it.
    pub fn spill(&self, view: &CompiledView, part: usize, run: Arc<dyn Run>) -> Result<Arc<dyn Run>> {
        let (files, part) = (&self.storage.run_files, &view.parts[part]);
        match files.write(self.writer, view, part, in_blocks(run.clone().scan(&KeyRange::default())))? {
            Some(file) => files.open(&file, part),
            None => Ok(run),
        }
    }
}

impl State {
    pub fn new(context: &Context, view: CompiledView, base: Option<Arc<BatchView>>) -> Self {
        let files = &context.storage.run_files;
        let opened = base.and_then(|base| Some((files.stacks(&view, &base).ok()?, base)));
        let (stacks, base) = opened.unwrap_or_else(|| {
            (
                view.empty(),
                Arc::new(BatchView { parts: vec![Vec::new(); view.parts.len()], ..BatchView::default() }),
            )
        });
        Self { base, kept: Kept::new(Arc::new(view), stacks) }
    }

    /// False if `base` could not be read, so that the view starts from nothing.
    pub fn extends(&self, base: &Arc<BatchView>) -> bool {
        Arc::ptr_eq(base, &self.base)
    }

    /// Whether its events come from the shared scan.
    pub fn is_scanned(&self) -> bool {
        scan::suffices(&self.kept.compiled, &self.base.cut)
    }

    /// Returns the batch view, and the number of entries in its results.
    pub fn finish(mut self, context: &Context) -> Result<(BatchView, u64)> {
        let view = self.kept.compiled.clone();
        let cut = context.manifest.archived().only(|stream| view.reads(stream));
        if !view.is_live() {
            self.run_query(context, &cut)?;
        } else if !self.is_scanned() {
            self.update(context, &cut)?;
        }
        let (mut parts, mut rows) = (Vec::new(), 0);
        for (number, part) in view.parts.iter().enumerate() {
            if self.is_scanned() {
                self.derive(context, number)?;
            }
            parts.push(self.write(context, number)?);
            rows += part.result.as_ref().map_or(0, |_| self.kept.stacks[number].entries());
        }
        Ok((
            BatchView { layout: LAYOUT_VERSION, fingerprint: view.fingerprint, cut, parts, error: None },
            rows,
        ))
    }

    /// Keeps the rows of a batch-mode view's query.
    fn run_query(&mut self, context: &Context, cut: &Position) -> Result<()> {
        let (Context { engine, runtime, stop, pace, manifest, .. }, view) =
            (context, self.kept.compiled.clone());
        let Some(plan) = view.plain.clone() else { return Ok(()) };
        let mut rows = runtime.block_on(engine.recompute(manifest, cut, plan))?;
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
            update::apply(&mut self.kept, &events, usize::MAX)?;
            self.limit_memory(context)?;
            pace.advance(count as u64)?;
        }
        Ok(())
    }

    /// If the runs in memory are too large, merges those of each part into a file.
    fn limit_memory(&mut self, context: &Context) -> Result<()> {
        if self.kept.memory() <= context.thread_bytes {
            return Ok(());
        }
        let (files, view) = (&context.storage.run_files, &self.kept.compiled);
        for (part, stack, in_files) in
            itertools::izip!(&view.parts, &mut self.kept.stacks, &mut self.kept.batch_runs)
        {
            let file = files.write(context.writer, view, part, stack.merge(*in_files..stack.runs.len()))?;
            stack.runs.truncate(*in_files);
            stack.runs.extend(file.map(|file| files.open(&file, part)).transpose()?);
            *in_files = stack.runs.len();
        }
        Ok(())
    }

    /// Adds to a part what it draws from the earlier parts, which are complete.
    fn derive(&mut self, context: &Context, part: usize) -> Result<()> {
        let view = &self.kept.compiled;
        let keeper = &view.parts[part].keeper;
        let (mut collector, mut runs) = (keeper.collector()?, Vec::new());
        view.feed_derived(part, &self.kept.stacks, &mut |rows| {
            collector.push(rows)?;
            if collector.memory() > context.thread_bytes {
                let full = std::mem::replace(&mut collector, keeper.collector()?);
                runs.push(context.spill(view, part, MemoryRun::new(vec![full.finish()?]))?);
            }
            context.pace.advance(0)
        })?;
        self.kept.stacks[part].runs.extend(runs);
        self.kept.stacks[part].push(collector.finish()?);
        Ok(())
    }

    /// Writes a part's new runs as one file, with any older ones of their tier, and returns all its files.
    fn write(&mut self, context: &Context, number: usize) -> Result<Vec<RunFile>> {
        let (files, view) = (&context.storage.run_files, &self.kept.compiled);
        let (part, stack) = (&view.parts[number], &mut self.kept.stacks[number]);
        let mut listed = self.base.parts[number].clone();
        if stack.runs.len() > listed.len() {
            let tier = batch_tier(&stack.runs, listed.len());
            let merged = stack.merge(tier.clone()).map(|block| context.pace.advance(0).and(block));
            let file = files.write(context.writer, view, part, merged)?;
            listed.truncate(tier.start);
            stack.runs.truncate(tier.start);
            stack.runs.extend(file.as_ref().map(|file| files.open(file, part)).transpose()?);
            listed.extend(file);
        }
        Ok(listed)
    }
}
