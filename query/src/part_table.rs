//! One part of a view's state as a table: merged and finished, or as the states that a routed query merges.
//!
//! Filters on the key prune every run before the merge: bounds on its leading columns choose a range by
//! binary search, and any other filter that reads only key columns drops entries from that range. Filters on
//! aggregates, and those that can fail, must wait for merged values, so they are left to the plan.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BinaryArray, BooleanArray};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::meaning::cannot_fail;
use dovetail_shared_logic::state::{Block, Change, KeyRange, Stack, align};
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

use crate::bounds::Bounds;
use crate::scan::{Rows, projected, scan_plan};

/// What the rows of a part hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The values of aggregates.
    Finished,
    /// Likewise, but a group may have several rows. See [`crate::pieces`].
    Pieces,
    /// The states of aggregates.
    States,
}

pub struct PartTable {
    pub stack: Stack,
    pub form: Form,
    pub schema: SchemaRef,
    /// If set, the table has only the rows of these keys.
    pub keys: Option<Arc<[BinaryArray]>>,
    /// Keeps the stack's files from clean-up.
    pub lease: Arc<Manifest>,
}

impl std::fmt::Debug for PartTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} runs", self.stack.runs.len())
    }
}

impl PartTable {
    /// The bounds on the leading key columns: all but the last are fixed.
    pub fn key_bounds(&self, filters: &[Expr]) -> Vec<Bounds> {
        let keys = &self.schema.fields()[..self.stack.merger.layout().key_columns];
        let bounds =
            keys.iter().map(|field| Bounds::of(field, filters)).take_while_inclusive(Bounds::is_fixed);
        bounds.filter(|bounds| bounds.low.is_some() || bounds.high.is_some()).collect()
    }

    fn range(&self, filters: &[Expr]) -> Result<KeyRange> {
        let (layout, bounds) = (self.stack.merger.layout(), self.key_bounds(filters));
        let low = bounds.iter().filter_map(|bounds| bounds.low.clone()).collect();
        let high = bounds.iter().filter_map(|bounds| bounds.high.clone()).collect();
        let encode = |values: Vec<ScalarValue>| -> Result<Vec<u8>> {
            let columns: Vec<_> = values.iter().map(ScalarValue::to_array).try_collect()?;
            Ok(layout.encode(&columns, 1)?.value(0).to_vec())
        };
        Ok(KeyRange { low: encode(low)?, high: encode(high)? })
    }
}

#[async_trait]
impl TableProvider for PartTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> DfResult<Vec<TableProviderFilterPushDown>> {
        let key_columns = self.stack.merger.layout().key_columns;
        let support = |filter: &&Expr| {
            let is_key = |name| self.schema.index_of(name).is_ok_and(|index| index < key_columns);
            // Entries include groups that are gone, on which a query must not fail.
            let is_safe = cannot_fail(filter);
            if is_safe && filter.column_refs().iter().all(|column| is_key(column.name())) {
                TableProviderFilterPushDown::Exact
            } else {
                TableProviderFilterPushDown::Unsupported
            }
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        let (schema, columns) = projected(&self.schema, projection)?;
        let finished = DFSchema::try_from(self.schema.clone())?;
        let filter = conjunction(filters.iter().cloned())
            .map(|filter| session.create_physical_expr(filter, &finished));
        let read = Arc::new(Read {
            // A seed stands for no event, so it must not give a roll-up a group.
            stack: if self.form == Form::States { self.stack.clone() } else { self.stack.clone().seeded() },
            form: self.form,
            range: self.range(filters)?,
            filter: filter.transpose()?,
            keys: self.keys.clone(),
            columns,
            _lease: self.lease.clone(),
        });
        let rows: Rows = Box::new(move || read.clone().rows());
        // Pieces are made sooner than another thread wakes.
        scan_plan(schema, vec![rows], self.form != Form::Pieces)
    }
}

struct Read {
    stack: Stack,
    form: Form,
    range: KeyRange,
    /// Reads only key columns, which have the same indexes in an entry as in a finished row.
    filter: Option<Arc<dyn PhysicalExpr>>,
    keys: Option<Arc<[BinaryArray]>>,
    columns: Vec<usize>,
    _lease: Arc<Manifest>,
}

impl Read {
    fn rows(self: Arc<Self>) -> dovetail_storage::log::Batches {
        let changes: Box<dyn Iterator<Item = Result<Change>> + Send> = if let Some(keys) = &self.keys {
            let keys = keys.iter().flatten().flatten().sorted().dedup().collect_vec();
            Box::new(std::iter::once(self.stack.gather(&keys).and_then(|blocks| self.finish(blocks))))
        } else {
            let slices = align(self.stack.scans(&self.range));
            Box::new(slices.map(move |slice| self.finish(slice?.into_iter().flatten().collect())))
        };
        Box::new(changes.map_ok(Change::repeated).flatten_ok().map(Result::flatten))
    }

    fn finish(&self, mut blocks: Vec<Block>) -> Result<Change> {
        if let Some(filter) = &self.filter {
            let mut passed = Vec::new();
            for block in blocks {
                keep(
                    &block,
                    filter.evaluate(&block.entries)?.into_array(block.len())?.as_boolean(),
                    &mut passed,
                )?;
            }
            blocks = passed;
        }
        let merger = &self.stack.merger;
        match self.form {
            Form::Finished => merger.rows(&blocks, &self.columns),
            Form::Pieces => merger.pieces(&blocks, &self.columns),
            Form::States => merger.states(&blocks, &self.columns).map(Change::added),
        }
    }
}

/// Adds the `chosen` entries to `passed`, in blocks that are not empty. A few long stretches need no copy.
fn keep(block: &Block, chosen: &BooleanArray, passed: &mut Vec<Block>) -> Result<()> {
    const MOST_STRETCHES: usize = 4;
    let stretches = chosen.values().set_slices().take(MOST_STRETCHES + 1).collect_vec();
    if chosen.null_count() == 0 && stretches.len() <= MOST_STRETCHES {
        passed.extend(stretches.into_iter().map(|(start, end)| block.slice(start..end)));
    } else {
        passed.extend(Some(block.filter(chosen)?).filter(|block| !block.is_empty()));
    }
    Ok(())
}
