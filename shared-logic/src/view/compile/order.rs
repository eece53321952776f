//! Compiling what keeps only the first rows: `LIMIT`, a filter on a row's number or rank, and `DISTINCT`.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Filter, Limit, LogicalPlan, Operator, Projection, SkipType, SortExpr, Window,
};
use itertools::Itertools;

use super::input::not_live;
use super::{Compiler, Input, names, unstorable};
use crate::Result;
use crate::meaning::CONVERT;
use crate::operators::{Distinct, Numbering, Top};
use crate::state::Multiset;

const ONE_LOOKUP: &str = "one lookup for each row that changes";
/// An update walks the top of each partition that it touches, so a longer one is left to reads.
const MOST_ROWS: i64 = 10_000;

pub(super) fn options(key: &SortExpr) -> SortOptions {
    SortOptions { descending: !key.asc, nulls_first: key.nulls_first }
}

/// The values that sort rows by partition and order, and how each sorts.
pub(super) fn sorting(partition: &[Expr], order: &[SortExpr]) -> (Vec<Expr>, Vec<SortOptions>) {
    let partition = partition.iter().map(|key| (key.clone(), SortOptions::default()));
    partition.chain(order.iter().map(|key| (key.expr.clone(), options(key)))).unzip()
}

pub(super) struct Limited {
    skipped: i64,
    last: i64,
}

impl Limited {
    pub fn of(limit: &Limit) -> Option<Self> {
        let (SkipType::Literal(skipped), FetchType::Literal(Some(rows))) =
            (limit.get_skip_type().ok()?, limit.get_fetch_type().ok()?)
        else {
            return None;
        };
        let last = i64::try_from(skipped.checked_add(rows)?).ok().filter(|&last| last <= MOST_ROWS)?;
        Some(Self { skipped: skipped as i64, last })
    }
}

/// A `row_number`, `rank` or `dense_rank` under a filter that bounds it.
pub(super) struct Ranked<'a> {
    pub window: &'a Window,
    /// Between the two, it only picks columns.
    picked: Option<&'a Projection>,
    last: i64,
}

impl<'a> Ranked<'a> {
    pub fn of(filter: &'a Filter) -> Option<Self> {
        let (picked, input) = match &*filter.input {
            LogicalPlan::Projection(step) if step.expr.iter().all(|expr| expr.try_as_col().is_some()) => {
                (Some(step), &*step.input)
            }
            input => (None, input),
        };
        let LogicalPlan::Window(window) = input else { return None };
        super::window::call(window)
            .filter(|call| matches!(call.fun.name(), "row_number" | "rank" | "dense_rank"))?;
        let number = Expr::from(window.schema.columns().pop()?);
        let bound = |condition: &Expr| {
            let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
            let mut bare = &**left;
            loop {
                bare = match bare {
                    Expr::Cast(cast) => &cast.expr,
                    Expr::ScalarFunction(call) if call.name() == CONVERT => call.args.first()?,
                    _ => break,
                };
            }
            let value =
                right.as_literal().filter(|value| *bare == number && value.data_type().is_integer())?;
            let value = i64::try_from(value.cast_to(&DataType::Int64).ok()?).ok()?;
            match op {
                Operator::Eq | Operator::LtEq => Some(value),
                Operator::Lt => value.checked_sub(1),
                _ => None,
            }
        };
        let last = split_conjunction(&filter.predicate).into_iter().filter_map(bound).min()?;
        (last <= MOST_ROWS).then_some(Self { window, picked, last: last.max(0) })
    }
}

impl Compiler<'_> {
    pub(super) fn limit(&mut self, limit: &Limit) -> Result<Input> {
        let Limited { skipped, last } = Limited::of(limit).ok_or_else(not_live)?;
        let keys = if let LogicalPlan::Sort(sort) = &*limit.input { &sort.expr[..] } else { &[] };
        let (leading, order) = sorting(&[], keys);
        let rows = self.input(&limit.input)?.arrange(limit.input.schema(), &leading, &[], "key")?;
        let top = Top { part: 0, partition_columns: 0, skipped, last, numbering: Numbering::Hidden };
        let holds = format!("rows by ({}), for the first {last}", names::listed(&leading));
        Ok(self.top(&rows.input, &order, top, holds)?.0.select(&rows.columns))
    }

    /// The rows under the filter, less some that it would drop.
    pub(super) fn ranked(&mut self, &Ranked { window, picked, last }: &Ranked) -> Result<Input> {
        let call = super::window::call(window).ok_or_else(not_live)?;
        let (leading, order) = sorting(&call.params.partition_by, &call.params.order_by);
        let rows = self.input(&window.input)?.arrange(window.input.schema(), &leading, &[], "key")?;
        let numbering = match call.fun.name() {
            "row_number" => Numbering::Rows,
            name => Numbering::Ranks { peer_columns: leading.len(), is_dense: name == "dense_rank" },
        };
        let (partition, within) = leading.split_at(call.params.partition_by.len());
        let top = Top { part: 0, partition_columns: partition.len(), skipped: 0, last, numbering };
        let holds = format!(
            "rows by ({}), for the first {last} of each ({})",
            names::listed(within),
            names::listed(partition)
        );
        let columns = rows.columns.iter().copied().chain([rows.input.types.len()]).collect_vec();
        let numbered = self.top(&rows.input, &order, top, holds)?.0.select(&columns);
        match picked {
            Some(picked) => numbered.project(&picked.expr, &window.schema),
            None => Ok(numbered),
        }
    }

    /// The first row of each partition, and the part that finds it.
    pub(super) fn first(
        &mut self,
        rows: &Input,
        partition_columns: usize,
        order: &[SortOptions],
        holds: String,
    ) -> Result<(Input, usize)> {
        let top = Top { part: 0, partition_columns, skipped: 0, last: 1, numbering: Numbering::Hidden };
        self.top(rows, order, top, holds)
    }

    /// Each row once, and the part that counts them.
    pub(super) fn distinct(&mut self, rows: &Input, holds: String) -> Result<(Input, usize)> {
        let stored = Multiset::new(rows.types.clone(), &[]).map_err(|error| unstorable(&holds, error))?;
        let part = self.part(Arc::new(stored), rows, holds, ONE_LOOKUP);
        Ok((self.operator(Distinct { part }, &[part], rows.types.clone(), rows.retracts), part))
    }

    fn top(
        &mut self,
        rows: &Input,
        order: &[SortOptions],
        top: Top,
        holds: String,
    ) -> Result<(Input, usize)> {
        let mut stored =
            Multiset::new(rows.types.clone(), order).map_err(|error| unstorable(&holds, error))?;
        // Then a partition holds copies of one row, and a new copy displaces no other.
        let is_whole_row = top.partition_columns == rows.types.len();
        let cost = if is_whole_row {
            ONE_LOOKUP
        } else if rows.retracts || matches!(top.numbering, Numbering::Ranks { .. }) {
            "reads the top of each partition that changes"
        } else {
            stored = stored.keeping_heads(top.partition_columns, top.last);
            "reads the top of each partition that changes; rows below it are dropped"
        };
        let part = self.part(Arc::new(stored), rows, holds, cost);
        let number = (top.numbering != Numbering::Hidden).then_some(DataType::UInt64);
        let types = rows.types.iter().cloned().chain(number).collect();
        Ok((self.operator(Top { part, ..top }, &[part], types, rows.retracts || !is_whole_row), part))
    }
}
