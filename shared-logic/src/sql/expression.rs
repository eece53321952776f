//! Expressions that are compiled once and evaluated on many batches.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder, Volatility, cast};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;

use super::{Planner, analyze, session};
use crate::catalog::Catalog;
use crate::{Error, Result, statement};

/// Compiles a deterministic SQL expression over the columns of one row, with its result cast to `to`.
pub fn row_expression(text: &str, schema: &SchemaRef, to: &DataType) -> Result<Arc<dyn PhysicalExpr>> {
    let schema = Arc::new(DFSchema::try_from(schema.clone())?);
    let expr = Planner::inlining(&Catalog::default()).expression(statement::parse_expr(text)?, &schema)?;
    let reads_other_rows = expr.exists(|expr| {
        Ok(matches!(
            expr,
            Expr::AggregateFunction(_)
                | Expr::WindowFunction(_)
                | Expr::Unnest(_)
                | Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
        ))
    })?;
    if reads_other_rows {
        return Err(Error::invalid(format!("{text} must give one value from the columns of one event")));
    }
    require_deterministic(&expr, "use _ingested_at for the time of arrival")?;
    let row = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone() });
    let plan = analyze(LogicalPlanBuilder::from(row).project([cast(expr, to.clone())])?.build()?)?;
    physical(&plan.expressions()[0], &schema)
}

/// Refuses an expression whose value depends on when, or how often, it is evaluated.
pub(crate) fn require_deterministic(expr: &Expr, advice: &str) -> Result<()> {
    expr.apply(|expr| match expr {
        Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable => {
            let name = call.name();
            Err(Error::invalid(format!("{name}() gives another value each time it is computed; {advice}"))
                .into())
        }
        Expr::Placeholder(parameter) => {
            Err(Error::invalid(format!("a definition cannot have the parameter {}", parameter.id)).into())
        }
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(())
}

/// Folds constants, and lowers the functions that exist only as rewrites.
pub(crate) fn simplify(expr: &Expr, schema: &DFSchemaRef) -> Result<Expr> {
    let context = SimplifyContext::builder()
        .with_schema(schema.clone())
        .with_config_options(session().config_options().clone())
        .build();
    let simplifier = ExprSimplifier::new(context);
    Ok(simplifier.simplify(simplifier.coerce(expr.clone().unalias_nested().data, schema)?)?)
}

pub(crate) fn physical(expr: &Expr, schema: &DFSchemaRef) -> Result<Arc<dyn PhysicalExpr>> {
    Ok(session().create_physical_expr(simplify(expr, schema)?, schema)?)
}
