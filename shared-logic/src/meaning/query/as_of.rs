//! `ASOF JOIN`: its condition is some equalities and one inequality, which says where the nearest row is sought.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use super::relation::{Relation, filter, has};
use super::scope::Scope;
use super::subqueries::is_marker;
use crate::Result;
use crate::meaning::refuse;
use crate::plan::AsOfJoin;

const FORM: &str = "as in a ASOF [LEFT] JOIN b ON a.k = b.k AND a.ts >= b.since";

impl Scope<'_> {
    pub fn as_of(&self, left: &Relation, kind: JoinType, right: &Relation, on: Expr) -> Result<LogicalPlan> {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq};
        if !matches!(kind, JoinType::Inner | JoinType::Left) || has(&on, is_marker) {
            refuse!("an ASOF JOIN is an inner or a left join with no subquery in its condition, {FORM}");
        }
        let is_of = |value: &Expr, side: &Relation| {
            value.any_column_refs()
                && value.column_refs().iter().all(|column| side.plan.schema().has_column(column))
        };
        let (mut candidates, mut keys, mut nearness) = (right.plan.clone(), Vec::new(), Vec::new());
        for part in split_conjunction_owned(on) {
            let (a, op, b) = match part {
                _ if is_of(&part, right) => {
                    candidates = filter(candidates, part)?;
                    continue;
                }
                Expr::BinaryExpr(BinaryExpr { left: a, op: op @ (Eq | Lt | LtEq | Gt | GtEq), right: b }) => {
                    if is_of(&a, left) {
                        (*a, op, *b)
                    } else {
                        (*b, op.swap().unwrap_or(op), *a)
                    }
                }
                _ => refuse!(
                    "each condition of an ASOF JOIN compares its two sides, or reads only the right one, {FORM}"
                ),
            };
            match op {
                _ if !is_of(&a, left) || !is_of(&b, right) => {
                    refuse!("a comparison in an ASOF JOIN has a value of each side, {FORM}")
                }
                Eq => keys.push((a, b)),
                _ => nearness.push((op, (a, b))),
            }
        }
        let (Some((op, times)), true) = (nearness.pop(), nearness.is_empty()) else {
            refuse!("an ASOF JOIN needs exactly one inequality between its sides, {FORM}");
        };
        self.resolver.wants_arrival.set(true);
        let join = AsOfJoin {
            schema: AsOfJoin::schema_of(&left.plan, &candidates)?,
            left: Arc::new(left.plan.clone()),
            right: Arc::new(candidates),
            ties: right.total_order(),
            is_outer: kind == JoinType::Left,
            keys,
            times,
            op,
        };
        Ok(join.into_plan())
    }
}
