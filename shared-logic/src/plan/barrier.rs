//! A step that changes no row, and holds the optimizer back. Above a row policy, it lets only conditions that cannot fail pass:
//!
//! ```text
//! Filter: note::INT > 0 AND day = 5          Filter: note::INT > 0
//!   Barrier                             ►      Barrier
//!     Filter: tenant = 'a'                       Filter: tenant = 'a' AND day = 5
//! ```
//!
//! Otherwise, whether a query fails could tell of rows that its reader may not see.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct Barrier {
    input: LogicalPlan,
    /// Whether it also keeps every condition and every column where it is. See [`Self::around_whole`].
    is_total: bool,
}

impl Barrier {
    pub fn above_policy(input: LogicalPlan) -> LogicalPlan {
        Self { input, is_total: false }.into_plan()
    }

    /// For a materialized view that another one reads, so that both keep the same state of the same events.
    pub fn around_whole(input: LogicalPlan) -> LogicalPlan {
        Self { input, is_total: true }.into_plan()
    }

    fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }

    fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(step) = plan { step.node.as_any().downcast_ref() } else { None }
    }

    /// If `plan` is the barrier above a policy, what lies below.
    pub fn below_policy(plan: &LogicalPlan) -> Option<&LogicalPlan> {
        Self::of(plan).filter(|barrier| !barrier.is_total).map(|barrier| &barrier.input)
    }

    pub fn remove_all(plan: LogicalPlan) -> Result<LogicalPlan> {
        let bare = plan.transform_up(|plan| match Self::of(&plan) {
            Some(barrier) => Ok(Transformed::yes(barrier.input.clone())),
            None => Ok(Transformed::no(plan)),
        });
        Ok(bare?.data)
    }
}

impl UserDefinedLogicalNodeCore for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Barrier")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { input: inputs.swap_remove(0), is_total: self.is_total })
    }

    /// With no answer, the optimizer would leave all that lies below as it is.
    fn necessary_children_exprs(&self, needed: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![if self.is_total {
            (0..self.input.schema().fields().len()).collect()
        } else {
            needed.to_vec()
        }])
    }
}
