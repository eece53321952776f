//! Computing batch views from the master dataset.
//!
//! A full computation makes one scan of each stream for all views, and then finishes each view part by part.
//! Extending a batch view takes the same path over the new events if the view is additive, and otherwise
//! updates it as the speed layer would. Either way the new runs are stacked on the old, and the top of the
//! stack is written as one file.

mod scan;
mod state;

use std::sync::Arc;

use dovetail_shared_logic::catalog::{Catalog, StreamId, View};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::manifest::{BatchView, Manifest, Writer};
use dovetail_tables::update::isolated;
use itertools::Itertools;
use rayon::prelude::*;
use state::State;

use crate::jobs::Work;

pub(crate) struct Target {
    pub view: Arc<View>,
    /// The batch view to extend. If there is none, or it cannot be read, the view is computed in full.
    pub base: Option<Arc<BatchView>>,
}

impl Target {
    /// Whether the view may depend on one of the `chosen` streams.
    pub fn reads(&self, catalog: &Catalog, chosen: impl Fn(StreamId) -> bool + Copy) -> bool {
        fn reads(view: &View, catalog: &Catalog, chosen: impl Fn(StreamId) -> bool + Copy) -> bool {
            view.streams.keys().any(|&stream| chosen(stream))
                || view
                    .views
                    .iter()
                    .filter_map(|name| catalog.views.get(name))
                    .any(|view| reads(view, catalog, chosen))
        }
        reads(&self.view, catalog, chosen)
    }
}

pub(crate) struct Computed {
    pub view: Arc<View>,
    pub batch: Result<Arc<BatchView>>,
    /// The entries of its results.
    pub rows: u64,
}

impl Computed {
    pub fn named_error(&self) -> Option<Error> {
        Some(self.batch.clone().err()?.within(format_args!("view {}", self.view.name)))
    }
}

/// What the steps of one computation share.
struct Context<'a> {
    work: &'a Work<'a>,
    manifest: &'a Arc<Manifest>,
    writer: &'a Writer,
    /// The memory that each thread may fill before it spills.
    thread_bytes: usize,
}

/// Computes views of `catalog` over everything that `manifest` has archived. One view's failure is its own.
pub(crate) fn compute(
    work: &Work,
    manifest: &Arc<Manifest>,
    catalog: &Catalog,
    writer: &Writer,
    targets: Vec<Target>,
) -> Result<Vec<Computed>> {
    let thread_bytes = work.worker.memory_bytes / rayon::current_num_threads();
    let context = Context { work, manifest, writer, thread_bytes };
    let begin = |target: &Target| {
        Ok(State::new(&context, CompiledView::new(catalog, &target.view)?, target.base.clone()))
    };
    let mut states: Vec<Result<State>> = targets.iter().map(begin).collect();

    let scanned = states.iter_mut().filter(|state| state.as_ref().is_ok_and(State::is_scanned));
    let by_start = scanned.into_group_map_by(|state| state.as_ref().ok().map(State::scan_key));
    for mut group in by_start.into_values() {
        scan::collect(&context, &mut group)?;
    }
    let finish = |(target, state): (Target, Result<State>)| {
        let finished = state.and_then(|state| isolated(|| state.finish(&context)));
        let rows = finished.as_ref().map_or(0, |(_, rows)| *rows);
        Computed { view: target.view, batch: finished.map(|(batch, _)| Arc::new(batch)), rows }
    };
    let computed = targets.into_par_iter().zip(states).with_max_len(1).map(finish).collect();
    // If the job must stop, that is its error and not a view's.
    work.advance(0)?;
    Ok(computed)
}
