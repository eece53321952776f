//! Expressions that are compiled once and evaluated on many batches.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::simplify::{SimplifyContext, SimplifyContextBuilder};
use datafusion::logical_expr::{
    EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Volatility, cast,
};
use datafusion::optimizer::OptimizerConfig;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;

use super::{Optimizing, Planner, analyze, session};
use crate::catalog::Catalog;
use crate::{Error, Result, statement};

/// Compiles a deterministic SQL expression over the columns of one row, with its result cast to `to`.
pub fn row_expression(text: &str, schema: &SchemaRef, to: &DataType) -> Result<Arc<dyn PhysicalExpr>> {
    let schema = Arc::new(DFSchema::try_from(schema.clone())?);
    let expr = parse(text, &schema)?;
    require_deterministic(&expr, "a computed column must follow from the event alone")?;
    physical(&analyzed(cast(expr, to.clone()), &schema)?, &schema)
}

/// The condition of a `DELETE`, in which `now()` stands for one moment.
pub struct Condition {
    pub test: Arc<dyn PhysicalExpr>,
    /// The text of its text and integer constants.
    pub constants: Vec<String>,
}

impl Condition {
    pub fn new(text: &str, schema: &SchemaRef) -> Result<Self> {
        let schema = Arc::new(DFSchema::try_from(schema.clone())?);
        let expr = parse(text, &schema)?;
        let mut constants = Vec::new();
        expr.apply(|expr| {
            let is_wanted =
                |value: &&ScalarValue| value.data_type().is_integer() || value.data_type().is_string();
            constants.extend(expr.as_literal().filter(is_wanted).map(ToString::to_string));
            Ok(TreeNodeRecursion::Continue)
        })?;
        let expr = analyzed(expr, &schema)?;
        if expr.get_type(&schema)? != DataType::Boolean {
            return Err(Error::invalid(format!("{text} is not a condition: it must be true or false")));
        }
        let context = context(&schema).with_current_time().build();
        let expr = ExprSimplifier::new(context).simplify(expr)?;
        require_deterministic(&expr, "a DELETE must say which events it removes")?;
        Ok(Self { test: physical(&expr, &schema)?, constants })
    }
}

fn parse(text: &str, schema: &DFSchema) -> Result<Expr> {
    let expr = Planner::inlining(&Catalog::default()).expression(statement::parse_expr(text)?, schema)?;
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
    Ok(expr)
}

fn analyzed(expr: Expr, schema: &DFSchemaRef) -> Result<Expr> {
    let row = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone() });
    let plan = analyze(LogicalPlanBuilder::from(row).project([expr])?.build()?)?;
    Ok(plan.expressions().swap_remove(0))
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

fn context(schema: &DFSchemaRef) -> SimplifyContextBuilder {
    SimplifyContext::builder()
        .with_schema(schema.clone())
        .with_config_options(session().config_options().clone())
}

/// Folds constants, and lowers the functions that exist only as rewrites.
pub(crate) fn simplify(expr: &Expr, schema: &DFSchemaRef) -> Result<Expr> {
    simplify_at(expr, schema, None)
}

/// With `optimizing`, `now()` is a constant too.
pub(crate) fn simplify_at(
    expr: &Expr,
    schema: &DFSchemaRef,
    optimizing: Option<&Optimizing>,
) -> Result<Expr> {
    let now = optimizing.and_then(OptimizerConfig::query_execution_start_time);
    let simplifier = ExprSimplifier::new(context(schema).with_query_execution_start_time(now).build());
    Ok(simplifier.simplify(simplifier.coerce(expr.clone().unalias_nested().data, schema)?)?)
}

pub(crate) fn physical(expr: &Expr, schema: &DFSchemaRef) -> Result<Arc<dyn PhysicalExpr>> {
    Ok(session().create_physical_expr(simplify(expr, schema)?, schema)?)
}
