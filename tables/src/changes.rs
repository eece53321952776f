//! How a view's rows differ between two snapshots.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::logical_expr::LogicalPlan;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::view::Difference;
use dovetail_storage::deltas::Snapshot;

use crate::Engine;

/// The removed and the added rows, or `None` if the view's definition has changed.
///
/// Where each key of the state gives its own rows, only the keys that were touched are read. Otherwise, and
/// across a landing, both results are computed whole.
pub async fn between(
    engine: &Engine,
    old: &Arc<Snapshot>,
    new: &Arc<Snapshot>,
    name: &str,
) -> Result<Option<(Vec<RecordBatch>, Vec<RecordBatch>)>> {
    let [before, after] = [old, new].map(|snapshot| snapshot.manifest.catalog.views.get(name));
    let Some((_, view)) = before.zip(after).filter(|(before, after)| before.id == after.id) else {
        return Ok(None);
    };
    let (earlier, later) = (old.kept(view)?, new.kept(view)?);
    let touched = later.trail.since(&earlier.trail);
    if touched.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Some((Vec::new(), Vec::new())));
    }
    let keys = touched.filter(|_| is_key_wise(&later.compiled.finish)).map(Arc::from);
    let (removed, added) =
        (engine.served(old, view, keys.clone()).await?, engine.served(new, view, keys.clone()).await?);
    // Untouched floats may have been summed in another order, which is no change.
    let difference = match keys {
        Some(_) => Difference::exactly(&removed, &added)?,
        None => Difference::between(&removed, &added, &[])?,
    };
    Ok(Some((vec![difference.left], vec![difference.right])))
}

/// All the rows of a view, as [`between`] gives them.
pub async fn whole(engine: &Engine, snapshot: &Snapshot, view: &View) -> Result<RecordBatch> {
    engine.served(snapshot, view, None).await
}

fn is_key_wise(finish: &LogicalPlan) -> bool {
    let mut has_subquery = false;
    let _ = finish.apply_subqueries(|_| {
        has_subquery = true;
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Stop)
    });
    match finish {
        _ if has_subquery => false,
        LogicalPlan::TableScan(_) => true,
        LogicalPlan::Sort(sort) => sort.fetch.is_none() && is_key_wise(&sort.input),
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Unnest(_) => finish.inputs().into_iter().all(is_key_wise),
        _ => false,
    }
}
