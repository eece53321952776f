//! Computing batch views from the master dataset.
//!
//! A full computation makes one scan of each stream for all views, adds their expired history, and then
//! finishes each view part by part.
//! Extending a batch view takes the same path over the new events if the view is additive, and otherwise
//! updates it as the speed layer would. Either way the new runs are stacked on the old, and the top of the
//! stack is written as one file. With a [`crate::cluster`], executors take the same steps.

mod pace;
pub(crate) mod scan;
mod state;

use std::sync::Arc;
use std::time::Duration;

use dovetail_query::Engine;
use dovetail_query::update::isolated;
use dovetail_shared_logic::catalog::{Catalog, StreamId, View};
use dovetail_shared_logic::view::CompiledView;
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::Storage;
use dovetail_storage::manifest::{BatchView, FreshPaths, Manifest};
use itertools::Itertools;
pub(crate) use pace::{Pace, Throttle};
use rayon::prelude::*;
pub(crate) use state::{Finished, State};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub(crate) struct Target {
    pub view: Arc<View>,
    /// The batch view to extend. If there is none, or it cannot be read, the view is computed in full.
    pub base: Option<Arc<BatchView>>,
}

impl Target {
    /// Whether the view may depend on one of the `chosen` streams.
    pub fn reads(&self, catalog: &Catalog, chosen: impl Fn(StreamId) -> bool) -> bool {
        catalog.read_by(&self.view).into_iter().any(chosen)
    }
}

pub(crate) struct Computed {
    pub view: Arc<View>,
    pub batch: Result<Arc<BatchView>>,
    /// The entries of its results.
    pub rows: u64,
    /// Whether it was computed from all events, with no earlier batch view.
    pub recomputed: bool,
    pub work: Option<Duration>,
    /// Why there is no batch view, or the error of a row in it.
    pub error: Option<Error>,
}

impl Computed {
    pub fn new(view: Arc<View>, finished: Result<Finished>, extended: bool) -> Self {
        let rows = finished.as_ref().map_or(0, |finished| finished.rows);
        let recomputed = finished.is_ok() && !extended;
        let work = finished.as_ref().ok().map(|finished| finished.work);
        let error =
            finished.as_ref().map_or_else(|error| Some(error.clone()), |finished| finished.failure.clone());
        Self { view, batch: finished.map(|finished| Arc::new(finished.batch)), rows, recomputed, work, error }
    }

    pub fn named_error(&self) -> Option<Error> {
        Some(self.error.clone()?.within(format_args!("view {}", self.view.name)))
    }
}

/// What the steps of one computation share, in a job or in an executor's task.
pub(crate) struct Context<'a> {
    pub storage: &'a Storage,
    pub engine: &'a Engine,
    pub runtime: &'a Handle,
    /// Once this is cancelled, `pace` fails.
    pub stop: &'a CancellationToken,
    pub pace: &'a dyn Pace,
    pub manifest: &'a Arc<Manifest>,
    pub writer: &'a dyn FreshPaths,
    /// The memory that each thread may fill before it spills.
    pub thread_bytes: usize,
}

/// Computes views of the context's manifest over everything that it has archived. One view's failure is its own.
pub(crate) fn compute(context: &Context, targets: Vec<Target>) -> Result<Vec<Computed>> {
    let begin = |target: &Target| {
        Ok(State::new(
            context,
            CompiledView::new(&context.storage.environment, &context.manifest.catalog, &target.view)?,
            target.base.clone(),
        ))
    };
    let mut states: Vec<Result<State>> = targets.iter().map(begin).collect();

    let scanned = states.iter_mut().filter(|state| state.as_ref().is_ok_and(State::is_scanned));
    let key = |state: &State| scan::key(&state.kept.compiled, &state.base.cut);
    for group in scanned.into_group_map_by(|state| state.as_ref().ok().map(key)).into_values() {
        scan_together(context, group)?;
    }
    let finish = |(target, state): (Target, Result<State>)| {
        let extended = state.as_ref().is_ok_and(|state| target.base.is_some_and(|base| state.extends(&base)));
        Computed::new(target.view, state.and_then(|state| isolated(|| state.finish(context))), extended)
    };
    let computed = targets.into_par_iter().zip(states).with_max_len(1).map(finish).collect();
    // If the job must stop, that is its error and not a view's.
    context.pace.advance(0)?;
    Ok(computed)
}

/// Adds to each state the runs of the archived events after its cut. The states have one [`scan::key`].
fn scan_together(context: &Context, states: Vec<&mut Result<State>>) -> Result<()> {
    let begun = states.iter().filter_map(|state| state.as_ref().ok()).collect_vec();
    let views = begun.iter().map(|state| state.kept.compiled.clone()).collect_vec();
    let from = begun.iter().fold(Default::default(), |from, state| state.base.cut.latest(&from));
    for (state, gained) in states.into_iter().zip(scan::collect(context, &views, &from)?) {
        match (state, gained) {
            (Ok(state), Ok(runs)) => {
                state.kept.stacks.iter_mut().zip(runs).for_each(|(stack, runs)| stack.runs.extend(runs))
            }
            (state, Err(error)) => *state = Err(error),
            (Err(_), _) => {}
        }
    }
    Ok(())
}
