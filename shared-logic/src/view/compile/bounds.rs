//! Finding in a join's condition the bounds that spare a row from meeting all the others of its key.

use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use itertools::Itertools;

use super::time_bound::TimeBound;
use crate::Result;
use crate::meaning::cannot_fail;

/// An inequality between a value of the left side and one of the right.
pub(super) struct Comparison {
    pub values: [Expr; 2],
    pub op: Operator,
}

pub(super) fn is_of(value: &Expr, side: &DFSchema) -> bool {
    value.any_column_refs() && value.column_refs().iter().all(|column| side.has_column(column))
}

impl Comparison {
    pub fn of(condition: &Expr, [left, right]: [&DFSchema; 2]) -> Option<Self> {
        use Operator::{Gt, GtEq, Lt, LtEq};
        let Expr::BinaryExpr(BinaryExpr { left: a, op: op @ (Lt | LtEq | Gt | GtEq), right: b }) = condition
        else {
            return None;
        };
        let (a, op, b) = if is_of(a, left) { (a, *op, b) } else { (b, op.swap()?, a) };
        let kind = a.get_type(left).ok().filter(|kind| !kind.is_nested())?;
        (is_of(a, left) && is_of(b, right) && kind == b.get_type(right).ok()?)
            .then(|| Self { values: [(**a).clone(), (**b).clone()], op })
    }

    /// Whether it bounds the value of `side` from above.
    fn is_upper(&self, side: usize) -> bool {
        matches!(self.op, Operator::Lt | Operator::LtEq) == (side == 0)
    }
}

#[derive(Default)]
pub(super) struct Ranges {
    /// The value by which each side is sorted after its key.
    pub sorted_by: [Option<Expr>; 2],
    /// From a row of each side, the least and the greatest such value that a match can have.
    pub bounds: [[Option<Expr>; 2]; 2],
}

impl Ranges {
    pub fn of(condition: Option<&Expr>, sides: [&DFSchema; 2]) -> Result<Self> {
        let mut ranges = Self::default();
        let Some(condition) = condition else { return Ok(ranges) };
        if let Some(bound) = TimeBound::find(condition, &sides[0].join(sides[1])?, sides[0], sides[1]) {
            return Ok(bound.ranges().unwrap_or(ranges));
        }
        let comparisons =
            split_conjunction(condition).into_iter().filter_map(|part| Comparison::of(part, sides));
        let comparisons = comparisons.collect_vec();
        for side in 0..2 {
            let bounds = |value: &Expr| {
                let about = comparisons.iter().filter(|comparison| comparison.values[side] == *value);
                [false, true].map(|is_upper| {
                    let found = about.clone().find(|comparison| comparison.is_upper(side) == is_upper);
                    found.map(|comparison| comparison.values[1 - side].clone())
                })
            };
            // The value is stored for every row, also for one that the condition would never have asked for it.
            let values = comparisons
                .iter()
                .map(|comparison| &comparison.values[side])
                .filter(|value| cannot_fail(value));
            if let Some(best) = values.max_by_key(|value| bounds(value).iter().flatten().count()) {
                (ranges.sorted_by[side], ranges.bounds[1 - side]) = (Some(best.clone()), bounds(best));
            }
        }
        Ok(ranges)
    }
}
