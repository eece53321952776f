//! Checking served views: against a new batch view at a landing, and against plain SQL on demand.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dovetail_shared_logic::meaning::Resolved;
use dovetail_shared_logic::sql::Planner;
use dovetail_shared_logic::state::{Block, KeyRange, align};
use dovetail_shared_logic::view::{Difference, approximate_columns};
use dovetail_shared_logic::{Error, Result};
use dovetail_storage::snapshot::{Kept, Snapshot};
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

impl Comparison {
    fn add(
        &mut self,
        served: &RecordBatch,
        recomputed: &RecordBatch,
        names: &[String],
        approximate: &[bool],
    ) -> Result<()> {
        let difference = Difference::between(served, recomputed, approximate)?;
        self.rows += recomputed.num_rows() as u64;
        self.differing += difference.rows() as u64;
        for row in (0..difference.rows()).take(SAMPLES - self.samples.len()) {
            let (served, recomputed) =
                (sample(&difference.left, row, names)?, sample(&difference.right, row, names)?);
            self.samples.push(json!({ "served": served, "recomputed": recomputed }));
        }
        Ok(())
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
        let Some(result) = &part.result else { continue };
        let columns = (0..result.names.len()).collect_vec();
        let exact = columns.iter().copied().filter(|&column| !result.approximate[column]).collect_vec();
        let scans =
            [served, recomputed].into_iter().flat_map(|stack| stack.scans(&KeyRange::default())).collect();
        for slice in align(scans) {
            let slice = slice?;
            let (old, new) = slice.split_at(served.runs.len());
            let rows = |blocks: &[Option<Block>], columns: &[usize]| {
                part.keeper.rows(&blocks.iter().flatten().cloned().collect_vec(), columns)
            };
            // Sketches are slow to finish, and only a sample shows them.
            let recomputed = rows(new, &exact)?;
            if Difference::between(&rows(old, &exact)?, &recomputed, &[])?.rows() == 0 {
                comparison.rows += recomputed.num_rows() as u64;
            } else {
                comparison.add(
                    &rows(old, &columns)?,
                    &rows(new, &columns)?,
                    &result.names,
                    &result.approximate,
                )?;
            }
        }
    }
    Ok(comparison)
}

impl Engine {
    /// Compares a served view with its SQL run plainly over raw events. Both results are held in memory.
    pub async fn verify(&self, snapshot: &Arc<Snapshot>, name: &str) -> Result<Comparison> {
        let catalog = &snapshot.manifest.catalog;
        let view =
            catalog.views.get(name).ok_or_else(|| Error::not_found(format!("there is no view {name:?}")))?;
        let is_live = snapshot.kept(view)?.compiled.is_live();
        let position = snapshot
            .views
            .get(&view.id)
            .filter(|_| !is_live)
            .map_or(&snapshot.position, |state| &state.batch.cut);
        let Resolved { plan, columns, .. } = Planner::inlining(self.environment(), catalog).view(view)?;
        let approximate = approximate_columns(&plan);
        let recomputed = shown(self.recompute(&snapshot.manifest, position, plan).await?, &columns).await?;
        let served = self.served(snapshot, view, None).await?;
        let names = served.schema_ref().fields().iter().map(|field| field.name().clone()).collect_vec();
        let mut comparison = Comparison::default();
        comparison.add(&served, &recomputed, &names, &approximate)?;
        Ok(comparison)
    }
}
