//! Compiling window functions with bounded frames, and sessions from which rows can be retracted.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    self, Expr, ExprSchemable, WindowFrameBound as Bound, WindowFrameUnits, WindowFunctionDefinition,
};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_plan::windows::create_window_expr;
use itertools::Itertools;

use super::input::{column, not_live};
use super::order::sorting;
use super::{Compiler, Input, names};
use crate::Result;
use crate::catalog::timestamp_type;
use crate::operators::{Function, Reach, Window};
use crate::plan::{SessionWindow, fixed_length};
use crate::state::nullable_schema;

/// An update computes two frames' width of rows, so a wider frame is left to reads.
const MOST_ROWS: u128 = 10_000;

/// The one call of a step.
pub(super) fn call(window: &logical_expr::Window) -> Option<&WindowFunction> {
    let mut expr = window.window_expr.iter().exactly_one().ok()?;
    while let Expr::Alias(alias) = expr {
        expr = &alias.expr;
    }
    if let Expr::WindowFunction(call) = expr { Some(call) } else { None }
}

/// How far a row's frame goes on both sides together, if that is bounded.
pub(super) fn reach(window: &logical_expr::Window) -> Option<Reach> {
    let WindowFunction { fun, params } = call(window)?;
    let frame = &params.window_frame;
    let width = |length: &dyn Fn(&ScalarValue) -> Option<u128>| {
        // A frame that lies wholly on one side needs only its far end.
        let side = |bound: &Bound, is_start| match (bound, is_start) {
            (Bound::Preceding(distance), true) | (Bound::Following(distance), false) => length(distance),
            _ => Some(0),
        };
        side(&frame.start_bound, true)?.checked_add(side(&frame.end_bound, false)?)
    };
    let count = |value: &ScalarValue| {
        Some(i64::try_from(value.cast_to(&DataType::Int64).ok()?).ok()?.unsigned_abs().into())
    };
    let rows = |rows: u128| (rows <= MOST_ROWS).then_some(Reach::Rows(rows as usize));
    match (fun, fun.name(), frame.units) {
        (WindowFunctionDefinition::WindowUDF(_), "lag" | "lead", _) => {
            let skips_nulls = params.null_treatment == Some(NullTreatment::IgnoreNulls);
            rows(count(params.args.get(1).filter(|_| !skips_nulls)?.as_literal()?)?)
        }
        (WindowFunctionDefinition::WindowUDF(_), name, _) if !name.ends_with("_value") => None,
        (_, _, WindowFrameUnits::Rows) => rows(width(&count)?),
        (_, _, WindowFrameUnits::Range) => {
            match params.order_by.iter().exactly_one().ok()?.expr.get_type(window.input.schema()).ok()? {
                DataType::Timestamp(TimeUnit::Microsecond, _) => Some(Reach::Distance {
                    most: width(&|distance| fixed_length(distance)?.try_into().ok())?,
                    bytes: 8,
                }),
                DataType::Decimal128(_, scale) => {
                    let digits = |distance: &ScalarValue| match *distance {
                        ScalarValue::Decimal128(digits, _, own) if own == scale => digits?.try_into().ok(),
                        _ => None,
                    };
                    Some(Reach::Distance { most: width(&digits)?, bytes: 16 })
                }
                _ => None,
            }
        }
        _ => None,
    }
}

impl Compiler<'_> {
    pub(super) fn window(&mut self, window: &logical_expr::Window) -> Result<Input> {
        let (WindowFunction { fun, params }, reach) = call(window).zip(reach(window)).ok_or_else(not_live)?;
        let (leading, order) = sorting(&params.partition_by, &params.order_by);
        // Whatever can fail on a row is computed on the way in.
        let arguments = params.args.iter().chain(params.filter.as_deref()).collect_vec();
        let is_computed = |value: &&Expr| !matches!(value, Expr::Literal(..) | Expr::Column(_));
        let computed = arguments.iter().copied().filter(is_computed).cloned().collect_vec();
        let rows = self.input(&window.input)?.arrange(window.input.schema(), &leading, &computed, "key")?;
        let width = rows.input.types.len();
        let physical = |value: &&Expr| match value {
            Expr::Literal(value, _) => Ok(lit(value.clone())),
            Expr::Column(name) => rows.schema.index_of_column(name).map(column),
            _ => Ok(column(
                width - computed.len() + computed.iter().position(|known| known == *value).unwrap_or(0),
            )),
        };
        let mut arguments: Vec<_> = arguments.iter().map(physical).try_collect()?;
        let filter = arguments.pop_if(|_| params.filter.is_some());

        let (partition_columns, schema) =
            (params.partition_by.len(), nullable_schema(rows.input.types.clone()));
        let keys = (partition_columns..leading.len())
            .map(|key| PhysicalSortExpr::new(column(key), order[key]))
            .collect_vec();
        let (name, frame) = (fun.name().to_owned(), Arc::new(params.window_frame.clone()));
        let skips_nulls = params.null_treatment == Some(NullTreatment::IgnoreNulls);
        let sliding = create_window_expr(
            fun,
            name.clone(),
            &arguments,
            &[],
            &keys,
            frame,
            schema.clone(),
            skips_nulls,
            params.distinct,
            filter.clone(),
        )?;
        let returns = window.schema.field(window.schema.fields().len() - 1).data_type().clone();
        let function = match fun {
            WindowFunctionDefinition::AggregateUDF(aggregate) if returns.is_floating() => {
                let aggregate =
                    AggregateExprBuilder::new(aggregate.clone(), arguments).schema(schema).alias(&name);
                Function::Rounding {
                    window: sliding,
                    aggregate: Arc::new(aggregate.with_distinct(params.distinct).build()?),
                    filter,
                }
            }
            _ => Function::Exact(sliding),
        };
        let holds = format!("rows by ({}), for {name}()", names::listed(&leading));
        let part =
            self.multiset(&rows.input, &order, holds, "reads the neighbours of each row that changes")?;
        let types = rows.input.types.into_iter().chain([returns.clone()]).collect();
        let operator = Window { part, partition_columns, reach, function, returns };
        Ok(self.operator(operator, &[part], types, true).select(&[rows.columns, vec![width]].concat()))
    }

    /// The rows of `input`, each followed by the start of its session among those with its `keys`.
    pub(super) fn sessions(
        &mut self,
        input: Input,
        schema: &DFSchema,
        keys: &[Expr],
        session: &SessionWindow,
    ) -> Result<Input> {
        let rows =
            input.arrange(schema, &[keys, std::slice::from_ref(&session.time)].concat(), &[], "key")?;
        let holds = format!("rows by ({}) and time, for their sessions", names::listed(keys));
        let part = self.multiset(&rows.input, &[], holds, "reads the session of each row that changes")?;
        let operator = Window {
            part,
            partition_columns: keys.len(),
            reach: Reach::Gap(session.gap.unsigned_abs().into()),
            function: Function::SessionStart { column: keys.len(), gap: session.gap },
            returns: timestamp_type(),
        };
        let columns = [rows.columns, vec![rows.input.types.len()]].concat();
        let types = rows.input.types.into_iter().chain([timestamp_type()]).collect();
        Ok(self.operator(operator, &[part], types, true).select(&columns))
    }
}
