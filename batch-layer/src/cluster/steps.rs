//! What an executor does for each kind of task.

use std::sync::Arc;
use std::time::Duration;

use dovetail_query::update::isolated;
use dovetail_shared_logic::catalog::{Catalog, View};
use dovetail_shared_logic::state::{Run, Stack};
use dovetail_shared_logic::view::{Collectors, CompiledView, Part};
use dovetail_shared_logic::{ErrorKind, Position, Result};
use dovetail_storage::manifest::BatchView;
use dovetail_storage::runs::history;
use dovetail_storage::snapshot::Kept;
use itertools::Itertools;

use super::task::{Order, PartFiles, Reply, SplitStep, Step};
use crate::compute::{Context, Finished, State, scan};

pub fn perform(context: &Context, order: &Order) -> Result<Reply> {
    let compile = |view| CompiledView::new(&context.storage.environment, &order.manifest.catalog, view);
    match &order.step {
        Step::Scan { views, from } => scan_share(context, &order.manifest.catalog, views, from),
        Step::Finish { view, base, gained } => finish(context, compile(view)?, base.as_ref(), gained),
        Step::Split { view, files, step } => split(context, compile(view)?, files, *step),
    }
}

fn split(context: &Context, view: CompiledView, files: &PartFiles, step: SplitStep) -> Result<Reply> {
    let (Context { storage, manifest, .. }, mut stacks) = (context, view.empty());
    for (stack, part, files) in itertools::izip!(&mut stacks, &view.parts, files) {
        stack.runs = storage.run_files.runs(files, part)?;
    }
    let gain = |work: &dyn Fn() -> Result<PartFiles>| {
        let files = view.work.time(|| isolated(work));
        Ok(Reply::Gained(vec![views_own(files.map(|files| (files, view.work.total())))?]))
    };
    match step {
        SplitStep::Recall => gain(&|| {
            let expired = history::stacks(&*storage.store, &view, &manifest.history(view.view.id))?;
            write_share(context, &view, expired.into_iter().map(|stack| stack.runs).collect())
        }),
        SplitStep::Merge { part, slice } => gain(&|| {
            let cut = slice.cut(&stacks[part], stacks[part].merger.layout().key_columns)?;
            let merged = cut.merge(0..cut.runs.len()).map(|block| context.pace.advance(0).and(block));
            let mut files = vec![Vec::new(); view.parts.len()];
            files[part].extend(storage.run_files.write(context.writer, &view, &view.parts[part], merged)?);
            Ok(files)
        }),
        SplitStep::Operate { stage, slice } => gain(&|| {
            let check = || context.pace.advance(0);
            let mut collectors = Collectors::new(&view, context.room(&check));
            collectors.recompute_slice(stage, slice, stacks.clone())?;
            let gained = (0..view.parts.len()).map(|part| collectors.close(part).map(|stack| stack.runs));
            write_share(context, &view, gained.try_collect()?)
        }),
        SplitStep::Seal => {
            let cut = manifest.archived().only(|stream| view.reads(stream));
            let finished =
                Finished::new(&Kept::new(Arc::new(view), stacks), cut, files.clone(), Duration::ZERO);
            Ok(Reply::Finished(views_own(finished)?))
        }
    }
}

fn scan_share(context: &Context, catalog: &Catalog, views: &[Arc<View>], from: &Position) -> Result<Reply> {
    let views: Vec<_> = views
        .iter()
        .map(|view| CompiledView::new(&context.storage.environment, catalog, view).map(Arc::new))
        .try_collect()?;
    let gained = scan::collect(context, &views, from)?;
    let written = views.iter().zip(gained).map(|(view, runs)| {
        let files = runs.and_then(|runs| view.work.time(|| isolated(|| write_share(context, view, runs))));
        views_own(files.map(|files| (files, view.work.total())))
    });
    Ok(Reply::Gained(written.try_collect()?))
}

/// Merges each part's runs into one file.
fn write_share(context: &Context, view: &CompiledView, parts: Vec<Vec<Arc<dyn Run>>>) -> Result<PartFiles> {
    let write = |(part, runs): (&Part, Vec<Arc<dyn Run>>)| {
        let merged = Stack { merger: part.merger.clone(), runs }
            .merge_change()
            .map(|block| context.pace.advance(0).and(block));
        Ok(Vec::from_iter(context.storage.run_files.write(context.writer, view, part, merged)?))
    };
    view.parts.iter().zip(parts).map(write).collect()
}

fn finish(
    context: &Context,
    view: CompiledView,
    base: Option<&Arc<BatchView>>,
    gained: &PartFiles,
) -> Result<Reply> {
    let mut state = State::new(context, view, base.cloned());
    if base.is_some_and(|base| !state.extends(base)) {
        return Ok(Reply::BaseUnreadable);
    }
    for (stack, part, files) in itertools::izip!(&mut state.kept.stacks, &state.kept.compiled.parts, gained) {
        stack.runs.extend(context.storage.run_files.runs(files, part)?);
    }
    Ok(Reply::Finished(views_own(isolated(|| state.finish(context)))?))
}

/// Tells a view's own failure from one of the store, which another attempt may not meet.
fn views_own<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
        outcome => Ok(outcome),
    }
}
