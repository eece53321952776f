//! How a view's rows differ between two snapshots.

use arrow::array::RecordBatch;
use datafusion::logical_expr::LogicalPlan;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::view::{CompiledView, Difference, Part};
use dovetail_storage::snapshot::Snapshot;

use crate::Engine;

/// What has become of a view between two snapshots.
pub enum Step {
    Unchanged,
    Redefined,
    Changed(Change),
}

pub struct Change {
    pub removed: RecordBatch,
    pub added: RecordBatch,
    /// All the rows of the new snapshot, if they were computed and the view is not [repeatable](is_repeatable).
    /// They are then the better thing to compare with what a subscriber has.
    pub whole: Option<RecordBatch>,
}

/// Where each key of the state gives its own rows, only the keys that were touched are read. Otherwise, and
/// across a landing, both results are computed whole.
pub async fn between(engine: &Engine, old: &Snapshot, new: &Snapshot, name: &str) -> Result<Step> {
    let [before, after] = [old, new].map(|snapshot| snapshot.manifest.catalog.views.get(name));
    let Some((_, view)) = before.zip(after).filter(|(before, after)| before.id == after.id) else {
        return Ok(Step::Redefined);
    };
    let (earlier, later) = (old.kept(view)?, new.kept(view)?);
    let touched = later.trail.since(&earlier.trail);
    if touched.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Step::Unchanged);
    }
    let keys = touched.filter(|_| is_key_wise(&later.compiled.finish.plan));
    let (before, after) =
        (engine.served(old, view, keys.as_deref()).await?, engine.served(new, view, keys.as_deref()).await?);
    let (difference, whole) = if keys.is_some() || is_repeatable(&later.compiled) {
        (Difference::exactly(&before, &after)?, None)
    } else if has_same_events(old, new, &later.compiled) {
        // A landing has only summed the same floats in another order, unless it has repaired drift.
        (Difference::between(&before, &after, &[])?, None)
    } else {
        (Difference::exactly(&before, &after)?, Some(after))
    };
    Ok(Step::Changed(Change { removed: difference.left, added: difference.right, whole }))
}

/// Whether the same events give the same rows to the last bit, however the state has been merged. If not, the rows
/// that a [`Change`] removes may not quite be those that an earlier one added.
pub fn is_repeatable(view: &CompiledView) -> bool {
    let is_exact = |part: &Part| part.result().is_none_or(|result| result.is_repeatable);
    view.is_live() && is_key_wise(&view.finish.plan) && view.parts.iter().all(is_exact)
}

fn has_same_events(old: &Snapshot, new: &Snapshot, view: &CompiledView) -> bool {
    let events = |snapshot: &Snapshot| {
        let state = snapshot.views.get(&view.view.id).filter(|_| !view.is_live());
        let position = state.map_or(&snapshot.position, |state| &state.batch.cut);
        let erasures = |stream| snapshot.manifest.archives.get(stream).map_or(0, |archive| archive.erasures);
        (position.only(|stream| view.reads(stream)), view.inputs.keys().map(erasures).sum::<u64>())
    };
    events(old) == events(new)
        && !view.inputs.keys().any(|&stream| new.manifest.restates(&old.manifest, stream))
}

/// All the rows of a view, as [`between`] gives them.
pub async fn whole(engine: &Engine, snapshot: &Snapshot, view: &View) -> Result<RecordBatch> {
    engine.served(snapshot, view, None).await
}

fn is_key_wise(finish: &LogicalPlan) -> bool {
    match finish {
        LogicalPlan::TableScan(_) | LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => true,
        LogicalPlan::Sort(sort) => sort.fetch.is_none() && is_key_wise(&sort.input),
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::Union(_) => finish.inputs().into_iter().all(is_key_wise),
        _ => false,
    }
}
