//! The as-of join in a plan: each left row with the nearest right row of its key.
//!
//! A view has an operator for it. A query spells it out with window functions, which sort and so can spill: both sides
//! go into one order by key and time, each right row opens a stretch, and the left rows in it take its columns.
//!
//! ```text
//! time       5      7      9      12     15
//! side       right  left   left   right  left
//! stretch    1      1      1      2      2
//! ```

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{DFSchemaRef, JoinType, Result, ScalarValue};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_window::nth_value::first_value_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, ExprSchemable, Extension, LogicalPlan, LogicalPlanBuilder, Operator, SortExpr,
    UserDefinedLogicalNodeCore, WindowFrame, build_join_schema, ident, lit,
};
use itertools::Itertools;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AsOfJoin {
    pub left: Arc<LogicalPlan>,
    pub right: Arc<LogicalPlan>,
    /// Each pair is of one type.
    pub keys: Vec<(Expr, Expr)>,
    pub times: (Expr, Expr),
    /// Holds between the left time and the right one.
    pub op: Operator,
    /// Orders right rows of one key and time. The last counts.
    pub ties: Vec<SortExpr>,
    pub is_outer: bool,
    pub schema: DFSchemaRef,
}

impl AsOfJoin {
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    pub fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }

    pub fn schema_of(left: &LogicalPlan, right: &LogicalPlan) -> Result<DFSchemaRef> {
        Ok(Arc::new(build_join_schema(left.schema(), right.schema(), &JoinType::Left)?))
    }

    /// Whether a match is earlier than its left row.
    pub fn looks_back(&self) -> bool {
        matches!(self.op, Operator::Gt | Operator::GtEq)
    }

    /// The same rows from DataFusion's own steps.
    pub(super) fn expand(&self) -> Result<LogicalPlan> {
        let name = |index: usize| format!("as of {index}");
        let own = |side: &LogicalPlan| side.schema().columns().into_iter().map(Expr::from).collect_vec();
        let absent = |values: Vec<Expr>, side: &LogicalPlan| -> Result<Vec<Expr>> {
            values
                .iter()
                .map(|value| Ok(lit(ScalarValue::try_new_null(&value.get_type(side.schema())?)?)))
                .collect()
        };
        // A row of either side has the left columns, the right ones, the ties, the keys, the time, and a right row's mark.
        let (left_keys, right_keys): (Vec<_>, Vec<_>) =
            self.keys.iter().chain([&self.times]).cloned().unzip();
        let right_values =
            own(&self.right).into_iter().chain(self.ties.iter().map(|key| key.expr.clone())).collect_vec();
        let unmarked = vec![lit(ScalarValue::Boolean(None))];
        let left =
            [own(&self.left), absent(right_values.clone(), &self.right)?, left_keys, unmarked].concat();
        let right = [absent(own(&self.left), &self.left)?, right_values, right_keys.clone(), vec![lit(true)]]
            .concat();
        let named =
            |values: Vec<Expr>| values.into_iter().enumerate().map(|(index, value)| value.alias(name(index)));
        let (columns, last) = (self.schema.fields().len(), left.len() - 1);
        let known = right_keys.into_iter().map(Expr::is_not_null).fold(lit(true), Expr::and);
        let right =
            LogicalPlanBuilder::from(self.right.clone()).filter(known)?.project(named(right))?.build()?;
        let both = LogicalPlanBuilder::from(self.left.clone()).project(named(left))?.union(right)?;

        let (mark, time, stretch) = (ident(name(last)), ident(name(last - 1)), "as of stretch");
        let keys = (columns + self.ties.len()..last - 1).map(|index| ident(name(index))).collect_vec();
        let is_strict = matches!(self.op, Operator::Gt | Operator::Lt);
        let mut order = vec![time.sort(self.looks_back(), true), mark.clone().sort(true, is_strict)];
        order
            .extend(self.ties.iter().enumerate().map(|(tie, key)| key.with_expr(ident(name(columns + tie)))));
        let so_far = |call: WindowFunction, partition: Vec<Expr>, order: Vec<SortExpr>| {
            Expr::from(call)
                .partition_by(partition)
                .order_by(order)
                .window_frame(WindowFrame::new(Some(true)))
                .build()
        };
        let opened = so_far(WindowFunction::new(count_udaf(), vec![mark.clone()]), keys.clone(), order)?;
        let mut rows = both.window([opened.alias(stretch)])?;

        let (left_columns, partition) =
            (self.left.schema().fields().len(), [keys, vec![ident(stretch)]].concat());
        let taken = |index: usize| format!("as of match {index}");
        let take = |index: usize| -> Result<Expr> {
            let call = WindowFunction::new(first_value_udwf(), vec![ident(name(index))]);
            Ok(so_far(call, partition.clone(), vec![mark.clone().sort(true, false)])?.alias(taken(index)))
        };
        if left_columns < columns {
            rows = rows.window((left_columns..columns).map(take).collect::<Result<Vec<_>>>()?)?;
        }
        rows =
            rows.filter(mark.is_null().and(ident(stretch).gt(lit(if self.is_outer { -1_i64 } else { 0 }))))?;
        let output = self.schema.iter().enumerate().map(|(index, (relation, field))| {
            ident(if index < left_columns { name(index) } else { taken(index) })
                .alias_qualified(relation.cloned(), field.name())
        });
        rows.project(output)?.build()
    }
}

/// The trait asks for an order, and nothing uses it.
impl PartialOrd for AsOfJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for AsOfJoin {
    fn name(&self) -> &str {
        "AsOfJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.left, &self.right]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        let pairs = self.keys.iter().chain([&self.times]).flat_map(|(left, right)| [left, right]);
        pairs.chain(self.ties.iter().map(|key| &key.expr)).cloned().collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let keys = self.keys.iter().map(|(left, right)| format!("{left} = {right} AND ")).join("");
        let kind = if self.is_outer { "Left" } else { "Inner" };
        write!(f, "{kind} AsOfJoin: {keys}{} {} {}", self.times.0, self.op, self.times.1)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        let (pairs, ties) = exprs.split_at(2 * self.keys.len() + 2);
        let mut keys: Vec<(Expr, Expr)> = pairs.iter().map(|expr| expr.clone().unalias()).tuples().collect();
        Ok(Self {
            schema: Self::schema_of(&inputs[0], &inputs[1])?,
            left: Arc::new(inputs[0].clone()),
            right: Arc::new(inputs[1].clone()),
            times: keys.remove(self.keys.len()),
            keys,
            op: self.op,
            ties: self
                .ties
                .iter()
                .zip(ties)
                .map(|(key, expr)| key.with_expr(expr.clone().unalias()))
                .collect(),
            is_outer: self.is_outer,
        })
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        let width = self.left.schema().fields().len();
        let (left, right): (Vec<usize>, Vec<usize>) = output.iter().partition(|&&index| index < width);
        Some(vec![left, right.into_iter().map(|index| index - width).collect()])
    }
}
