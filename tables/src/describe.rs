//! The types of a query's parameters and columns, found without running it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use dovetail_shared_logic::Result;
use dovetail_shared_logic::catalog::View;
use dovetail_shared_logic::sql::{self, Planner};
use dovetail_shared_logic::statement::Statement;
use dovetail_storage::deltas::Snapshot;

use crate::engine::with_params;

/// A planned query that is bound to no data.
pub struct Description {
    plan: LogicalPlan,
    explained: bool,
}

impl Description {
    /// `None` for a statement that is neither a query nor the `EXPLAIN` of one.
    pub fn of(snapshot: &Snapshot, statement: &Statement) -> Result<Option<Self>> {
        let (Statement::Query(query) | Statement::Explain { query, .. }) = statement else { return Ok(None) };
        let served = |view: &View| Ok(snapshot.kept(view)?.compiled.finish.clone());
        let plan = Planner::serving(&snapshot.manifest.catalog, &served).query((**query).clone())?;
        Ok(Some(Self { plan, explained: matches!(statement, Statement::Explain { .. }) }))
    }

    /// The type that each parameter's place calls for, by its number. Some places call for none.
    pub fn parameters(&self) -> Result<BTreeMap<usize, DataType>> {
        let mut types = self.plan.get_parameter_types()?;
        // DataFusion infers a type from the other operand, but not from a cast or from `LIMIT`.
        let mut imply = |expr: &Expr, data_type: &DataType| {
            if let Expr::Placeholder(parameter) = expr {
                types.entry(parameter.id.clone()).or_default().get_or_insert_with(|| data_type.clone());
            }
        };
        self.plan.apply_with_subqueries(|plan| {
            plan.apply_expressions(|expr| {
                if matches!(plan, LogicalPlan::Limit(_)) {
                    imply(expr, &DataType::Int64);
                }
                expr.apply(|expr| {
                    if let Expr::Cast(cast) = expr {
                        imply(&cast.expr, cast.field.data_type());
                    }
                    Ok(TreeNodeRecursion::Continue)
                })
            })
        })?;
        let numbered = types.into_iter().filter_map(|(name, data_type)| {
            Some((name.strip_prefix('$')?.parse().ok()?, data_type.filter(|known| !known.is_null())?))
        });
        Ok(numbered.collect())
    }

    /// The columns of the query, when its parameters have the types of `params`.
    pub fn columns(self, params: Vec<ScalarValue>) -> Result<SchemaRef> {
        if self.explained {
            let fields = ["plan_type", "plan"].map(|name| Field::new(name, DataType::Utf8, false));
            return Ok(Arc::new(Schema::new(fields.to_vec())));
        }
        let (plan, session) = (with_params(self.plan, params)?, sql::session());
        let checked = session.analyzer().execute_and_check(plan, session.config_options(), |_, _| ())?;
        Ok(checked.schema().inner().clone())
    }
}
