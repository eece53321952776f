//! A step that changes no row, and through which the optimizer moves no filter and drops no column.
//!
//! It stands above a materialized view that another one reads, so that both keep the same state of the same events.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct Whole(LogicalPlan);

impl Whole {
    pub fn above(input: LogicalPlan) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Self(input)) })
    }

    pub fn remove_all(plan: LogicalPlan) -> Result<LogicalPlan> {
        let bare = plan.transform_up(|plan| match &plan {
            LogicalPlan::Extension(step) if let Some(Self(input)) = step.node.as_any().downcast_ref() => {
                Ok(Transformed::yes(input.clone()))
            }
            _ => Ok(Transformed::no(plan)),
        });
        Ok(bare?.data)
    }
}

impl UserDefinedLogicalNodeCore for Whole {
    fn name(&self) -> &str {
        "Whole"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Whole")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(inputs.swap_remove(0)))
    }

    /// With no answer, the optimizer would leave all that lies below as it is.
    fn necessary_children_exprs(&self, _: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![(0..self.0.schema().fields().len()).collect()])
    }
}
