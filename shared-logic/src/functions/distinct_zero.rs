//! One zero for aggregates with `DISTINCT`.
//!
//! `=`, `GROUP BY` and views take -0.0 and 0.0 to be equal, while DataFusion's sets of distinct values tell
//! them apart. Adding 0.0 turns the first into the second, and changes no other float.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct DistinctZero;

impl OptimizerRule for DistinctZero {
    fn name(&self) -> &str {
        "distinct_zero"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Aggregate(aggregate) = &plan else { return Ok(Transformed::no(plan)) };
        let (schema, names) = (aggregate.input.schema().clone(), NamePreserver::new(&plan));
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr.transform_up(|expr| rewrite(expr, &schema))?.update_data(|expr| name.restore(expr)))
        })
    }
}

fn rewrite(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let mut changed = false;
    if let Expr::AggregateFunction(call) = &mut expr
        && call.params.distinct
        && let Some(value) = call.params.args.first().cloned()
        && value.get_type(schema)?.is_floating()
    {
        let zero = lit(ScalarValue::new_zero(&value.get_type(schema)?)?);
        changed = !matches!(&value, Expr::BinaryExpr(BinaryExpr { op: Operator::Plus, right, .. }) if **right == zero);
        // Its sort key must stay the same as its argument.
        let sort_keys = call.params.order_by.iter_mut().map(|sort| &mut sort.expr);
        for place in call.params.args.iter_mut().chain(sort_keys).filter(|place| changed && **place == value)
        {
            *place = value.clone() + zero.clone();
        }
    }
    Ok(Transformed::new_transformed(expr, changed))
}
