//! Checking served views: against a new batch view at a landing, and against plain SQL on demand.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::logical_expr::{Expr, LogicalPlan, Sort};
use dovetail_shared_logic::meaning::Resolved;
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::state::{Block, KeyRange, align};
use dovetail_shared_logic::view::{CompiledView, Difference, approximate_columns};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::snapshot::{Kept, Snapshot};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use serde_json::{Map, Value, json};

use crate::Engine;
use crate::engine::shown;

const SAMPLES: usize = 10;

#[derive(Default)]
pub struct Comparison {
    /// The rows of the recomputation.
    pub rows: u64,
    pub differing: u64,
    /// Some differing rows, as `{"served": row, "recomputed": row}`. A side that lacks the row has null.
    pub samples: Vec<Value>,
}

/// Compares two sequences of rows that come in about the same order.
///
/// A float that differs in its last digits can sort its row into another batch. So a row that finds no twin waits for a
/// while.
struct Matching<'a> {
    names: &'a [String],
    approximate: &'a [bool],
    /// The served rows and the recomputed ones that have found no twin.
    waiting: Option<Difference>,
    found: Comparison,
}

impl<'a> Matching<'a> {
    const MOST_WAITING: usize = 1 << 16;

    fn new(names: &'a [String], approximate: &'a [bool], found: Comparison) -> Self {
        Self { names, approximate, waiting: None, found }
    }

    fn add(&mut self, mut served: RecordBatch, mut recomputed: RecordBatch) -> Result<()> {
        if let Some(Difference { left, right }) = self.waiting.take().filter(|waiting| waiting.rows() > 0) {
            served = concat_batches(left.schema_ref(), [&left, &served])?;
            recomputed = concat_batches(right.schema_ref(), [&right, &recomputed])?;
        }
        let difference = Difference::between(&served, &recomputed, self.approximate)?;
        let is_long = difference.rows() > Self::MOST_WAITING;
        self.waiting = Some(difference);
        if is_long { self.count() } else { Ok(()) }
    }

    /// Counts the rows that are waiting as differing.
    fn count(&mut self) -> Result<()> {
        let Some(difference) = self.waiting.take() else { return Ok(()) };
        self.found.differing += difference.rows() as u64;
        for row in (0..difference.rows()).take(SAMPLES - self.found.samples.len()) {
            let [served, recomputed] =
                [&difference.left, &difference.right].map(|rows| sample(rows, row, self.names));
            self.found.samples.push(json!({ "served": served?, "recomputed": recomputed? }));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Comparison> {
        self.count()?;
        Ok(self.found)
    }
}

fn sample(rows: &RecordBatch, row: usize, names: &[String]) -> Result<Value> {
    if row >= rows.num_rows() {
        return Ok(Value::Null);
    }
    let mut fields = Map::new();
    for (name, column) in names.iter().zip(rows.columns()) {
        let text = ArrayFormatter::try_new(column, &FormatOptions::new())?.value(row).try_to_string()?;
        fields.insert(name.clone(), if column.is_null(row) { Value::Null } else { text.into() });
    }
    Ok(fields.into())
}

/// Compares two states of one view at one position, a stretch of keys at a time.
pub fn drift(served: &Kept, recomputed: &Kept) -> Result<Comparison> {
    let mut comparison = Comparison::default();
    for (part, served, recomputed) in
        itertools::izip!(&recomputed.compiled.parts, &served.stacks, &recomputed.stacks)
    {
        let Some(result) = part.result().filter(|result| !result.has_approximate_rows) else { continue };
        let columns = (0..result.names.len()).collect_vec();
        let exact = columns.iter().copied().filter(|&column| !result.approximate[column]).collect_vec();
        let scans =
            [served, recomputed].into_iter().flat_map(|stack| stack.scans(&KeyRange::default())).collect();
        let mut matching = Matching::new(&result.names, &result.approximate, comparison);
        for slice in align(scans) {
            let slice = slice?;
            let (old, new) = slice.split_at(served.runs.len());
            let rows = |blocks: &[Option<Block>], columns: &[usize]| {
                part.merger.rows(&blocks.iter().flatten().cloned().collect_vec(), columns)
            };
            // Sketches are slow to finish, and only a sample shows them.
            let (old_rows, new_rows) = (rows(old, &exact)?, rows(new, &exact)?);
            matching.found.rows += (0..new_rows.len()).map(|row| new_rows.weight(row) as u64).sum::<u64>();
            if old_rows.weights == new_rows.weights
                && Difference::between(&old_rows.rows, &new_rows.rows, &[])?.rows() == 0
            {
                continue;
            }
            let (old_rows, new_rows) = (rows(old, &columns)?, rows(new, &columns)?);
            let none = old_rows.rows.slice(0, 0);
            for pair in old_rows.repeated().zip_longest(new_rows.repeated()) {
                let (served, recomputed) = pair.or_else(|| Ok(none.clone()), || Ok(none.clone()));
                matching.add(served?, recomputed?)?;
            }
        }
        comparison = matching.finish()?;
    }
    Ok(comparison)
}

impl Engine {
    /// Compares a served view with its SQL run plainly over raw events, or with a recomputation from its expired
    /// history if it has any. Both results are sorted, which can spill.
    pub async fn verify(&self, snapshot: &Arc<Snapshot>, name: &str) -> Result<Comparison> {
        let catalog = &snapshot.manifest.catalog;
        let view =
            catalog.views.get(name).ok_or_else(|| Error::not_found(format!("there is no view {name:?}")))?;
        let compiled = &snapshot.kept(view)?.compiled;
        let state = snapshot.views.get(&view.id).filter(|_| !compiled.is_live());
        let position = state.map_or(&snapshot.position, |state| &state.batch.cut);
        let Resolved { plan, columns, .. } = Planner::inlining(self.environment(), catalog).view(view)?;
        let approximate = approximate_columns(&plan);
        let recomputed = if snapshot.manifest.histories.contains_key(&view.id) {
            let live = CompiledView::live(self.environment(), catalog, view)?;
            let finish = sorted(live.finish.plan.clone(), &approximate);
            self.rebuild(&snapshot.manifest, position, live, finish).await?
        } else {
            self.recompute(&snapshot.manifest, position, sorted(plan, &approximate)).await?
        };
        let served = self.read(snapshot, sorted(compiled.finish.plan.clone(), &approximate), None).await?;
        let mut sides = [shown(served, &columns)?, shown(recomputed, &columns)?].map(StreamExt::fuse);
        let none = RecordBatch::new_empty(sides[0].get_ref().schema());
        let names = none.schema_ref().fields().iter().map(|field| field.name().clone()).collect_vec();
        let (mut matching, mut read) = (Matching::new(&names, &approximate, Comparison::default()), [0; 2]);
        // The side that is behind is read next, so that few rows wait.
        while let Some(side) = (0..2).filter(|&side| !sides[side].is_done()).min_by_key(|&side| read[side]) {
            let Some(rows) = sides[side].try_next().await? else { continue };
            read[side] += rows.num_rows() as u64;
            if side == 0 { matching.add(rows, none.clone()) } else { matching.add(none.clone(), rows) }?;
        }
        Ok(Comparison { rows: read[1], ..matching.finish()? })
    }
}

/// By the exact columns, and then by the floats.
fn sorted(plan: LogicalPlan, approximate: &[bool]) -> LogicalPlan {
    let columns = plan
        .schema()
        .iter()
        .zip(approximate)
        .filter(|&((_, field), &is_approximate)| !is_approximate && !field.data_type().is_nested());
    let columns =
        columns.map(|(column, _)| column).sorted_by_key(|(_, field)| field.data_type().is_floating());
    match columns.map(|column| Expr::from(column).sort(true, true)).collect_vec() {
        keys if keys.is_empty() => plan,
        keys => LogicalPlan::Sort(Sort { expr: keys, input: Arc::new(plan), fetch: None }),
    }
}
