//! Keyed streams and session windows in plain SQL.
//!
//! A query over raw events has no state to lean on, so both are spelled out with window functions. That
//! also makes `verify` a check by other means than the ones that keep views.

use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalMonthDayNano};
use arrow::temporal_conversions::MICROSECONDS_IN_DAY;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{ScalarValue, TableReference};
use datafusion::error::Result as DfResult;
use datafusion::functions_aggregate::min_max::max_udaf;
use datafusion::functions_window::expr_fn::{lag, row_number};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, TableScan, WindowFrame, cast, ident,
    lit, when,
};

use super::fence::fence;
use super::{AsOfJoin, Source, Table};
use crate::catalog::{Stream, hidden, timestamp_type};
use crate::{Error, Result};

pub fn scan(name: impl Into<TableReference>, source: Source) -> DfResult<LogicalPlanBuilder> {
    LogicalPlanBuilder::scan(name, Arc::new(source), None)
}

/// Leaves a plan with no `session()`, no as-of join and no [`Table::Current`].
pub fn expand(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up(|plan| match &plan {
        LogicalPlan::TableScan(table) => match Source::of(table).map(|source| &source.table) {
            Some(Table::Current(stream)) => current_rows(table, stream).map(Transformed::yes),
            _ => Ok(Transformed::no(plan)),
        },
        LogicalPlan::Aggregate(aggregate) => match SessionWindow::of(aggregate)? {
            Some(window) => sessions(aggregate, &window).map(Transformed::yes),
            None => Ok(Transformed::no(plan)),
        },
        _ if let Some(join) = AsOfJoin::of(&plan) => join.expand().map(Transformed::yes),
        _ => Ok(Transformed::no(plan)),
    })?;
    Ok(plan.data)
}

fn current_rows(table: &TableScan, stream: &Arc<Stream>) -> DfResult<LogicalPlan> {
    const RANK: &str = "_rank";
    const PARTITION_RANK: &str = "_partition_rank";
    let name = &table.table_name;
    let column = |column: &str| Expr::from(datafusion::common::Column::new(Some(name.clone()), column));
    let (ranking, highest_wins) = stream.ranking();
    let rank = |partition: Option<Expr>, by: Vec<Expr>| {
        row_number()
            .partition_by(stream.key().iter().map(|key| column(key)).chain(partition).collect())
            .order_by(by.into_iter().map(|by| by.sort(!highest_wins, false)).collect())
            .build()
    };
    // First within each partition, where the offset decides, but for loads. Then between the winners of those.
    let of_load = when(column(hidden::PARTITION).lt(lit(0)), column(hidden::INGESTED_AT)).end()?;
    let version = ranking.iter().filter(|&&by| by != hidden::ORDER).map(|by| column(by));
    let within =
        rank(Some(column(hidden::PARTITION)), version.chain([of_load, column(hidden::OFFSET)]).collect())?;
    let between = rank(None, ranking.into_iter().map(column).collect())?;
    let mut counts = ident(RANK).eq(lit(1_u64));
    if let Some((deleted, mark)) = stream.deletion() {
        counts = counts.and(column(deleted).eq(lit(mark)).is_not_true());
    }
    let events = Source { table: Table::Events(stream.clone()), schema: stream.schema_with(&hidden::ALL) };
    // The query's own filter could fail on a superseded version, so it must not be merged with `counts`. One on
    // the key alone may pass: it spares the ranking of the other keys.
    let output = table.projected_schema.fields().iter().map(|field| match field.name() {
        key if stream.key().iter().any(|part| part == key) => column(key),
        other => fence(column(other)).alias_qualified(Some(name.clone()), other),
    });
    let ranked = scan(name.clone(), events)?.window([within.alias(PARTITION_RANK)])?;
    let candidates = ranked.filter(ident(PARTITION_RANK).eq(lit(1_u64)))?;
    candidates.window([between.alias(RANK)])?.filter(counts)?.project(output)?.build()
}

/// The `session(time, gap)` of a `GROUP BY`. Its value is the time of the session's first event.
pub(crate) struct SessionWindow {
    /// Its index among the group expressions.
    pub index: usize,
    pub time: Expr,
    /// In microseconds.
    pub gap: i64,
}

fn is_session(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == "session")
}

impl SessionWindow {
    pub fn of(aggregate: &Aggregate) -> Result<Option<Self>> {
        let keys = aggregate.group_expr.iter().map(|key| key.clone().unalias_nested().data);
        let mut windows = keys.enumerate().filter(|(_, key)| is_session(key));
        let Some((index, Expr::ScalarFunction(call))) = windows.next() else { return Ok(None) };
        let has_sets = aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
        if windows.next().is_some() || has_sets {
            return Err(Error::invalid("a GROUP BY may have one session(), and no ROLLUP or CUBE beside it"));
        }
        let [time, gap] = &call.args[..] else {
            return Err(Error::invalid("write session(ts, INTERVAL '30 minutes')"));
        };
        let gap = gap.as_literal().and_then(fixed_length).filter(|&gap| gap >= 0).ok_or_else(|| {
            Error::invalid(
                "the gap of session() must be a constant interval, not negative and without months",
            )
        })?;
        Ok(Some(Self { index, time: cast(time.clone(), timestamp_type()), gap }))
    }
}

/// The microseconds of an interval that has no months.
pub(crate) fn fixed_length(interval: &ScalarValue) -> Option<i64> {
    let &ScalarValue::IntervalMonthDayNano(Some(length)) = interval else { return None };
    let IntervalMonthDayNano { months: 0, days, nanoseconds } = length else { return None };
    i64::from(days).checked_mul(MICROSECONDS_IN_DAY)?.checked_add(nanoseconds / 1000)
}

/// An event opens a session if the one before it is more than the gap away. Each event belongs to the
/// latest opening at or before its time.
fn sessions(aggregate: &Aggregate, window: &SessionWindow) -> DfResult<LogicalPlan> {
    const PREVIOUS: &str = "_previous";
    const START: &str = "_start";
    let mut keys = aggregate.group_expr.clone();
    let (relation, name) = keys.remove(window.index).qualified_name();
    let partition: Vec<Expr> = keys.iter().map(|key| key.clone().unalias()).collect();
    let by_time = |function: Expr| {
        function
            .partition_by(partition.clone())
            .order_by(vec![window.time.clone().sort(true, true)])
            .window_frame(WindowFrame::new(Some(false)))
            .build()
    };
    let micros = |time: Expr| cast(time, DataType::Int64);
    let continues = (micros(window.time.clone()) - micros(ident(PREVIOUS))).lt_eq(lit(window.gap));
    let opening = when(continues.is_not_true(), window.time.clone()).end()?;
    let input = LogicalPlanBuilder::from(aggregate.input.clone())
        .window([by_time(lag(window.time.clone(), Some(1), None))?.alias(PREVIOUS)])?
        .window([by_time(WindowFunction::new(max_udaf(), vec![opening]).into())?.alias(START)])?
        .build()?;
    keys.insert(window.index, ident(START).alias_qualified(relation, name));
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), keys, aggregate.aggr_expr.clone())?))
}
