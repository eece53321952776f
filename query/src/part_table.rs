//! One part of a view's state as a table: merged and finished, or as the states that a routed query merges.
//!
//! Filters on the key prune every run before the merge: bounds on its leading columns choose a range by
//! binary search, and any other filter that reads only key columns drops entries from that range. Filters on
//! aggregates, and those that can fail, must wait for merged values, so they are left to the plan.

use std::sync::Arc;

use arrow::array::BinaryArray;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use dovetail_shared_logic::Result;
use dovetail_shared_logic::meaning::cannot_fail;
use dovetail_shared_logic::state::{KeyRange, Stack};
use dovetail_storage::manifest::Manifest;
use itertools::Itertools;

use crate::bounds::Bounds;
use crate::key_filter::KeyFilter;
use crate::part_read::PartRead;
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
    fn key_bounds(&self, filters: &[Expr]) -> Vec<Bounds> {
        let keys = &self.schema.fields()[..self.stack.merger.layout().key_columns];
        let bounds =
            keys.iter().map(|field| Bounds::of(field, filters)).take_while_inclusive(Bounds::is_fixed);
        bounds.filter(|bounds| bounds.low.is_some() || bounds.high.is_some()).collect()
    }

    /// How far `filters` narrow a scan: two for each leading key column that they fix, and one for a range on the next.
    pub fn narrowness(&self, filters: &[Expr]) -> usize {
        self.key_bounds(filters).iter().map(|bounds| 1 + usize::from(bounds.is_fixed())).sum()
    }

    /// Whether a scan can apply `filter`, before it merges.
    pub fn takes(&self, filter: &Expr) -> bool {
        let key_columns = self.stack.merger.layout().key_columns;
        let is_key = |name| self.schema.index_of(name).is_ok_and(|index| index < key_columns);
        // Entries include groups that are gone, on which a query must not fail.
        cannot_fail(filter) && filter.column_refs().iter().all(|column| is_key(column.name()))
    }

    /// The range of keys that `filters` allow, and those of them that the range does not settle.
    fn narrow<'a>(&self, filters: &'a [Expr]) -> Result<(Vec<Bounds>, KeyRange, Vec<&'a Expr>)> {
        let (layout, bounds) = (self.stack.merger.layout(), self.key_bounds(filters));
        let encode = |end: fn(&Bounds) -> Option<&ScalarValue>| -> Result<Vec<u8>> {
            let columns: Vec<_> = bounds.iter().filter_map(end).map(ScalarValue::to_array).try_collect()?;
            Ok(layout.encode(&columns, 1)?.value(0).to_vec())
        };
        let low = encode(|bounds| bounds.low.as_ref())?;
        let high = if bounds.iter().all(Bounds::is_fixed) {
            low.clone()
        } else {
            encode(|bounds| bounds.high.as_ref())?
        };
        let is_settled = |filter: &Expr| {
            self.schema.fields().iter().zip(&bounds).any(|(field, bounds)| bounds.settle(field, filter))
        };
        let rest = filters.iter().filter(|filter| !is_settled(filter)).collect();
        Ok((bounds, KeyRange { low, high }, rest))
    }

    /// If `filters` say no more and no less than that the key has one value, its range.
    pub fn one_key(&self, filters: &[Expr]) -> Result<Option<KeyRange>> {
        let (bounds, range, rest) = self.narrow(filters)?;
        let is_whole =
            bounds.len() == self.stack.merger.layout().key_columns && bounds.iter().all(Bounds::is_fixed);
        Ok((is_whole && rest.is_empty()).then_some(range))
    }

    /// The scan of the rows that pass `filters`, each of which it [takes](Self::takes).
    pub fn plan(&self, projection: Option<&Vec<usize>>, filters: &[Expr]) -> Result<Arc<dyn ExecutionPlan>> {
        let (schema, columns) = projected(&self.schema, projection)?;
        let (_, range, rest) = self.narrow(filters)?;
        let read = Arc::new(PartRead {
            // A seed stands for no event, so it must not give a roll-up a group.
            stack: if self.form == Form::States { self.stack.clone() } else { self.stack.clone().seeded() },
            form: self.form,
            range,
            filter: KeyFilter::new(&rest, &self.schema)?,
            keys: self.keys.clone(),
            columns,
            schema: schema.clone(),
            _lease: self.lease.clone(),
        });
        let rows: Rows = Box::new(move || read.clone().rows());
        // Pieces are made sooner than another thread wakes.
        Ok(scan_plan(schema, vec![rows], self.form != Form::Pieces)?)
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
        let support = |filter: &&Expr| match self.takes(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        Ok(self.plan(projection, filters)?)
    }
}
